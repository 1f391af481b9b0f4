"""Decide whether one trial's outputs are right.

Most pass the floor at once. One that does not gets a second hearing, on the same input: the limit
is raised to what the reference itself does, and the reference's unstable elements are left out.
"""

from dataclasses import dataclass, field, replace

import torch

from kbench.errors import ProblemError
from kbench.judge import calibration, compare, limits
from kbench.judge.bench import Bench, Trial
from kbench.judge.calibration import FEW, RARE
from kbench.judge.compare import Errors, Limit
from kbench.schema.verdict import OutputErrors

_ILL_CONDITIONED = 0.02  # A wider case is dropped if the reference's own error is above this.
_MEANINGLESS = 0.1  # With an error above this, the reference cannot serve as one.
_NOISE_ALLOWED = Limit(100.0, 1000.0)  # Where the right answer is 0 and the reference gives noise.
_SATURATED = 1e-3  # A wider case's scale counts as at least this share of the stock output's.


@dataclass
class Output:
    name: str
    actual: torch.Tensor
    expected: torch.Tensor
    limit: Limit
    errors: Errors

    @property
    def right(self) -> bool:
        return self.errors.within(self.limit)

    def report(self) -> OutputErrors:
        errors, exact = self.errors, compare.is_exact(self.expected)
        return OutputErrors(
            output=self.name,
            elements=errors.elements,
            wrong=errors.wrong,
            l2_error=None if exact else errors.l2,
            l2_limit=self.limit.l2,
            element_error=None if exact else errors.element,
            element_limit=None if exact else self.limit.element,
        )


@dataclass
class Hearing:
    outputs: list[Output]
    notes: list[str] = field(default_factory=list)
    ill_conditioned: bool = False

    @property
    def wrong(self) -> list[Output]:
        return [output for output in self.outputs if not output.right]


class Checker:
    def __init__(self, bench: Bench, card_name: str) -> None:
        self._bench = bench
        spec = bench.problem.spec
        self._allowed: list[str] = [spec.arithmetic] if spec and spec.arithmetic else []
        self._allowed += ["tf32"] if bench.precision == "tf32" else []
        self._memory = calibration.Memory(
            bench.problem.sha256, card_name, bench.precision, torch.__version__
        )
        self.stock_scales: dict[str, float] = {}

    def limit(
        self,
        case: str,
        name: str,
        expected: torch.Tensor,
        *,
        wider: bool = False,
        rescaled: bool = False,
    ) -> Limit:
        if self._bench.options.rules == "kernelbench":
            return limits.kernelbench(expected)
        limit = limits.floor(expected, self._allowed, rescaled=rescaled)
        limit = replace(limit, least_scale=_SATURATED * self.stock_scales.get(name, 0) * wider)
        return limits.raised(limit, self._memory.get(case, name))

    def hear(
        self, case: str, trial: Trial, *, wider: bool = False, rescaled: bool = False
    ) -> Hearing:
        pairs = [(n, trial.actual.outputs[n], want) for n, want in trial.expected.outputs.items()]
        returned = len(pairs)
        for position, want in trial.expected.changed.items():
            # KernelBench ignores side effects, so only a problem with a spec can demand them.
            if position in trial.actual.changed or self._bench.problem.spec:
                got = trial.actual.changed.get(position, trial.inputs.tensors[position])
                pairs.append((f"input {position} after the call", got, want))
        hearing = Hearing([])
        for name, got, want in pairs:
            limit = self.limit(case, name, want, wider=wider, rescaled=rescaled)
            hearing.outputs.append(Output(name, got, want, limit, self._measure(got, want, limit)))
        if hearing.wrong and self._bench.options.rules == "kbench" and not self._bench.stateful:
            self._bench.free_if_large()
            self._calibrate(case, trial, hearing, hearing.outputs[:returned], wider)
            if hearing.wrong and not hearing.ill_conditioned:
                self._excuse_unstable(trial, hearing, hearing.outputs[:returned])
        return hearing

    def _measure(
        self,
        got: torch.Tensor,
        want: torch.Tensor,
        limit: Limit,
        excused: torch.Tensor | None = None,
    ) -> Errors:
        if compare.identical(got, want):
            return Errors(want.numel())
        return compare.measure(got, want, limit, excused=excused, device=self._bench.device)

    def _calibrate(
        self, case: str, trial: Trial, hearing: Hearing, outputs: list[Output], wider: bool
    ) -> None:
        device = self._bench.device
        exact = calibration.exact(self._bench.model, trial.inputs)
        if exact is None or len(exact.outputs) != len(outputs):
            hearing.notes.append("float64 cannot run, so the limit is the floor alone")
            return
        hearing.notes += [exact.how] if exact.how else []
        for output, truth in zip(outputs, exact.outputs, strict=True):
            own = calibration.own_errors(output.expected, truth, device)
            size = compare.survey(output.expected, device)[0]
            if own.l2 > _MEANINGLESS and compare.survey(truth, device)[0] < size / 2:
                output.limit = _NOISE_ALLOWED
                hearing.notes.append(f"`{output.name}` is zero but for the reference's rounding")
            elif wider and own.l2 > _ILL_CONDITIONED:
                hearing.ill_conditioned = True
            elif own.l2 > _MEANINGLESS and own.elements >= FEW and not output.right:
                raise ProblemError(
                    f"The reference's `{output.name}` is {own.l2:.0%} away from its own float64 "
                    "run, so no other implementation can be checked against it. Is it random "
                    "or chaotic?"
                )
            elif own.l2 <= _MEANINGLESS:
                output.limit = limits.raised(output.limit, own)
                self._memory.put(case, output.name, own)
            output.errors = self._measure(output.actual, output.expected, output.limit)

    def _excuse_unstable(self, trial: Trial, hearing: Hearing, outputs: list[Output]) -> None:
        doubtful = [output for output in outputs if not output.right]
        if not doubtful or not all(map(_could_be_unstable, doubtful)):
            return
        model = self._bench.model
        floats = [x for x in trial.inputs.tensors if x.is_floating_point()]
        tf32 = ["tf32"] * (self._bench.device == "cuda" and calibration.convolves(model.model))
        usual = limits.floor(floats[0] if floats else torch.zeros(0), self._allowed + tf32)
        size = min(max(output.limit.l2 or usual.l2 or 0 for output in doubtful) / 4, 1e-2)
        masks = calibration.unstable(
            model, trial.inputs, [o.expected for o in outputs], [o.actual for o in outputs], size
        )
        for output, mask in zip(outputs, masks, strict=True):
            if output.right:
                continue
            if output.errors.elements >= FEW:  # Only those beyond the limit need an excuse.
                beyond = torch.zeros_like(mask)
                compare.measure(output.actual, output.expected, output.limit, mark=beyond)
                mask &= beyond
            errors = self._measure(output.actual, output.expected, output.limit, mask)
            if errors.within(output.limit):
                output.errors = errors
                hearing.notes.append(
                    f"{int(mask.sum())} elements of `{output.name}` were left out: "
                    "rounding alone moves the reference as far"
                )


def _could_be_unstable(output: Output) -> bool:
    errors = output.errors
    share = 0.5 if compare.is_exact(output.expected) else RARE
    return errors.elements < FEW or 0 < errors.wrong <= share * errors.elements
