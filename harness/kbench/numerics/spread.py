"""How far another run of the reference, with other roundings, lies from its first."""

import torch
from torch import Tensor

from kbench.devices.base import Device
from kbench.numerics import compare
from kbench.numerics.compare import Errors, Limit

FEW = 256  # With fewer elements, one draw says little about an output's usual error or size.
RARE = 0.01  # At most this share of an output's elements may be far off and count as unstable.
MEANINGLESS = 0.1  # With a spread above this, the reference cannot tell right from wrong.
NOISE = Errors(FEW, 0, 40.0, 250.0)  # Where the right answer is 0 and the reference gives noise.
_FLIPPED = Limit(None, MEANINGLESS)
_ROW_SHARE = 0.2  # Of a row's elements. With so many flipped, the whole row has.


def typical(expected: Tensor, other: Tensor, device: Device | None) -> Errors:
    """Without the rare elements that fell on the other side of a step."""
    if compare.is_exact(expected):
        return Errors(expected.numel())
    errors = compare.measure(other, expected, _FLIPPED, device)
    if 0 < errors.wrong <= RARE * errors.elements:
        flipped = torch.zeros_like(expected, dtype=torch.bool)
        compare.measure(other, expected, _FLIPPED, device, mark=flipped)
        return compare.measure(other, expected, _FLIPPED, device, excused=with_their_rows(flipped))
    return errors


def has_flips(expected: Tensor, other: Tensor, device: Device | None) -> bool:
    return compare.measure(other, expected, _FLIPPED, device).wrong > 0


def own_errors(expected: Tensor, exact: Tensor, device: Device | None) -> Errors:
    """The reference's errors against its more exact run."""
    errors = typical(expected, exact, device)
    if errors.l2 <= MEANINGLESS:
        return errors
    where = device.name if device else None
    exact_size, size = (compare.survey(y, where)[0] for y in (exact, expected))
    return NOISE if exact_size < size / 2 else errors


def with_their_rows(mask: Tensor) -> Tensor:
    """In place. A token that went to another expert differs in all of its row, if less in parts."""
    if mask.dim() > 1:
        for index in compare.pieces(mask.shape):
            piece = mask[index]
            piece |= piece.sum(-1, keepdim=True) >= _ROW_SHARE * piece.shape[-1]
    return mask


def mark_reached(
    mask: Tensor, expected: Tensor, actual: Tensor, moved: Tensor, size: float, device: str | None
) -> None:
    """Mark the elements that a nudge of the relative `size` has moved as far as `actual` is off."""
    for index in compare.pieces(expected.shape):
        if compare.is_exact(expected):
            mask[index] |= moved[index] == actual[index]
            continue
        want, got, other = (compare.widen(y[index], device) for y in (expected, actual, moved))
        swing = (other - want).abs()
        ordinary = 4 * max(size, torch.finfo(expected.dtype).eps) * want.abs()
        mask[index] |= ((swing > ordinary) & ((got - want).abs() <= 2 * swing)).to(mask.device)
