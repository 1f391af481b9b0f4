"""Answers that are close enough by a limit or a tolerance, and still lack what was asked for."""

import torch
from torch import Tensor

from kbench.numerics import compare

_FEWEST = 16  # Elements. So few may be missed by chance.
# Of the reference's variation. Unrelated values miss 0.7 of it, and half an answer 0.5.
_MOST_MISSED = 0.6
_FLUSH_REACH = 2**24  # Above the least normal number, where an intermediate may have been flushed.
_SMALLEST_KEPT = 0.01  # The quantile that stands for the least values which an answer gets right.
_APART = 1e3  # Underflow and absorption lose only what is smaller than all that they keep.


def is_blank(actual: Tensor, expected: Tensor) -> bool:
    """Whether a constant would be nearly as good. A few wild elements do not make it so."""
    if compare.is_exact(expected):
        return False
    got, want = _sampled(actual, expected)
    if expected.numel() < _FEWEST:  # They show no variation to speak of.
        return bool((got.nan_to_num() == 0).all() and want.all())
    usable = want.abs() < compare.huge(expected)
    got, want = got[usable], want[usable]
    variation = (want - want.mean()).abs()
    missed = (got - want).abs().nan_to_num(torch.inf).minimum(variation)
    is_flat = (got - got.mean()).norm() < compare.MAX_LOCAL_ERROR * variation.norm()
    return bool(is_flat or missed.square().sum() > _MOST_MISSED * variation.square().sum())


def dropped(actual: Tensor, expected: Tensor) -> str | None:
    """How the answer has zeros for small values, although it can compute far smaller ones."""
    if compare.is_exact(expected) or expected.itemsize < 2:
        return None
    got, want = _sampled(actual, expected)
    size = want.abs()
    lost = size[(got == 0) & (size > _FLUSH_REACH * torch.finfo(torch.float32).tiny)]
    if len(lost) < _FEWEST:
        return None
    kept = size[(got - want).abs() < compare.MAX_LOCAL_ERROR * size]
    least = kept.kthvalue(int(_SMALLEST_KEPT * len(kept)) + 1).values if len(kept) else torch.inf
    if (lost > _APART * least).sum() < _FEWEST:
        return None
    return (
        f"it has zeros where the reference has values up to {lost.max():.2g}. That is no "
        f"underflow, since it gets values of {least:.2g} right"
    )


def _sampled(actual: Tensor, expected: Tensor) -> tuple[Tensor, Tensor]:
    return compare.widen(compare.thinned(actual)), compare.widen(compare.thinned(expected))
