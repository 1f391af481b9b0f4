"""Describe how a wrong output is wrong, so that its author can find the mistake. Pure functions."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from kbench.devices.base import Device
from kbench.judge.correctness import compare
from kbench.judge.correctness.compare import Limit, thinned

_TAIL = "Round the grid and loop counts up, and guard the remainder with a bounds check."


@dataclass(frozen=True)
class Pattern:
    finding: str
    hint: str


@dataclass(frozen=True)
class Evidence:
    actual: torch.Tensor
    expected: torch.Tensor
    wrong: torch.Tensor  # A mask.
    limit: Limit
    l2: float
    lookalikes: Mapping[str, torch.Tensor]  # Other tensors of the call, by their descriptions.
    device: Device | None = None

    def sampled(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Some finite pairs of values."""
        got, want = (compare.widen(thinned(t)).real for t in (self.actual, self.expected))
        finite = got.isfinite() & want.isfinite()
        return got[finite], want[finite]

    def matches(self, got: torch.Tensor, want: torch.Tensor) -> bool:
        if got.shape != want.shape:
            return False
        return compare.measure(got, want, self.limit, self.device).within(self.limit)


def worst(evidence: Evidence) -> str:
    """The element that is furthest off, in words."""
    best: tuple[float, list[int]] = (-1.0, [])
    for index in compare.pieces(evidence.expected.shape):
        error = (
            compare.widen(evidence.actual[index]) - compare.widen(evidence.expected[index])
        ).abs()
        error = error.nan_to_num(torch.inf)
        if evidence.wrong.any():
            error = error.masked_fill(~evidence.wrong[index], -1)
        if (largest := error.max().item()) > best[0]:
            inner = [int(i) for i in torch.unravel_index(error.argmax().cpu(), error.shape)]
            if index and isinstance(index[-1], slice):
                inner[0] += index[-1].start
            best = (largest, [i for i in index if isinstance(i, int)] + inner)
    at = tuple(best[1])
    got, want = evidence.actual[at].item(), evidence.expected[at].item()
    return f"The worst, at {list(at)}, is {got:.6g} where {want:.6g} is expected."


def find(evidence: Evidence) -> list[Pattern]:
    """What the places of the errors say, then what their values say."""
    finders = (_unwritten, _constant, _lookalike, _swapped_axes, _factor_or_offset, _rounding)
    values = next(filter(None, (finder(evidence) for finder in finders)), None)
    return [*_regions(evidence.wrong), *filter(None, [values])]


def _unwritten(e: Evidence) -> Pattern | None:
    if compare.is_exact(e.expected):
        return None
    # Fresh memory is filled with NaN on a card, and with nearly the largest number on the CPU.
    huge = torch.finfo(e.expected.dtype).max / 2
    odd = [~(compare.widen(thinned(t)).abs() < huge) for t in (e.actual, e.expected)]
    spoiled = compare.survey(e.actual)[1] - compare.survey(e.expected)[1]
    if spoiled > 0 or (odd[0] & ~odd[1]).any():
        return Pattern(
            "It holds NaN, infinity or poison where the reference is finite.",
            "Either those elements are never written or a read goes past an input's end (such "
            "memory is filled with poison), or the arithmetic overflows or divides 0 by 0.",
        )
    if spoiled < 0:
        return Pattern(
            "It is finite where the reference gives NaN or infinity.",
            "NaN and infinity must appear in the same places: use a true infinity in masks.",
        )
    return None


def _constant(e: Evidence) -> Pattern | None:
    got, _ = e.sampled()
    if len(got) < 2 or got.min() != got.max():
        return None
    return Pattern(
        f"Every element is {got[0].item():.6g}.",
        "The result does not depend on the input. Check that the kernel is launched, that the "
        "launch succeeds (cudaGetLastError), and that it writes the tensor that is returned.",
    )


def _lookalike(e: Evidence) -> Pattern | None:
    for name, other in e.lookalikes.items():
        if other.dtype == e.actual.dtype and e.matches(e.actual, other):
            return Pattern(
                f"It equals {name}.", "Compute it from each call's inputs, of any sign and size."
            )
    return None


def _swapped_axes(e: Evidence) -> Pattern | None:
    shape = list(e.expected.shape)
    for i, j in itertools.combinations(range(min(len(shape), 6)), 2):
        other = shape.copy()
        other[i], other[j] = shape[j], shape[i]
        if e.matches(e.actual.reshape(other).transpose(i, j), e.expected):
            return Pattern(
                f"The values are right, but stored with axes {i} and {j} swapped.",
                f"The output is laid out as {shape}, not {other}: fix the index of the store.",
            )
    return None


def _factor_or_offset(e: Evidence) -> Pattern | None:
    got, want = e.sampled()
    error = (got - want).norm()
    if len(got) < 4 or not want.any() or error == 0:
        return None
    factor, offset = (got @ want / (want @ want)).item(), (got - want).mean().item()
    if (got - factor * want).norm() < error / 5:
        return Pattern(
            f"It is the expected value times a constant factor, {factor:.5g}.",
            "Look for a missing or doubled scale, or a division by the wrong count.",
        )
    if (got - offset - want).norm() < error / 5:
        return Pattern(
            f"It is the expected value plus a constant, {offset:.5g}.",
            "Look for a missing or doubled term, or a wrong initial value.",
        )
    return None


def _rounding(e: Evidence) -> Pattern | None:
    got, want = e.sampled()
    spread = (got != want).double().mean() if len(got) else 0
    if e.limit.l2 is None or not 0 < e.l2 < 0.02 or spread < 0.3:
        return None
    like = "TF32 or float16" if e.l2 < 1e-3 else "bfloat16"
    like = f", as {like} arithmetic gives" if e.limit.l2 < 1e-3 else ""
    return Pattern(
        f"The errors are small and everywhere{like}.",
        "Compute and accumulate in the problem's own precision or better (Triton's dot needs "
        'input_precision="ieee" for float32), and check small constants such as eps.',
    )


def _regions(wrong: torch.Tensor) -> list[Pattern]:
    count = int(wrong.count_nonzero())
    if count in (0, wrong.numel()):
        return []
    if count == 1:
        return [Pattern("Only this one element is wrong.", "Check the edges, and look for a race.")]
    found = []
    for axis, size in enumerate(wrong.shape):
        hit = wrong.movedim(axis, 0).reshape(size, -1).any(dim=1).nonzero().flatten().cpu()
        # Scattered errors miss some indices by chance.
        if len(hit) < size and count >= 4 * len(hit) * (wrong.dim() > 1):
            pattern = _along(axis, size, hit)
            found += [pattern] if pattern else []
    if found:
        return found[:3]
    first = int(wrong.reshape(-1).byte().argmax())
    if first and count > 0.4 * (wrong.numel() - first) and first > wrong.numel() / 10:
        tail = wrong.numel() - first
        return [Pattern(f"Only the tail is wrong: the last {tail} elements in memory.", _TAIL)]
    return []


def _along(axis: int, size: int, hit: torch.Tensor) -> Pattern | None:
    first, last = int(hit[0]), int(hit[-1])
    span = f"indices {first} to {last}" if first < last else f"index {first}"
    where = f"{span} of axis {axis} (size {size})"
    steps = hit.diff().unique()
    if last == size - 1 and len(hit) == size - first and first > size / 2:
        return Pattern(f"Only the tail is wrong: {where}.", _TAIL)
    if first == last:
        return Pattern(f"Only {where} is wrong.", "Check the offset of that head, channel or row.")
    if len(steps) == 1 and steps[0] > 1 and len(hit) > 2:
        return Pattern(
            f"One in every {int(steps[0])} is wrong, along {where}.",
            "Check the edges of tiles, and the lanes of vector accesses.",
        )
    if first >= 8 and first % 8 == 0 and size >= 2 * first:
        return Pattern(
            f"The first {first} positions of axis {axis} (size {size}) are right, but no more.",
            f"If the work is split into chunks or blocks of {first}, the state is lost between "
            "chunks, or the later blocks have a wrong offset or are never launched.",
        )
    if len(hit) == last - first + 1:
        return Pattern(f"Only {where} are wrong.", "Check the strides and offsets along that axis.")
    return None
