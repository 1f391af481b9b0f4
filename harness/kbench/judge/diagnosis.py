"""Put a failed check into words."""

import contextlib

import torch

from kbench.judge import compare, hypotheses, patterns
from kbench.judge.bench import Bench, Trial
from kbench.judge.checker import Output
from kbench.judge.failure import error
from kbench.judge.patterns import Evidence, Pattern
from kbench.schema.verdict import Feedback

_PLAIN_TYPES = ("Tensor", "Parameter")


def wrong_values(
    bench: Bench, case: str, trial: Trial, output: Output, previous: dict[str, torch.Tensor]
) -> Feedback:
    """`previous` holds the solution's outputs of the call before, if they were kept."""
    message = f"`{output.name}` is wrong on {case}: {_extent(output)}."
    found: list[Pattern] = []
    with contextlib.suppress(torch.OutOfMemoryError):  # The verdict stands without a diagnosis.
        evidence = _gather(bench, trial, output, previous)
        message += f" {patterns.worst(evidence)}"
        found = _explain(bench, trial, output, evidence)
    message = " ".join([message, *(pattern.finding for pattern in found)])
    hint = " ".join(dict.fromkeys(pattern.hint for pattern in found))
    return error("wrong_values", message, hint or "Compare each step with the reference's forward.")


def changed_input(case: str, trial: Trial, position: int) -> Feedback:
    given, found = trial.inputs.tensors[position], trial.actual.changed[position]
    count = int((compare.raw(given) != compare.raw(found)).count_nonzero())
    return error(
        "changed_input",
        f"forward changed {count:,} elements of its input {position} (shape {list(given.shape)}) "
        f"on {case}. The reference leaves that input alone.",
        "Write to a new tensor instead of in place, and check for stores out of bounds.",
    )


def _extent(output: Output) -> str:
    """Only the limits that were broken."""
    errors, limit = output.errors, output.limit.l2
    broken = []
    if errors.wrong:
        broken.append(f"{errors.wrong:,} of {errors.elements:,} elements are beyond the limit")
    if limit is not None and errors.l2 > limit:
        broken.append(f"the error as a whole is {errors.l2:.2g} (limit {limit:.2g})")
    return ", and ".join(broken)


def _gather(
    bench: Bench, trial: Trial, output: Output, previous: dict[str, torch.Tensor]
) -> Evidence:
    wrong = torch.zeros_like(output.expected, dtype=torch.bool)
    compare.measure(output.actual, output.expected, output.limit, mark=wrong, device=bench.device)
    lookalikes = {f"input {n}, unchanged": x for n, x in enumerate(trial.inputs.tensors)}
    lookalikes |= {f"the expected `{n}`": y for n, y in trial.expected.outputs.items()}
    if output.name in previous:
        lookalikes["its answer to the call before, which had other inputs"] = previous[output.name]
    return Evidence(
        output.actual, output.expected, wrong, output.limit, output.errors.l2, lookalikes
    )


def _explain(bench: Bench, trial: Trial, output: Output, evidence: Evidence) -> list[Pattern]:
    names = list(trial.expected.outputs)
    if output.name in names:
        position = names.index(output.name)
        if (kind := trial.actual.types[position]) not in _PLAIN_TYPES:
            hint = "Only a tensor's memory counts: do the work in forward, and return a plain one."
            return [Pattern(f"It is a tensor subclass, {kind}.", hint)]
        if cause := hypotheses.explain(bench.model, trial.inputs, position, evidence):
            return [cause]
    return patterns.find(evidence)
