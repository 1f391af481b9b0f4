"""Where a solution's values part from the reference's. Pure functions.

A solution may fuse or reorder steps, so a value that the reference lacks proves nothing by itself.
What is said is how far the two agree.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from kbench.judge.feedback.patterns import Pattern
from kbench.protocol.messages import Value
from kbench.protocol.sketch import ancestry, distance

MAX_NAMED = 4
_LEAST_SAMPLE = 256
_SMOOTH = 0.02


@dataclass(frozen=True)
class Parting:
    step: int = 0  # The reference's first that the solution is not seen to get right.
    pattern: Pattern | None = None


def find(
    reference: Sequence[Value],
    solution: Sequence[Value],
    inputs: Sequence[Sequence[float]],
    tolerance: float,
) -> Parting:
    """`inputs` are the sketches of the call's."""
    twins = [_twins(value, reference, tolerance) for value in solution]
    right = ancestry(reference, {number for found in twins for number in found})
    lost = [n for n, step in enumerate(reference) if step.computes and n not in right]
    if not lost:
        return Parting(len(reference))
    strays = [value for value, found in zip(solution, twins, strict=True) if not found]
    good = [*inputs, *(reference[number].sketch for number in right)]
    if module := _first_module(reference, lost, strays, good, tolerance):
        return Parting(lost[0], module)
    earlier = [
        (max(numbers), -at)
        for at, found in enumerate(twins)
        if (numbers := [n for n in found if n < lost[0] and _is_computed(n, reference)])
    ]
    if not earlier:
        return Parting(lost[0])
    number, at = max(earlier)
    last = solution[-at]
    finding = f"Its values are the reference's as far as {reference[number].name}{_line(last)}."
    # One in another layout has the size of a step that is lost. Scratch memory need not.
    sizes = {reference[n].elements for n in lost}
    later = [v for v, found in zip(solution[-at:], twins[-at:], strict=True) if not found]
    stray = next((value for value in later if value.elements in sizes), None)
    finding += (
        f" The first that the reference lacks is {stray.name}{_line(stray)}." if stray else ""
    )
    hint = f"Check what follows: {_listed([reference[n] for n in lost])}."
    return Parting(lost[0], Pattern(finding, hint, line=stray.line if stray else None))


def formula(
    reference: Sequence[Value], inputs: Sequence[Tensor], got: Tensor, want: Tensor
) -> Pattern | None:
    """Whether the error is a function of one earlier value, element by element. That shows inside a
    fused kernel that the value is right. All tensors are samples of the same places."""
    if len(got) < _LEAST_SAMPLE or not (got - want).isfinite().all():
        return None
    steps = [step for step in reference if step.computes]
    known = [(-1, "the input", x) for x in inputs]
    known += [(n, s.name, got.new_tensor(s.sample)) for n, s in enumerate(steps) if s.sample]
    for number, name, x in known:
        order = x.argsort()
        if _zeros_lie_among_others(got[order], want[order]):
            continue
        if number + 1 < len(steps) and all(_is_smooth(y, order) for y in (want, got, got - want)):
            wrong = (got - want).abs() >= (got - want).abs().quantile(0.75).clamp(min=1e-30)
            at = int(order[wrong[order]][int(wrong.sum()) // 2])
            return Pattern(
                f"In a sample of {len(got):,} elements it is a function of {name} alone, but not "
                f"the right one: it makes {got[at]:.6g} of {x[at]:.6g}, where {want[at]:.6g} is "
                "expected.",
                f"Check the formula of {_listed(steps[number + 1 :])}.",
            )
    return None


def _zeros_lie_among_others(got: Tensor, want: Tensor) -> bool:
    """Then something else than that order decides which elements are lost."""
    lost = ((got == 0) & (want != 0)).nonzero().flatten()
    return len(lost) >= len(got) // 16 and bool(got[int(lost[0]) : int(lost[-1])].any())


def _is_smooth(values: Tensor, order: Tensor) -> bool:
    """Far more so in that order than in their own. By ranks, lest a few large ones decide."""
    values = values.unique(return_inverse=True)[1]
    changes = values.diff().abs()
    spread = changes.count_nonzero() >= len(values) // 16
    return bool(spread and values[order].diff().abs().sum() < _SMOOTH * changes.sum())


def _listed(steps: Sequence[Value]) -> str:
    names = list(dict.fromkeys(step.name for step in steps))
    return ", ".join(names[:MAX_NAMED]) + (", and so on" if len(names) > MAX_NAMED else "")


def _twins(value: Value, reference: Sequence[Value], tolerance: float) -> list[int]:
    """The steps that it equals. One that is clearly nearer rules out those that change little."""
    near = {
        number: gap
        for number, step in enumerate(reference)
        if step.elements == value.elements
        and (gap := distance(value.sketch, step.sketch)) <= tolerance
    }
    return [number for number, gap in near.items() if gap <= 2 * min(near.values())]


def _is_computed(number: int, reference: Sequence[Value]) -> bool:
    """Else it is only a view of an input."""
    return any(reference[n].computes for n in ancestry(reference, {number}))


def _first_module(
    reference: Sequence[Value],
    lost: list[int],
    strays: list[Value],
    good: Sequence[Sequence[float]],
    tolerance: float,
) -> Pattern | None:
    """One of the same name on both sides, which makes something else of a right input."""
    after = {
        path: n for n in reversed(range(lost[0], len(reference))) for path in reference[n].modules
    }
    for value in (value for value in strays if value.modules and value.modules[0] in after):
        if not any(distance(value.given, sketch) <= tolerance for sketch in good):
            return None
        if value.elements != reference[after[value.modules[0]]].elements:
            return None
        return Pattern(
            f"{value.name} is the first module whose output differs from the reference's, "
            f"though its input is one of the reference's values{_line(value)}.",
            f"Check what it computes, and its weights, from {reference[lost[0]].name} on.",
            line=value.line,
        )
    return None


def _line(value: Value) -> str:
    return f" (line {value.line})" if value.line else ""
