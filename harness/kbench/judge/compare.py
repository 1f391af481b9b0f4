"""How far one tensor is from another. Pure functions, which work in pieces to bound memory."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch.linalg import vector_norm

PIECE = 1 << 24  # Elements.
_SHORTEST_ROW = 16  # A shorter one says too little about its own scale.
# A row counts as at least this share of the whole's scale: it may be small by cancellation.
_LEAST_ROW_SCALE = 0.1
_RAW = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

Index = tuple[int | slice, ...]


@dataclass(frozen=True)
class Limit:
    l2: float | None  # On the RMS error over the output's RMS.
    element: float  # On |error| / (|expected| + the RMS of its row).
    least_scale: float = 0.0
    unit_scale: bool = False  # 1 in place of the row's RMS, which is `torch.allclose`.


@dataclass(frozen=True)
class Errors:
    elements: int
    wrong: int = 0
    l2: float = 0.0
    element: float = 0.0

    def within(self, limit: Limit) -> bool:
        return self.wrong == 0 and (limit.l2 is None or self.l2 <= limit.l2)


def pieces(shape: torch.Size, size: int = PIECE) -> Iterator[Index]:
    """Indices that cover a tensor in order, and keep rows whole where they fit."""
    if math.prod(shape) <= size:
        yield ()
        return
    inner = math.prod(shape[1:])
    if inner <= size:
        step = size // inner
        yield from ((slice(start, start + step),) for start in range(0, shape[0], step))
    else:
        for first in range(shape[0]):
            yield from ((first, *rest) for rest in pieces(shape[1:], size))


def raw(tensor: torch.Tensor) -> torch.Tensor:
    """The same bits as integers."""
    return tensor.view(_RAW.get(tensor.element_size(), tensor.dtype))


def identical(a: torch.Tensor, b: torch.Tensor) -> bool:
    return all(torch.equal(raw(a[i]), raw(b[i].to(a.device))) for i in pieces(a.shape, 16 * PIECE))


def is_exact(tensor: torch.Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


def widen(piece: torch.Tensor, device: str | None = None) -> torch.Tensor:
    piece = piece.to(device or piece.device)
    return piece.to(torch.complex128 if piece.is_complex() else torch.float64)


def survey(tensor: torch.Tensor, device: str | None = None) -> tuple[float, int]:
    """The RMS of the finite values, and how many values are not finite."""
    if is_exact(tensor):
        return 0.0, 0
    total, others = 0.0, 0
    for index in pieces(tensor.shape):
        piece = widen(tensor[index], device)
        norm = vector_norm(piece).item()
        if not norm < _huge(tensor):
            usable = piece.abs() < _huge(tensor)
            others += piece.numel() - int(piece.isfinite().sum())
            norm = vector_norm(piece.where(usable, 0)).item()
        total = math.hypot(total, norm)
    return total / math.sqrt(max(tensor.numel() - others, 1)), others


def _huge(tensor: torch.Tensor) -> float:
    """Masks use values near the type's largest for infinity. They must not set the scale."""
    return min(torch.finfo(tensor.dtype).max / 2, 1e150)


def measure(
    actual: torch.Tensor,
    expected: torch.Tensor,
    limit: Limit,
    *,
    excused: torch.Tensor | None = None,
    mark: torch.Tensor | None = None,
    device: str | None = None,
) -> Errors:
    """Elements in the mask `excused` are left out. Wrong ones are set in the mask `mark`."""
    if is_exact(expected):
        return _measure_exact(actual, expected, excused, mark)
    info = torch.finfo(expected.dtype)
    # Below the smallest normal number, a type has no relative precision to speak of.
    scale = max(survey(expected, device)[0], limit.least_scale, info.tiny)
    wrong, total, largest = 0, 0.0, 0.0
    for index in pieces(expected.shape) if expected.numel() else ():
        got, want = widen(actual[index], device), widen(expected[index], device)
        error, size = (got - want).abs(), want.abs()
        if excused is not None:
            error = error.masked_fill(excused[index].to(error.device), 0)
        norm, mismatched, usual = vector_norm(error).item(), None, size
        if not math.isfinite(norm) or not vector_norm(size, math.inf) < _huge(expected):
            same = (got == want) | (got.isnan() & want.isnan())
            mismatched = ~error.isfinite() & ~same
            error, size = error.nan_to_num(0, 0, 0), size.nan_to_num(0, 0, 0)
            usual = size.where(size < _huge(expected), 0)
            norm = vector_norm(error.where(size < _huge(expected), 0)).item()
        ratio = error / (size + (1.0 if limit.unit_scale else _row_scale(usual, scale)))
        worst = vector_norm(ratio, math.inf).item()
        total, largest = math.hypot(total, norm), max(largest, worst)
        if worst > limit.element or mismatched is not None:
            beyond = ratio > limit.element
            beyond = beyond if mismatched is None else beyond | mismatched
            wrong += int(beyond.sum())
            if mark is not None:
                mark[index] = beyond.to(mark.device)
    l2 = total / math.sqrt(max(expected.numel(), 1)) / scale
    return Errors(expected.numel(), wrong, min(l2, 1e300), min(largest, 1e300))


def _row_scale(size: torch.Tensor, scale: float) -> torch.Tensor | float:
    if size.dim() == 0 or size.shape[-1] < _SHORTEST_ROW:
        return scale
    rows = vector_norm(size, dim=-1, keepdim=True) / math.sqrt(size.shape[-1])
    return rows.clamp(min=_LEAST_ROW_SCALE * scale)


def _measure_exact(
    actual: torch.Tensor,
    expected: torch.Tensor,
    excused: torch.Tensor | None,
    mark: torch.Tensor | None,
) -> Errors:
    wrong = 0
    for index in pieces(expected.shape):
        beyond = actual[index] != expected[index]
        if excused is not None:
            beyond &= ~excused[index]
        wrong += int(beyond.sum())
        if mark is not None:
            mark[index] = beyond
    return Errors(expected.numel(), wrong)
