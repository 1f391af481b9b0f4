"""What a problem cannot tell apart."""

import functools
from collections.abc import Callable, Iterator

import torch

from kbench.judge import calibration, compare
from kbench.judge.bench import Bench
from kbench.judge.checks import Checks, Plan
from kbench.judge.inputs import Inputs
from kbench.model.weights import named_tensors

_MOST_INPUTS = 12
_CONFIRMATIONS = 3  # Draws for a finding on a few numbers, which can agree by chance.


def quick(bench: Bench, checks: Checks) -> list[str]:
    """The findings that cost one call of the reference for each input."""
    shape = bench.problem.timed[0]
    inputs = bench.draw(shape, "audit")
    outputs, findings = bench.expect(inputs).outputs, []
    bench.stateful = _keeps_state(bench, checks, inputs, outputs)
    if bench.stateful:
        return [
            "The reference keeps state between calls. So only its own inputs are checked, "
            "in one sequence for both sides, and the limits are the floors alone."
        ]
    if bench.source.fixed:
        findings.append("get_inputs gives the same values every time, so kbench varied them.")

    other = bench.draw(shape, "audit again")

    def unmoved(change: Callable[[Inputs], Inputs]) -> list[str]:
        """The outputs that stay as they are, when `change` makes inputs of a new draw."""
        names = list(outputs)
        for number in range(1 + _CONFIRMATIONS):
            drawn = bench.draw(shape, f"audit {number}") if number else other
            moved = dict(zip(outputs, bench.expect(change(drawn)).outputs.values(), strict=False))
            names = [n for n in names if n in moved and _alike(checks, n, outputs[n], moved[n])]
            if all(outputs[name].numel() >= calibration.FEW for name in names):
                break
        return names

    guessable = unmoved(lambda drawn: drawn)
    for name in guessable:
        findings.append(
            f"`{name}` is the same, within the limit, for every draw of the problem's own inputs: "
            "a constant would pass on them."
        )
    tensors = inputs.tensors
    if len(guessable) < len(outputs) and 1 < len(tensors) <= _MOST_INPUTS:
        for position, (x, redrawn) in enumerate(zip(tensors, other.tensors, strict=False)):
            if (
                x.is_floating_point()
                and x.shape == redrawn.shape
                and not compare.identical(x, redrawn)
                and len(unmoved(functools.partial(_replaced, inputs, position))) == len(outputs)
            ):
                findings.append(f"No output depends on input {position}.")
    return findings


def _replaced(inputs: Inputs, position: int, other: Inputs) -> Inputs:
    tensors, new = inputs.tensors, other.tensors[position]
    tensors[position] = new if new.shape == tensors[position].shape else tensors[position]
    return inputs.with_tensors(tensors)


def thorough(bench: Bench, checks: Checks) -> list[str]:
    return [*quick(bench, checks), *_weights_and_rounding(bench, checks), *_domain(bench, checks)]


def _keeps_state(
    bench: Bench, checks: Checks, inputs: Inputs, first: dict[str, torch.Tensor]
) -> bool:
    """Whether it repeats its first answer only when it has been constructed anew."""

    def repeats() -> bool:
        again = bench.expect(inputs).outputs.values()
        return all(_alike(checks, n, y, z) for (n, y), z in zip(first.items(), again, strict=False))

    if repeats():
        return False
    bench.reset_reference()
    return repeats()


def _alike(checks: Checks, name: str, output: torch.Tensor, other: torch.Tensor) -> bool:
    limit = checks.checker.limit("audit", name, output)
    return output.shape == other.shape and compare.measure(other, output, limit).within(limit)


def _weights_and_rounding(bench: Bench, checks: Checks) -> Iterator[str]:
    inputs = bench.draw(bench.problem.timed[0], "audit")
    outputs = {name: y.to(bench.device) for name, y in bench.expect(inputs).outputs.items()}
    bench.free()
    model = bench.model.copy()

    def same() -> bool:
        again = bench.model.run(model, inputs)
        return all(
            _alike(checks, n, y, z) for (n, y), z in zip(outputs.items(), again, strict=True)
        )

    if not same():
        yield "The reference gives other outputs when it is run again on the same inputs."
        return
    tensors, ignored = named_tensors(model), []
    for weight in bench.model.weights:
        if isinstance(tensor := tensors[weight.name], torch.nn.Parameter):
            before = tensor.clone()
            tensor.mul_(0.5 + torch.rand_like(tensor)).add_(0.1 * torch.randn_like(tensor))
            ignored += [weight.name] * same()
            tensor.copy_(before)
    if ignored:
        yield f"No output depends on these weights: {', '.join(ignored)}."
    for position, x in enumerate(inputs.tensors):
        for name, y in outputs.items():
            if x.dtype == y.dtype and _alike(checks, name, y, x.to(y.device)):
                yield f"On the problem's own inputs, `{name}` is a copy of input {position}."
    exact = calibration.exact(bench.model, inputs)
    if exact is None:
        yield "The reference cannot run in float64, so limits are the floors alone."
        return
    for (name, y), truth in zip(outputs.items(), exact.outputs, strict=False):
        error = calibration.own_errors(y, truth, bench.device).l2
        if error > (checks.checker.limit("audit", name, y).l2 or 1):
            yield f"The reference's own error in `{name}` is {error:.1g}, which raises the limit."


def _domain(bench: Bench, checks: Checks) -> Iterator[str]:
    shape = bench.problem.timed[0]
    if bench.problem.spec:
        return
    stock = Plan("stock", "stock", shape)
    checks.expect(stock, checks.draw(stock))
    for plan in checks.wider_plans(shape):
        if checks.expect(plan, checks.draw(plan)) is None:
            yield f"The case '{plan.name}' cannot be checked: the reference is not defined there."
