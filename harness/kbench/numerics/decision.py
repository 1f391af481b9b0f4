"""An answer is right if it lies within the spread that rounding gives the reference.

Most answers are within their type's limit at once. For the others the reference runs again: in
float64, with its ties broken in other ways, and with its inputs and weights nudged.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol

import torch
from torch import Tensor

from kbench.devices.base import Device
from kbench.numerics import compare, limits, spread, substance, tolerance
from kbench.numerics.compare import Errors, Limit
from kbench.numerics.rule import Rule
from kbench.numerics.spread import FEW, MEANINGLESS, NOISE, RARE
from kbench.protocol.messages import EVENLY, FIRST, LAST, Vary
from kbench.schema.verdict import OutputErrors

_RUNS = 12  # With nudges. Where one direction is nearly singular, each is a single random sample.
_ROUNDING = 8 * torch.finfo(torch.float32).eps  # About the backward error of a QR factorisation.
# A reference may be this much more exact than another stable method. Beyond it, a large answer to
# a nudge comes of a step and not of conditioning, and must not raise the limit of every element.
_MAX_ERROR_OVER_REFERENCE_ERROR = {"stock": 2e3, "rescaled": 2e5}
_MEANINGLESS_GRADIENT = 0.3  # Kinks add to a gradient's spread. Zeros still fail below this.
_ROUNDING_OVER_STEP = 0.3  # The RMS of a rounding's error is 0.29 of a step.
_MOST_AMPLIFIED = 2  # Steps. A result that moves further is no more exact than a 16-bit one.
_MOST_HANDED_OVER = 1 << 30  # Bytes of a result that a further run is given.
_OUT_OF_REACH = 100  # An error of this many spreads ends the runs, or of fewer after more runs.

Results = Mapping[str, Tensor]


class Rerun(Protocol):
    def __call__(self, variant: Vary, /, *tensors: Tensor) -> Results:
        """The reference's results on the same inputs. Empty if the variant cannot run."""


@dataclass
class Output:
    name: str
    actual: Tensor
    expected: Tensor
    limit: Limit
    errors: Errors
    is_gradient: bool = False
    stated: bool = False  # The problem's own rule has decided,
    complaint: str | None = None  # and has this against it.
    by_distribution: bool = False  # Or the distribution of further calls has.
    is_blank: bool = False  # That rule would take a constant too, so it does not decide.
    excused: bool = False  # Some of its elements are unstable.
    own_error: float = 0.0  # The reference's, on this input.
    undecidable: bool = False  # The reference's spread is as large as its answer.

    @property
    def within_limit(self) -> bool:
        return self.errors.within(self.limit)

    @property
    def wrong(self) -> bool:
        return bool(self.complaint) if self.stated else not (self.within_limit or self.undecidable)

    def report(self) -> OutputErrors:
        errors, exact = self.errors, compare.is_exact(self.expected)
        sized = not (exact or errors.non_finite or self.by_distribution)
        return OutputErrors(
            output=self.name,
            elements=errors.elements,
            wrong=0 if self.by_distribution else errors.wrong,
            l2_error=errors.l2 if sized else None,
            l2_limit=self.limit.l2,
            element_error=errors.element if sized else None,
            element_limit=None if exact else self.limit.element,
            non_finite=errors.non_finite,
        )


@dataclass
class Decision:
    outputs: list[Output]
    notes: list[str] = field(default_factory=list)

    @property
    def wrong(self) -> list[Output]:
        return [output for output in self.outputs if output.wrong]

    @property
    def inconclusive(self) -> bool:
        return not self.wrong and any(output.undecidable for output in self.outputs)


def decide(actual: Results, expected: Results, rule: Rule, rerun: Rerun | None = None) -> Decision:
    """About each of `expected`, whose shapes `actual` has. Without `rerun`, the limits stand."""
    decision = Decision([_measured(name, actual[name], y, rule) for name, y in expected.items()])
    if rerun and not rule.allclose and not any(output.complaint for output in decision.outputs):
        hearing = _Hearing(decision, rule, rerun)
        for step in (
            hearing.allow_usual_errors,
            hearing.excuse_as_before,
            hearing.allow_a_rounded_input,
            hearing.compare_with_float64,
            hearing.break_ties,
            hearing.allow_conditioning,
            hearing.excuse_unstable_elements,
        ):
            if decision.wrong:
                step()
        if rule.is_stock and not decision.wrong:
            hearing.refuse_dropped_values()
    return decision


def more_exact(rerun: Rerun, expected: Results, device: Device | None) -> tuple[Results, str]:
    """The reference's results by better arithmetic, and a note if that is not float64.

    Where they differ grossly, writes to one place may have raced. Then the same ones win again.
    """
    if exact := rerun(Vary(kind="float64")):
        small = (n for n in exact if n in expected and expected[n].nbytes <= _MOST_HANDED_OVER)
        raced = [expected[n] for n in small if spread.has_flips(expected[n], exact[n], device)]
        return (rerun(Vary(kind="float64"), *raced) if raced else {}) or exact, ""
    if exact := rerun(Vary(kind="float32")):
        return exact, "float64 cannot run, so the limit comes from plain float32"
    return {}, "float64 cannot run, so the limit is the base tolerance alone"


def _measured(name: str, actual: Tensor, expected: Tensor, rule: Rule) -> Output:
    limit = rule.limit(name, expected)
    errors = compare.measure(actual, expected, limit, rule.device)
    output = Output(name, actual, expected, limit, errors, name in rule.gradients)
    if name in rule.checked:
        output.stated, output.complaint = True, rule.checked[name]
    elif rule.tolerance:
        output.stated, output.complaint = True, tolerance.breach(actual, expected, rule.tolerance)
    if rule.wider and output.complaint:  # That rule was made for the problem's own inputs.
        output.stated, output.complaint = False, None
    is_excused = output.stated and not output.complaint and not output.within_limit
    if not (is_excused and rule.takes_constants and substance.is_blank(actual, expected)):
        return output
    if 2 * errors.non_finite > errors.elements or rule.takes_constants(name):
        limit = replace(rule, arithmetic=("bf16",)).limit(name, expected)
        errors = compare.measure(actual, expected, limit, rule.device)
        return Output(name, actual, expected, limit, errors, output.is_gradient, is_blank=True)
    return output


@dataclass
class _Hearing:
    """Each step admits what further runs of the reference show to be no fault."""

    decision: Decision
    rule: Rule
    rerun: Rerun

    @property
    def _wrong_floats(self) -> list[Output]:
        return [o for o in self.decision.wrong if not compare.is_exact(o.expected)]

    def allow_usual_errors(self) -> None:
        """They are known after the first time, and spare most calls a run in float64."""
        for output in self._wrong_floats:
            if errors := self.rule.usual().get(output.name):
                self._raise_limit(output, errors)

    def allow_a_rounded_input(self) -> None:
        """Tensor cores take a 16-bit input in its own type, also after it has been scaled. So a
        wider result may carry the error of one more rounding of it."""
        narrow = [x for x in self.rule.inputs if x.is_floating_point() and x.itemsize == 2]
        wide = [output for output in self._wrong_floats if output.expected.itemsize > 2]
        moved = self.rerun(Vary(kind="nudged")) if narrow and wide else {}
        for output in (o for o in wide if o.name in moved):
            step = spread.typical(output.expected, moved[output.name], self.rule.device)
            if step.l2 <= torch.finfo(narrow[0].dtype).eps * _MOST_AMPLIFIED:
                once = (step.l2 * _ROUNDING_OVER_STEP, step.element * _ROUNDING_OVER_STEP)
                self._raise_limit(output, Errors(step.elements, 0, *once))

    def compare_with_float64(self) -> None:
        if not self._wrong_floats:
            return
        exact, note = self._more_exact()
        if note:
            self.decision.notes.append(note)
        for output in (o for o in self._wrong_floats if o.name in exact):
            own = spread.own_errors(output.expected, exact[output.name], self.rule.device)
            output.own_error, change = own.l2, output.limit.change
            if change and own.l2 > compare.MAX_LOCAL_ERROR * change.size:  # It is mere rounding.
                usual = limits.base_tolerance(output.expected, ()).l2
                output.limit = replace(output.limit, l2=usual, change=None)
            self._admit(output, own, exact[output.name])
            if output.wrong and own.l2 <= MEANINGLESS:
                # The reference's errors may be too uneven for any limit, as in 16-bit attention.
                better = self._against(output, exact[output.name].to(output.expected.dtype))
                if better.within_limit:
                    output.expected, output.errors = better.expected, better.errors
                    self._note(output, "was held to the reference's more exact run")

    def break_ties(self) -> None:
        """One way of breaking them must give the answer as a whole, not element by element."""
        decision, wrong = self.decision, self.decision.wrong
        indices = [o.actual for o in wrong if compare.is_exact(o.expected)]
        hopeless = all(o.errors.wrong > o.errors.elements / 2 for o in wrong)
        if hopeless and not indices and not self.rule.gradients:
            return
        orders = [FIRST, LAST, EVENLY] if self.rule.gradients else [FIRST, LAST]
        answers = [[y] for y in indices[:2]] or [[o.actual for o in wrong]]
        for order, preferred in [*((FIRST, ys) for ys in answers), *((n, []) for n in orders)]:
            results = self.rerun(Vary(kind="ties", number=order), *preferred)
            if all(output.name in results for output in decision.outputs):
                others = [self._against(o, results[o.name]) for o in decision.outputs]
                if _count_wrong(others) < _count_wrong(decision.outputs):
                    decision.outputs = others
                    decision.notes.append("exact ties were broken in another order")
            if not decision.wrong:
                return

    def allow_conditioning(self) -> None:
        """A stable method is exact for inputs a few roundings away. The reference's own error is
        one sample of what that does, and may be a lucky one."""
        rule, doubtful = self.rule, [o for o in self._wrong_floats if not o.errors.non_finite]
        step = max([limits.step_of(name) for name in self._arithmetic], default=0)
        if rule.wider and (step or any(o.expected.itemsize < 4 for o in doubtful)):
            nudge = Vary(kind="nudged", size=step)  # Wider inputs may need more than 16 bits.
        else:
            luck = _MAX_ERROR_OVER_REFERENCE_ERROR["rescaled" if rule.rescaled else "stock"]
            doubtful = [o for o in doubtful if o.errors.l2 < luck * o.own_error]
            doubtful = [o for o in doubtful if o.expected.itemsize >= 4]
            # A method need not be stable for each row where kbench has scaled the rows apart.
            nudge = Vary(kind="nudged_by_norm" if rule.rescaled else "nudged_wide", size=_ROUNDING)
        largest = dict.fromkeys((output.name for output in doubtful), 0.0)
        for run in range(_RUNS):
            moved = self.rerun(nudge.model_copy(update={"number": run})) if doubtful else {}
            doubtful = [output for output in doubtful if output.name in moved]
            for output in doubtful:
                swing = spread.typical(output.expected, moved[output.name], rule.device)
                largest[output.name] = max(largest[output.name], swing.l2)
                self._admit(output, swing, moved[output.name])
            reached = (o for o in doubtful if run * o.errors.l2 <= _OUT_OF_REACH * largest[o.name])
            doubtful = [output for output in reached if output.wrong]

    def excuse_as_before(self) -> None:
        """What has helped in earlier calls comes first, which spares most of the other runs."""
        if all(output.name in self.rule.unstable for output in self.decision.wrong):
            self.excuse_unstable_elements(only_nudged=True)

    def excuse_unstable_elements(self, *, only_nudged: bool = False) -> None:
        """Near ties, the edges of steps, kinks, and sums that cancel show when the reference's
        inputs and weights are nudged by a part of the limit."""
        wrong, where = self.decision.wrong, self.rule.device.name if self.rule.device else None
        if not all(map(self._could_be_unstable, wrong)):
            return
        masks = {o.name: torch.zeros_like(o.expected, dtype=torch.bool) for o in wrong}
        size = self._nudge_size(wrong)

        def mostly_reached(output: Output) -> bool:
            sides = (output.actual, output.expected, output.limit, self.rule.device)
            left = compare.measure(*sides, excused=masks[output.name]).wrong
            return 0 < left <= output.errors.wrong / 2

        def nudges() -> Iterator[Vary]:
            """A random move misses an unstable element about one time in four. So among many
            thousands, a few are left by chance, and get further moves."""
            yield from _nudges(size, kinks=bool(self.rule.gradients))
            if all(map(mostly_reached, self.decision.wrong)):
                yield from (Vary(kind="nudged", size=size, number=_RUNS + n) for n in range(_RUNS))

        for nudge in (n for n in nudges() if n.kind == "nudged" or not only_nudged):
            moved = self.rerun(nudge)
            if nudge.kind == "nudged_whole" and self._jumps(moved, size):
                continue
            for output in (o for o in self.decision.wrong if o.name in moved):
                sides = (output.expected, output.actual, moved[output.name])
                spread.mark_reached(masks[output.name], *sides, size, where)
                self._excuse(output, masks[output.name])
            if not self.decision.wrong:
                return

    def refuse_dropped_values(self) -> None:
        """Unless they are only the reference's rounding, or it cannot judge."""
        judged = (o for o in self.decision.outputs if not (o.stated or o.undecidable))
        for output in (o for o in judged if o.limit.small_rows):
            if output.errors.l2 and substance.dropped(output.actual, output.expected):
                exact = self._more_exact()[0].get(output.name, output.expected)
                output.complaint = substance.dropped(output.actual, exact)
                output.stated = bool(output.complaint)

    def _more_exact(self) -> tuple[Results, str]:
        expected = {output.name: output.expected for output in self.decision.outputs}
        return more_exact(self.rerun, expected, self.rule.device)

    def _admit(self, output: Output, swing: Errors, other: Tensor) -> None:
        """`other` is a run of the reference, which lies `swing` away from the first."""
        most = _MEANINGLESS_GRADIENT if output.is_gradient else MEANINGLESS
        if swing.l2 > most and swing is not NOISE:
            reach = limits.raised(output.limit, swing).l2 or 0
            output.undecidable = output.errors.l2 <= reach and not output.errors.non_finite
            return
        limit = limits.raised(output.limit, swing)
        if (
            limit.small_rows
            and compare.measure(other, output.expected, limit, self.rule.device).wrong
        ):
            output.limit = replace(output.limit, small_rows=False)  # The reference loses them too.
        self._raise_limit(output, swing)

    def _raise_limit(self, output: Output, errors: Errors) -> None:
        output.limit = limits.raised(output.limit, errors)
        output.errors = self._against(output, output.expected).errors
        if errors is NOISE:
            self._note(output, "is zero but for the reference's rounding")

    def _against(self, output: Output, expected: Tensor) -> Output:
        errors = compare.measure(output.actual, expected, output.limit, self.rule.device)
        return replace(output, expected=expected, errors=errors)

    def _excuse(self, output: Output, mask: Tensor) -> None:
        sides = (output.actual, output.expected, output.limit, self.rule.device)
        if output.errors.elements >= FEW and not output.is_gradient:
            beyond = torch.zeros_like(mask)  # Only those beyond the limit need an excuse.
            compare.measure(*sides, mark=beyond)
            mask = mask & spread.with_their_rows(beyond)
        errors = compare.measure(*sides, excused=mask)
        if errors.within(output.limit) and not _repeats_an_index(output):
            output.errors, output.excused = errors, True
            self._note(output, f"has {int(mask.sum())} elements that rounding alone moves as far")

    def _could_be_unstable(self, output: Output) -> bool:
        """Elements that leave the whole within its limit need not be rare: in a short sequence,
        the rows whose terms cancel may be a few in a hundred."""
        errors = output.errors
        is_slight = errors.l2 <= (output.limit.l2 or 0)
        share = 0.5 if compare.is_exact(output.expected) or is_slight else RARE
        return not errors.non_finite and (
            errors.elements < FEW
            or 0 < errors.wrong <= share * errors.elements
            or output.is_gradient  # One kink reaches every weight before it.
            or self._only_in_small_rows(output)
        )

    def _only_in_small_rows(self, output: Output) -> bool:
        lenient = replace(output, limit=replace(output.limit, small_rows=False))
        return output.limit.small_rows and self._against(lenient, output.expected).within_limit

    @property
    def _arithmetic(self) -> tuple[str, ...]:
        rule = self.rule
        return (*rule.arithmetic, "tf32") if rule.convolves_in_tf32 else rule.arithmetic

    def _nudge_size(self, wrong: list[Output]) -> float:
        first = next((x for x in self.rule.inputs if x.is_floating_point()), torch.zeros(0))
        size = limits.base_tolerance(first, self._arithmetic).l2 or 0
        if not all(output.is_gradient for output in wrong):
            size = max(output.limit.l2 or size for output in wrong)
        elif not self._arithmetic:
            size /= 5  # Nudge less for gradients: each crossing of a ReLU's zero changes them all.
        return min(size / 4, RARE)

    def _jumps(self, moved: Results, size: float) -> bool:
        """At a kink the outputs move smoothly. Where they jump, a label or a mask was nudged."""
        return any(
            compare.measure(moved[o.name], o.expected, o.limit, self.rule.device).l2
            > _OUT_OF_REACH * max(size, torch.finfo(o.expected.dtype).eps / 10)
            for o in self.decision.outputs
            if o.name in moved and not o.is_gradient and not compare.is_exact(o.expected)
        )

    def _note(self, output: Output, words: str) -> None:
        self.decision.notes.append(f"`{output.name}` {words}")


def _count_wrong(outputs: list[Output]) -> int:
    return sum(output.errors.wrong for output in outputs)


def _nudges(size: float, *, kinks: bool) -> Iterator[Vary]:
    """Float64 settles near ties as a more exact solution does. Then pairs of opposite moves."""
    yield Vary(kind="float64")
    yield from (Vary(kind="edges", size=direction) for direction in (1, -1))
    for pair in range(_RUNS // 2):
        yield from (Vary(kind="nudged", size=way, number=pair) for way in (size, -size))
        if kinks:
            yield from (Vary(kind="nudged_whole", size=way, number=pair) for way in (size, -size))


def _repeats_an_index(output: Output) -> bool:
    """Each place may hold one of two near ties, but not both the same."""
    if not compare.is_exact(output.expected) or output.expected.dim() < 2:
        return False
    got, want = (y.long().sort().values.diff() == 0 for y in (output.actual, output.expected))
    return bool(got.any() and not want.any())
