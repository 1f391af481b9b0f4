"""Describe how a wrong output is wrong, so that its author can find the mistake. Pure functions.

A finding states what was checked on the tensors, never a cause. Its hint says what to check.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from kbench.devices.base import Device
from kbench.numerics import compare
from kbench.numerics.compare import Limit, thinned

_TAIL = "Check that the number of blocks is rounded up, and that the remainder has a bounds check."
_EDGES = "Check how padding and the edges are handled."
_CHUNKS = "If the work is split into chunks of {}, check whether the state is lost between chunks."
_LATER = "Check the strides and offsets from there on, and that the work covers all of it."
_SMALL = 0.02  # An error as a whole that rounding could give.
_ROUNDED = 4e-3  # Up to this, one rounding of the result to bfloat16 could.
_LOOSE = 3e-3  # Values further apart are not the same, however wrong the output is.
_ROUGH_FIT = 0.2  # The share of an error that a factor may leave unexplained.
_MOSTLY = 0.75  # Above the half that chance gives.
_LONG_SUM = 1 << 15
_FEW, _MANY = 8, 32  # Elements. Fewer have a value, or a place, in common by chance.
_POISONS = (0xFF, 0x7F, 0xFE)  # Of the bytes of inputs' gaps, fresh memory and shared memory.


@dataclass(frozen=True)
class Pattern:
    finding: str
    hint: str
    line: int | None = None


@dataclass(frozen=True)
class Evidence:
    actual: torch.Tensor
    expected: torch.Tensor
    wrong: torch.Tensor  # A mask.
    limit: Limit
    l2: float
    lookalikes: Mapping[str, torch.Tensor]  # Other tensors of the call, by their descriptions.
    device: Device | None = None
    terms: int | None = None  # Of the reference's longest sum, if it was traced.
    uneven: bool = False  # kbench has scaled random places of the inputs.
    enlarged: bool = False  # It has made them larger, after the same shape had passed.
    largest: int = 0  # The elements of the call's largest tensor.

    @property
    def on_a_card(self) -> bool:
        return bool(self.device and self.device.is_accelerator)

    @property
    def tolerance(self) -> float:
        """Within which two tensors count as the same, beside an error of this size."""
        return max(self.limit.l2 or 1e-4, min(self.l2 / 50, _LOOSE))

    def sampled(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Some finite pairs of values."""
        sides = (compare.widen(thinned(t)) for t in (self.actual, self.expected))
        got, want = (torch.cat([y.real, y.imag]) if y.is_complex() else y for y in sides)
        finite = got.isfinite() & want.isfinite()
        return got[finite], want[finite]

    def matches(self, got: torch.Tensor, want: torch.Tensor) -> bool:
        same_shape = got.shape == want.shape
        return same_shape and compare.measure(got, want, self.limit, self.device).within(self.limit)

    def explained_by(self, other: torch.Tensor) -> bool:
        """Whether the output equals `other`. A few numbers could do so by chance."""
        errors = compare.measure(self.actual, other, self.limit, self.device)
        if compare.is_exact(other):
            return not errors.wrong
        same = not errors.wrong or (errors.l2 <= self.l2 / 50 and not errors.non_finite)
        return same and errors.l2 <= self._beyond_chance(other)

    def equals(self, want: torch.Tensor, view: torch.Tensor | None = None) -> bool:
        """Whether the output, or a view of it, equals `want` in every element."""
        got, limit = self.actual if view is None else view, replace(self.limit, members=None)
        errors = compare.measure(got, want, limit, self.device)
        return errors.within(limit) and errors.l2 <= self._beyond_chance(want)

    def _beyond_chance(self, other: torch.Tensor) -> float:
        margin = 1000 if other.numel() < _FEW else 10 if other.itemsize >= 4 else 3
        return min(self.tolerance, self.l2 / margin)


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
    is_narrow = not compare.is_exact(evidence.expected) and evidence.expected.itemsize < 8
    digits = 6 if f"{got:.6g}" != f"{want:.6g}" else 9 if is_narrow else 17
    return f"The worst, at {list(at)}, is {got:.{digits}g} where {want:.{digits}g} is expected."


def find(e: Evidence) -> list[Pattern]:
    """What the places of the errors say, then what their values say."""
    if small := _small_members(e):
        return [*filter(None, [_not_finite(e), small, _zeros(e)])]
    found = regions(e)
    if e.largest > torch.iinfo(torch.int32).max and not rounding(e):
        finding = "A tensor of this call has more elements than a 32-bit `int` can count."
        found.insert(0, Pattern(finding, "Check that sizes and offsets are computed in 64 bits."))
    finders = (plain_cause, _rearranged, _zeros, _repeated, _shuffled, linear, _large_mean)
    values = (finder(e) for finder in (*finders, rounding, _narrow_type))
    return [*found, *itertools.islice(filter(None, values), 1)]


def small_change(e: Evidence, inputs: Sequence[torch.Tensor]) -> Pattern | None:
    """An error that looks like rounding beside the result, but not beside what the model adds."""
    if not (change := e.limit.change) or e.l2 > _FEW * change.size:
        return None
    before = compare.widen(thinned(inputs[change.position]))
    got, want = (compare.widen(thinned(y)) - before for y in (e.actual, e.expected))
    finding = (
        f"It should be input {change.position} with a small change, {change.size:.2g} of its "
        f"size, and the error is {e.l2 / change.size:.0%} of that change."
    )
    factor = (got.vdot(want) / want.vdot(want)).real.item()
    if (got - factor * want).norm() < _ROUGH_FIT * (got - want).norm():
        finding += f" The solution's change is about {factor:.2g} times the reference's."
    return Pattern(finding, "Check the small term: its sign, its scale and its operands.")


def _small_members(e: Evidence) -> Pattern | None:
    small, count = e.limit.members, int(e.wrong.count_nonzero())
    if not small or not count or small.of(e.wrong).count_nonzero() < count:
        return None
    places = ", ".join(map(str, small.indices[:4])) + (", ..." if len(small.indices) > 4 else "")
    return Pattern(
        f"It is wrong only where an input is far smaller than elsewhere: at {places} along axis "
        f"{small.axis}.",
        "Small values count too. Look for a threshold, an eps, an underflow, or a scale that they "
        "share with the large ones.",
    )


def plain_cause(e: Evidence) -> Pattern | None:
    """A finding that no slip of the reference would improve on."""
    return _not_finite(e) or _constant(e) or _lookalike(e)


def _not_finite(e: Evidence) -> Pattern | None:
    if compare.is_exact(e.expected):
        return None
    bits = thinned(e.actual).contiguous().view(torch.uint8).view(-1, e.actual.itemsize)
    is_wrong = thinned(e.wrong).to(bits.device)
    # A processor writes bfloat16's NaN with the same bits.
    is_telling = e.actual.itemsize > 2 or (e.actual.itemsize == 2 and e.on_a_card)
    if is_telling and any(((bits == byte).all(1) & is_wrong).any() for byte in _POISONS):
        return Pattern(
            "It holds the bits of the poison with which kbench fills memory before a call.",
            "Check that every element is written before forward returns, and that only inputs "
            "and written memory are read. If so, look for a NaN that is computed and negated.",
        )
    surplus = compare.survey(e.actual)[1] - compare.survey(e.expected)[1]
    if surplus > 0:
        hint = "Look for 0 / 0, for inf - inf, for an overflow, and for a read past a tensor's end."
        if e.enlarged:
            hint = "Smaller values passed, so check for an overflow: subtract the maximum before "
            hint += "exp, and keep sums, squares and scores in float32."
        return Pattern("It holds NaN or infinity where the reference is finite.", hint)
    if surplus < 0:
        hint = "They must appear in the same places: check that masks use a true infinity."
        return Pattern("It is finite where the reference gives NaN or infinity.", hint)
    return None


def _constant(e: Evidence) -> Pattern | None:
    got, want = e.sampled()
    if len(got) < 2 or got.min() != got.max() or want.min() == want.max():
        return None
    if not (e.actual == got[0].to(e.actual.device, e.actual.dtype)).all():
        return None
    runs = "is launched without an error (cudaGetLastError)" if e.on_a_card else "runs"
    return Pattern(
        f"Every element is {got[0].item():.6g}.",
        f"Check that the kernel {runs}, that it writes the tensor that is returned, and that no "
        "step before the last saturates or cancels.",
    )


def _lookalike(e: Evidence) -> Pattern | None:
    for name, other in e.lookalikes.items():
        if (other.dtype, other.shape) == (e.actual.dtype, e.actual.shape) and e.equals(other):
            return Pattern(f"It equals {name}.", "Check which tensor is written and returned.")
    return None


def _rearranged(e: Evidence) -> Pattern | None:
    shape = list(e.expected.shape)
    for i, j in itertools.combinations(range(min(len(shape), 6)), 2):
        swapped = e.expected.transpose(i, j)
        if e.equals(e.expected, e.actual.reshape(swapped.shape).transpose(i, j)):
            layout = f": the output is laid out as {shape}, not {list(swapped.shape)}"
            hint = f"Check the index of the store{layout if shape[i] != shape[j] else ''}."
            return Pattern(f"The values are right, but stored with axes {i} and {j} swapped.", hint)
    for (axis, size), late in itertools.product(enumerate(shape), (0, 1)):
        got, wrong = (y.narrow(axis, late, size - 1) for y in (e.actual, e.wrong))
        want, side = e.expected.narrow(axis, 1 - late, size - 1), "late" if late else "early"
        if size >= _FEW and wrong.any() and e.equals(want, got):
            hint = "Check for an index that is off by one, and whether a scan is inclusive."
            return Pattern(f"The values are right, but one place {side} along axis {axis}.", hint)
    return None


def _zeros(e: Evidence) -> Pattern | None:
    count = int(e.wrong.count_nonzero())
    zeros = int((e.wrong & (e.actual == 0).to(e.wrong.device)).count_nonzero())
    if zeros < (2 if zeros == count else max(_MANY, _MOSTLY * count)):
        return None
    which = "Every wrong element is" if zeros == count else f"{zeros:,} of the wrong elements are"
    hint = "Check that the work covers them, and that no mask, guard or clamp hides them."
    return Pattern(f"{which} exactly 0.", hint)


def _repeated(e: Evidence) -> Pattern | None:
    for axis, size in enumerate(e.expected.shape):
        got, want = ((y == y.narrow(axis, 0, 1)).all() for y in (e.actual, e.expected))
        if size > 1 and e.expected.numel() >= 4 * size and got and not want:
            return Pattern(
                f"It is the same at every index of axis {axis}, where the reference's is not.",
                "Check that each index has the offset along that axis.",
            )
    return None


def _shuffled(e: Evidence) -> Pattern | None:
    """Any two draws of one distribution are alike once sorted, but not as alike as this."""
    if not e.expected.is_floating_point() or not _FEW <= e.expected.numel() <= compare.PIECE:
        return None
    got, want = (compare.widen(y).flatten().sort().values for y in (e.actual, e.expected))
    if (got - want).norm() < min(1e-5 * want.std() * len(want) ** 0.5, e.l2 * want.norm() / 1e3):
        return Pattern("The values are right, but in the wrong places.", "Check the store's index.")
    return None


def linear(e: Evidence) -> Pattern | None:
    """A factor or an offset, fitted to a sample and then compared with every element. Rounding can
    look like either, but with more scatter about it."""
    got, want = e.sampled()
    if len(got) < 4 or not want.any() or not (error := (got - want).norm().item()):
        return None
    factor, offset = (got @ want / (want @ want)).item(), (got - want).mean().item()
    scaled, moved = (got - factor * want).norm().item(), (got - offset - want).norm().item()
    eps = 0 if compare.is_exact(e.expected) else torch.finfo(e.expected.dtype).eps
    exact = max(error / 100, min(_ROUGH_FIT * error, eps * want.norm().item()))
    if moved < min(exact, scaled / 2, want.norm() / 20) and e.equals(_mapped(e, 1, offset)):
        hint = "Look for a missing or doubled term, or a wrong initial value."
        return Pattern(f"It is the expected value plus a constant, {offset:.5g}.", hint)
    if not scaled < _ROUGH_FIT * min(error, got.norm().item()):
        return None
    other = _mapped(e, factor, 0)
    hint = "Look for a missing or doubled scale, a wrong count, or terms that a sum misses."
    if scaled < min(exact, moved / 2, max(eps, _LOOSE) * got.norm()) and e.equals(other):
        return Pattern(f"It is the expected value times a constant factor, {factor:.5g}.", hint)
    varied = len(got) >= _MANY and want.std() > _ROUGH_FIT * want.mean().abs()  # Else any fits.
    if varied and e.l2 >= _SMALL and compare.measure(e.actual, other, e.limit).l2 < _ROUGH_FIT:
        return Pattern(f"As a whole, it is about {factor:.3g} times the expected value.", hint)
    return None


def _mapped(e: Evidence, factor: float, offset: float) -> torch.Tensor:
    mapped = torch.empty_like(e.expected)
    for index in compare.pieces(mapped.shape):
        piece = factor * compare.widen(e.expected[index]) + offset
        mapped[index] = piece.round() if compare.is_exact(mapped) else piece
    return mapped


def rounding(e: Evidence) -> Pattern | None:
    """Errors such as rounding gives. Other things give them too."""
    got, want = e.sampled()
    if e.limit.l2 is None or not len(got) or not 0 < e.l2 < _SMALL:
        return None
    errors, scale = (got - want).abs()[(got != 0) | (want != 0)], want.square().mean().sqrt()
    if not len(errors) or not errors.median() > e.l2 * scale / 10:  # A few make the whole error.
        return None
    least = errors[errors < e.limit.element * scale]
    if len(least) >= _MANY and least.median() < min(e.limit.element, e.l2) * scale / 100:
        return None  # One part is exact, and another is not.
    terms = e.largest // e.expected.numel() if e.terms is None else e.terms
    if terms >= _LONG_SUM and e.l2 < terms * torch.finfo(torch.float32).eps / 100:
        summed = f"the reference has a sum of {terms:,} terms"
        guessed = f"an input has {terms:,} values for each of these"
        return Pattern(
            f"The error is small, and {summed if e.terms else guessed}.",
            "Check whether they are added one by one in float32: if so, keep several partial "
            "sums, or accumulate in double.",
        )
    if len(got) < _FEW or _large_mean(e):
        return None
    triton = ' (Triton\'s dot uses TF32 unless input_precision="ieee")' if e.on_a_card else ""
    return _narrow_type(e) or Pattern(
        "The errors are small, and spread over the elements.",
        f"Look for arithmetic in a lower precision{triton}, an approximate formula, and a missing "
        "small term such as eps.",
    )


def _large_mean(e: Evidence) -> Pattern | None:
    """Sums of positive terms are all alike, so even the wrong terms give a small error."""
    got, want = e.sampled()
    if len(got) < _MANY or not _ROUNDED < e.l2 < _SMALL or (got - want).std() < want.std() / 2:
        return None
    return Pattern(
        f"The error is small only beside the expected values' mean, {want.mean():.3g}: their "
        f"standard deviation is {want.std():.2g}, and that of the errors {(got - want).std():.2g}.",
        "Check which elements go into each result: the indices of the loads, and the axis of each "
        "sum or softmax.",
    )


def _narrow_type(e: Evidence) -> Pattern | None:
    def fits(y: torch.Tensor, kind: torch.dtype) -> bool:
        return all(y[i].to(kind).double().equal(y[i].double()) for i in compare.pieces(y.shape))

    if e.l2 < _SMALL and e.actual.numel() >= _FEW and e.actual.is_floating_point():
        for name, kind in (("bfloat16", torch.bfloat16), ("float16", torch.float16)):
            if fits(e.actual, kind) and not fits(e.expected, kind):
                return Pattern(f"Every value is a {name} number.", f"Look for a cast to {name}.")
    return None


def regions(e: Evidence) -> list[Pattern]:
    """With errors like rounding's, or uneven inputs, the wrong elements are there by chance."""
    count = int(e.wrong.count_nonzero())
    if count in (0, e.wrong.numel()) or e.uneven or rounding(e) or _constant(e):
        return []
    found = _places(e.wrong, count)
    if found and not compare.measure(e.actual, e.expected, e.limit, excused=e.wrong).within(
        e.limit
    ):
        rest = "That leaves out smaller errors, which together break the limit too."
        found[-1] = replace(found[-1], finding=f"{found[-1].finding} {rest}")
    return found


def _places(wrong: torch.Tensor, count: int) -> list[Pattern]:
    if count == 1:
        return [Pattern("Only this one element is wrong.", "Check the edges, and look for a race.")]
    # Before the axes, along each of which its tiles would look like chunks.
    if wrong.dim() > 1 and wrong.shape[-1] == wrong.shape[-2] and count >= _MANY:
        rows, columns = wrong.reshape(-1, *wrong.shape[-2:]).any(0).nonzero().T
        if (far := int((rows - columns).abs().max())) < wrong.shape[-1] // 4:
            finding = f"Only elements within {far} of the diagonal of the last two axes are wrong."
            return [Pattern(finding, "Check the tiles that the diagonal cuts, and their masks.")]
    if found := [*filter(None, (_along(wrong, axis) for axis in range(wrong.dim())))]:
        return found[:3]
    first = int(wrong.reshape(-1).byte().argmax())
    rest = wrong.numel() - first
    if first >= _FEW and count > (0.4 if first > wrong.numel() / 10 else 0.9) * rest:
        finding = f"The first {first:,} elements are right, and {count:,} of the others are not."
        return [Pattern(finding, _TAIL if first > rest else _LATER)]
    sides = wrong.shape[2:]  # After a batch's axis and a channel's, as in a convolution.
    for width in range(1, min(min(sides, default=0) // 4, _FEW) + 1):
        if count >= _MANY and not wrong[:, :, *[slice(width, -width)] * len(sides)].any():
            finding = f"Only a border of width {width} is wrong, along the axes from 2 on."
            return [Pattern(finding, _EDGES)]
    return []


def _along(wrong: torch.Tensor, axis: int) -> Pattern | None:
    """Which indices of one axis have a wrong element."""
    size = wrong.shape[axis]
    slices = wrong.movedim(axis, 0).reshape(size, -1)
    hit = slices.any(dim=1).nonzero().flatten().cpu()
    if len(hit) == size or (wrong.dim() > 1 and wrong.count_nonzero() < 4 * len(hit)):
        return None  # Scattered errors miss some indices by chance.
    first, last, steps, name = int(hit[0]), int(hit[-1]), hit.diff(), f"axis {axis} (size {size})"
    where = f"indices {first} to {last} of {name}" if first < last else f"index {first} of {name}"
    gaps, is_chunk = (steps > 1).nonzero(), first % _FEW == 0 and 0 < first <= size / 2
    if is_chunk and slices[first::first].any(dim=1).all():  # A recurrence that forgets recovers.
        reach = int((hit % first).max())
        begun, left = (int(slices[first + n :: first].count_nonzero()) for n in (0, reach))
        if begun >= max(4 * left, _MANY):
            finding = f"Errors begin at each multiple of {first} along {name}: {begun:,} elements "
            finding += f"are wrong there, and {left:,} at {reach} places further."
            return Pattern(finding, _CHUNKS.format(first))
    if last == size - 1 and not len(gaps) and first > size / 2:
        return Pattern(f"Only the tail is wrong: {where}.", _TAIL)
    if first == last:
        return Pattern(f"Only {where} is wrong.", "Check the offset of that head, channel or row.")
    if (first, last, len(gaps)) == (0, size - 1, 1) and max(2 * len(hit), _FEW) <= size:
        ends = f"the first {int(gaps) + 1} and the last {len(hit) - int(gaps) - 1}"
        return Pattern(f"Only the ends of {name} are wrong: {ends}.", _EDGES)
    if len(gaps) > 1 and len(steps.unique()) == 1:
        hint = "Check the edges of tiles, and the lanes of vector accesses."
        return Pattern(f"Only {where}, in steps of {int(steps[0])}, are wrong.", hint)
    if (is_chunk and len(hit) > (size - first) / 2) or (first, len(hit)) == (1, size - 1):
        finding = f"Along {name}, errors begin at index {first}, and {len(hit)} indices have some."
        return Pattern(finding, f"{_CHUNKS.format(first)} {_LATER}" if is_chunk else _LATER)
    if not len(gaps) and len(hit) < _MOSTLY * size:
        return Pattern(f"Only {where} are wrong.", "Check the strides and offsets along that axis.")
    return None
