"""Decide whether one trial's results are right.

Most are within the base tolerance at once. For one that is not, the reference runs again on the
same input: the limit rises to what it gets wrong itself, its ties are broken in other ways, and
its unstable elements are left out.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch

from kbench.errors import ProblemError
from kbench.judge.correctness import calibration, compare, limits
from kbench.judge.correctness.calibration import FEW, MEANINGLESS, NOISE, RARE, Calibration
from kbench.judge.correctness.compare import Errors, Limit
from kbench.judge.correctness.details import Details
from kbench.judge.correctness.plans import Plan, Trial
from kbench.judge.prepared import PreparedProblem
from kbench.judge.workers.calls import Inputs
from kbench.protocol.messages import EVENLY, FIRST, LAST, Vary
from kbench.schema.verdict import OutputErrors

_ILL_CONDITIONED = 0.02  # An unusual draw is dropped if the reference's own error is above this.
_MEANINGLESS_GRADIENT = 0.3  # Kinks add to a gradient's error. Zeros still fail below this.
_SATURATED = 1e-3  # A wider case's scale counts as at least this share of the stock output's.
_COARSE_RUNS, _AMPLIFIED = 4, 32
_NUDGES = 6  # Pairs of runs.
_ULPS = 8 * torch.finfo(torch.float32).eps  # About the backward error of a QR factorisation.
_CONDITIONING_RUNS = 12  # One near-singular direction makes each run a single random sample.
# By this factor the reference's own error may lie below a stable method's; more on rescaled inputs.
_LUCKIEST = {False: 2e3, True: 2e5}


@dataclass
class Output:
    name: str
    actual: torch.Tensor
    expected: torch.Tensor
    limit: Limit
    errors: Errors
    is_gradient: bool = False
    own_error: float = 0.0  # The reference's, on this input.

    @property
    def right(self) -> bool:
        return self.errors.within(self.limit)

    def report(self) -> OutputErrors:
        errors, exact = self.errors, compare.is_exact(self.expected)
        sized = not exact and not errors.non_finite
        return OutputErrors(
            output=self.name,
            elements=errors.elements,
            wrong=errors.wrong,
            l2_error=errors.l2 if sized else None,
            l2_limit=self.limit.l2,
            element_error=errors.element if sized else None,
            element_limit=None if exact else self.limit.element,
            non_finite=errors.non_finite,
        )


@dataclass
class Comparison:
    outputs: list[Output]
    notes: list[str] = field(default_factory=list)
    ill_conditioned: bool = False

    @property
    def wrong(self) -> list[Output]:
        return [output for output in self.outputs if not output.right]


class Comparer:
    """One for each evaluation."""

    def __init__(self, problem: PreparedProblem, calibration: Calibration) -> None:
        self._problem, self._calibration, self._device = problem, calibration, problem.card.device
        setting, arithmetic = problem.setting, problem.problem.settings.arithmetic
        self.allowed = [arithmetic] * bool(arithmetic) + ["tf32"] * (setting.precision == "tf32")
        self.stock_scales: dict[str, float] = {}
        self._cancelling: set[tuple[str, str]] = set()  # Their rows are small by chance.
        self._details = Details(self._device)

    def limit(self, name: str, expected: torch.Tensor, plan: Plan | None = None) -> Limit:
        if self._problem.setting.rules == "kernelbench":
            return limits.kernelbench(expected)
        allowed = list(map(str, self.allowed))
        limit = limits.base_tolerance(expected, allowed, rescaled=bool(plan and plan.rescaled))
        if plan is None:
            return limit
        if plan.kind == "wider":
            return replace(limit, least_scale=_SATURATED * self.stock_scales.get(name, 0))
        by_chance = "fp16" in allowed or (plan.key, name) in self._cancelling
        return replace(limit, small_rows=not by_chance)

    def sharp_limit(self, name: str, expected: torch.Tensor, plan: Plan, inputs: Inputs) -> Limit:
        """With regard to the small parts that these inputs give it."""
        limit = self.limit(name, expected, plan)
        if self._problem.setting.rules != "kbench" or self.allowed or plan.rescaled:
            return limit
        return self._details.sharpened(limit, plan.key, name, expected, inputs.tensors)

    def measure(self, trial: Trial, names: list[str]) -> Comparison:
        """Against the base tolerance alone."""
        actual, expected = (
            c.results(trial.expected, trial.inputs) for c in (trial.actual, trial.expected)
        )
        outputs = []
        for name in names:
            got, want = actual[name], expected[name]
            limit = self.sharp_limit(name, want, trial.plan, trial.inputs)
            errors = compare.measure(got, want, limit, self._device)
            outputs.append(Output(name, got, want, limit, errors, name in trial.expected.gradients))
        return Comparison(outputs)

    def reconsider(self, trial: Trial, comparison: Comparison) -> None:
        """Admit what the reference shows to be no fault."""
        if self._problem.setting.rules != "kbench":
            return
        doubted = [(output, output.limit) for output in comparison.wrong]
        steps = (self._allow_usual, self._allow_own, self._break_ties, self._allow_conditioning)
        for step in (*steps, self._drop_if_too_coarse, self._excuse_unstable):
            if comparison.wrong and not comparison.ill_conditioned:
                step(trial, comparison)
        for output, at_first in doubted:
            if output.right and output.limit.small_rows and self._only_small_rows(output, at_first):
                self._cancelling.add((trial.plan.key, output.name))

    def _set_limit(self, output: Output, limit: Limit) -> None:
        if limit != output.limit:
            output.limit = limit
            output.errors = compare.measure(output.actual, output.expected, limit, self._device)

    def _only_small_rows(self, output: Output, limit: Limit) -> bool:
        lenient = replace(limit, small_rows=False)
        errors = compare.measure(output.actual, output.expected, lenient, self._device)
        return limit.small_rows and errors.within(lenient)

    def _allow_usual(self, trial: Trial, comparison: Comparison) -> None:
        if all(compare.is_exact(output.expected) for output in comparison.wrong):
            return
        usual = self._calibration.usual_errors(trial.plan)
        for output in comparison.wrong:
            self._set_limit(output, limits.raised(output.limit, usual.get(output.name, Errors(0))))
            if usual.get(output.name) is NOISE:
                comparison.notes.append(f"`{output.name}` is zero but for the reference's rounding")

    def _allow_own(self, trial: Trial, comparison: Comparison) -> None:
        floats = [output for output in comparison.wrong if not compare.is_exact(output.expected)]
        if not floats:
            return
        truth, note = self._calibration.exact(trial.inputs, trial.expected, trial.earlier)
        comparison.notes += [note] * bool(note)
        usual = self._calibration.usual_errors(trial.plan)
        for output in (output for output in floats if output.name in truth):
            own = calibration.own_errors(output.expected, truth[output.name], self._device)
            output.own_error, limit = own.l2, output.limit
            unusual = output.name in usual and own.l2 > 10 * usual[output.name].l2
            if own is NOISE:
                comparison.notes.append(f"`{output.name}` is zero but for the reference's rounding")
            elif (
                own.l2 > _ILL_CONDITIONED
                and not output.is_gradient
                and (trial.plan.kind == "wider" or unusual)
            ):
                comparison.ill_conditioned = True
            elif own.l2 > (_MEANINGLESS_GRADIENT if output.is_gradient else MEANINGLESS):
                comparison.ill_conditioned = trial.plan.kind == "wider" or unusual
                if own.elements >= FEW and not comparison.ill_conditioned:
                    raise ProblemError(
                        f"The reference's `{output.name}` is {own.l2:.0%} away from its own "
                        "float64 run, so no other implementation can be checked against it. Is it "
                        "random or chaotic? If several answers are right, give it a checker."
                    )
                continue
            if limit.change and own.l2 > compare.LOST * limit.change.size:  # It is mere rounding.
                usual_l2 = self.limit(output.name, output.expected, trial.plan).l2
                limit = replace(limit, l2=max(limit.l2 or 0, usual_l2 or 0), change=None)
            limit = limits.raised(limit, own)
            if (
                limit.small_rows
                and compare.measure(truth[output.name], output.expected, limit, self._device).wrong
            ):
                limit = replace(limit, small_rows=False)  # The reference loses those rows too.
            self._set_limit(output, limit)
            if not output.right:
                self._try_the_truth(output, truth[output.name], comparison)

    def _try_the_truth(self, output: Output, truth: torch.Tensor, comparison: Comparison) -> None:
        """The reference's own errors may be too uneven for any limit, as in 16-bit attention."""
        truth = truth.to(output.expected.dtype)
        errors = compare.measure(output.actual, truth, output.limit, self._device)
        if errors.within(output.limit):
            output.expected, output.errors = truth, errors
            comparison.notes.append(f"`{output.name}` was held to the reference's more exact run")

    def _break_ties(self, trial: Trial, comparison: Comparison) -> None:
        """One way of breaking them must give the answer as a whole, not element by element."""
        indices = [[o.actual] for o in comparison.wrong if compare.is_exact(o.expected)]
        hopeless = all(o.errors.wrong > o.errors.elements / 2 for o in comparison.wrong)
        if hopeless and not indices and not trial.expected.gradients:
            return
        rules = [FIRST, LAST] + [EVENLY] * bool(trial.expected.gradients)
        for rule, preferred in [*((FIRST, y) for y in indices[:2]), *((r, []) for r in rules)]:
            results = self._calibration.rerun(Vary(kind="ties", number=rule), trial, *preferred)
            if not results or any(output.name not in results for output in comparison.outputs):
                continue
            others = [
                replace(o, expected=y, errors=compare.measure(o.actual, y, o.limit, self._device))
                for o, y in ((o, results[o.name]) for o in comparison.outputs)
            ]
            if sum(o.errors.wrong for o in others) < sum(
                o.errors.wrong for o in comparison.outputs
            ):
                comparison.outputs = others
                comparison.notes.append("exact ties were broken in another order")
            if not comparison.wrong:
                return

    def _allow_conditioning(self, trial: Trial, comparison: Comparison) -> None:
        """A stable method is exact for inputs a few roundings away. The reference's own error
        is one sample of what that does, and may be a lucky one. Nor must a method be stable for
        each row where kbench has scaled the rows apart."""
        rescaled = trial.plan.rescaled
        doubtful = [
            o for o in comparison.wrong
            if o.expected.itemsize >= 4 and o.own_error > o.errors.l2 / _LUCKIEST[rescaled]
        ]  # fmt: skip
        largest = dict.fromkeys((output.name for output in doubtful), 0.0)
        for number in range(_CONDITIONING_RUNS):
            variant = Vary(
                kind="nudged_by_norm" if rescaled else "nudged_wide",
                size=_ULPS,
                number=number << 16,
            )
            if not doubtful or not (moved := self._calibration.rerun(variant, trial)):
                return
            for output in (output for output in doubtful if output.name in moved):
                swing = calibration.own_errors(output.expected, moved[output.name], self._device)
                if swing.l2 <= MEANINGLESS:
                    self._set_limit(output, limits.raised(output.limit, swing))
                    largest[output.name] = max(largest[output.name], swing.l2)
                elif rescaled and math.isfinite(swing.l2):
                    comparison.ill_conditioned = True
                    return
            reach = math.inf if number == 0 else 100 / number  # The longer, the less hope.
            doubtful = [
                o for o in doubtful if not o.right and o.errors.l2 / reach <= largest[o.name]
            ]

    def _drop_if_too_coarse(self, trial: Trial, comparison: Comparison) -> None:
        """Rescaled inputs may leave 16 bits too coarse for a step, as for attention's scores. Then
        one step of the inputs moves the reference far, and as far as the solution is off."""
        doubtful = comparison.wrong
        narrow = (o.expected.itemsize == 2 and o.expected.is_floating_point() for o in doubtful)
        if not trial.plan.rescaled or not all(narrow) or any(o.errors.non_finite for o in doubtful):
            return
        for number in range(_COARSE_RUNS):
            moved = self._calibration.rerun(Vary(kind="nudged", number=number << 16), trial) or {}
            doubtful = [o for o in doubtful if not self._swings_as_far(o, moved.get(o.name))]
            if not doubtful:
                comparison.ill_conditioned = True
                return

    def _swings_as_far(self, output: Output, moved: torch.Tensor | None) -> bool:
        if moved is None:
            return False
        swing = compare.measure(moved, output.expected, output.limit, self._device)
        amplified = swing.element > _AMPLIFIED * torch.finfo(output.expected.dtype).eps
        errors = output.errors
        return amplified and errors.l2 <= 2 * swing.l2 and errors.element <= 4 * swing.element

    def _excuse_unstable(self, trial: Trial, comparison: Comparison) -> None:
        """Near ties, the edges of steps, kinks, and sums that cancel show when the reference's
        inputs and weights are nudged by rounding's size."""
        if not all(map(self._could_be_unstable, comparison.wrong)):
            return
        masks = {o.name: torch.zeros_like(o.expected, dtype=torch.bool) for o in comparison.wrong}
        size = self._nudge_size(trial, comparison.wrong)
        for number, variant in enumerate(_nudges(size, kinks=bool(trial.expected.gradients))):
            moved = self._calibration.rerun(variant, trial)
            if moved is None or (
                variant.kind == "nudged_whole" and self._jumps(trial, moved, size)
            ):
                moved = {}  # What cannot be shown to be unstable is not excused.
            for o in (output for output in comparison.wrong if output.name in moved):
                reach = (masks[o.name], o.expected, o.actual, moved[o.name], size, self._device)
                calibration.mark_reached(*reach)
            for output in comparison.wrong if number % 2 == 0 else ():
                self._excuse(output, masks[output.name], comparison)
            if not comparison.wrong:
                return

    def _excuse(self, output: Output, mask: torch.Tensor, comparison: Comparison) -> None:
        sides = (output.actual, output.expected, output.limit, self._device)
        if output.errors.elements >= FEW and not output.is_gradient:
            beyond = torch.zeros_like(mask)  # Only those beyond the limit need an excuse.
            compare.measure(*sides, mark=beyond)
            mask = mask & calibration.with_their_rows(beyond)
        errors = compare.measure(*sides, excused=mask)
        if errors.within(output.limit) and not _repeats_an_index(output):
            output.errors = errors
            comparison.notes.append(
                f"{int(mask.sum())} elements of `{output.name}` were left out: "
                "rounding alone moves the reference as far"
            )

    def _could_be_unstable(self, output: Output) -> bool:
        errors = output.errors
        share = 0.5 if compare.is_exact(output.expected) else RARE
        return not errors.non_finite and (
            errors.elements < FEW
            or 0 < errors.wrong <= share * errors.elements
            or output.is_gradient  # One kink reaches every weight before it.
            or self._only_small_rows(output, output.limit)
        )

    def _nudge_size(self, trial: Trial, doubtful: list[Output]) -> float:
        floats = [x for x in trial.inputs.tensors if x.is_floating_point()]
        tf32 = ["tf32"] * (self._device.has_tf32 and trial.inputs.weights.described.convolves)
        allowed = [*map(str, self.allowed), *tf32]
        usual = limits.base_tolerance(floats[0] if floats else torch.zeros(0), allowed).l2 or 0
        if all(output.is_gradient for output in doubtful):
            return min(usual / (4 if allowed else 20), 1e-2)  # Each kink that it meets costs.
        return min(max(output.limit.l2 or usual for output in doubtful) / 4, 1e-2)

    def _jumps(self, trial: Trial, moved: dict[str, torch.Tensor], size: float) -> bool:
        """At a kink the outputs move smoothly. Where they jump, a label or a mask was nudged."""
        return any(
            compare.measure(moved[name], y, Limit(None, 1), self._device).l2
            > 100 * max(size, torch.finfo(y.dtype).eps / 10)
            for name, y in trial.expected.outputs.items()
            if name in moved and not compare.is_exact(y)
        )


def _nudges(size: float, *, kinks: bool) -> Iterator[Vary]:
    """Float64 settles near ties as a more exact solution does. Then pairs of opposite moves."""
    yield Vary(kind="float64")
    yield from (Vary(kind="edges", size=direction) for direction in (1, -1))
    for pair in range(_NUDGES * (1 + kinks)):
        whole = kinks and pair % 2
        for sign in (1, -1):
            yield Vary(
                kind="nudged_whole" if whole else "nudged", size=sign * size, number=pair << 16
            )


def _repeats_an_index(output: Output) -> bool:
    """Each place may hold one of two near ties, but not both the same."""
    if not compare.is_exact(output.expected) or output.expected.dim() < 2:
        return False
    got, want = (y.long().sort().values.diff() == 0 for y in (output.actual, output.expected))
    return bool(got.any() and not want.any())
