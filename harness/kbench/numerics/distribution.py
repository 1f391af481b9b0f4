"""Whether two sides draw their random results from one distribution.

Each side's runs on the same input are the rows of a matrix. If the distributions are equal, any
other way to split all runs into two halves is as likely as the real one. So a statistic counts only
where the real split beats every one of several hundred others.
"""

import torch
from torch import Tensor

from kbench.numerics import compare

RUNS = 16  # Of each side. With fewer, chance would too often repeat the real split.
ROUNDS = 3  # In which a difference must show. An honest statistic does so in one of 500.
_SPLITS = 500
_KEPT, _ENDS = 1 << 14, 1 << 9  # Elements of a result: from all over it, and from each end.
# Smaller differences are no fault. A rate of dropout that is held in 8 bits gives a third of them.
_LEAST_SCALE, _LEAST_SPREAD, _LEAST_COUPLING = 0.01, 0.05, 0.2
_REACH = 4  # A run may lie beyond the reference's runs by so many times their own range.
_HUGE = 1e15  # Stands for what is not finite.


def kept(result: Tensor) -> Tensor:
    """The part of a result that is tested, as a vector."""
    flat = result.reshape(-1)
    if len(flat) > _KEPT:
        flat = torch.cat([flat[:_ENDS], compare.thinned(flat, _KEPT), flat[-_ENDS:]])
    flat = torch.view_as_real(flat.to(torch.complex128)).flatten() if flat.is_complex() else flat
    return flat.cpu().double().nan_to_num(_HUGE).clamp(-_HUGE, _HUGE)


def differences(actual: Tensor, expected: Tensor, rounding: float, seed: int) -> list[str]:
    """In words. `rounding` is the relative error that must not count, which noise then hides."""
    chance, runs = torch.Generator().manual_seed(seed), torch.cat([actual, expected])
    size = expected.abs().mean(0) + expected.square().mean().sqrt()
    runs = runs + 2 * rounding * size * torch.randn(runs.shape, generator=chance, dtype=runs.dtype)
    splits, mean = _splits(len(actual), chance), runs.mean(0)
    gaps = splits.float() @ _standardised(runs).float()
    deviations = runs - mean
    spread = deviations.square().mean(1)
    shape = (deviations.abs().mean(1) / spread.sqrt()).nan_to_num()
    units = torch.nn.functional.normalize(deviations)
    # Where many elements share one random number, chance makes two runs more alike.
    alike = (units @ units.T + 1 / (len(runs) - 1)).square()
    statistics = {
        "their spread": _beyond(splits @ spread / spread.mean(), _LEAST_SPREAD),
        "their scale": _beyond(splits @ (runs @ mean) / (mean @ mean), _LEAST_SCALE),
        "their mean": gaps.square().sum(1),
        "the mean of some elements": gaps.abs().amax(1),
        "the shape of their noise": _beyond(splits @ shape / shape.mean(), _LEAST_SPREAD),
        "which elements vary together": _within_halves(alike, splits),
    }
    if not rounding:
        equal = (runs[:, None] == runs).double().mean(2)
        statistics["how often each value comes"] = _within_halves(equal, splits)
    return [name for name, values in statistics.items() if values[0] > values[1:].max()]


def uncoupled(first: Tensor, second: Tensor, seed: int) -> bool:
    """Whether two numbers of each run, the solution's runs first, go together otherwise on the two
    sides. So they do if a backward pass has not the forward pass's mask."""
    splits = _splits(len(first) // 2, torch.Generator().manual_seed(seed))
    halves = splits.argsort().view(len(splits), 2, -1)
    a, b = (x[halves] - x[halves].mean(2, keepdim=True) for x in (first, second))
    correlations = torch.cosine_similarity(a, b, 2, eps=0).nan_to_num()
    gaps = (correlations * (1 - 1e-9)).atanh().diff().abs()  # One stray run shows in a tight half.
    return bool(gaps[0] > gaps[1:].max() and correlations[0].diff().abs() > _LEAST_COUPLING)


def is_among(run: Tensor, expected: Tensor, rounding: float) -> bool:
    """Whether one run lies as far from the reference's mean as the reference's own runs do."""
    count, total = len(expected), expected.sum(0)
    own = (expected - (total - expected) / (count - 1)).norm(dim=1)
    reach = _REACH * (own.max() - own.min()) + rounding * total.norm() / count
    return bool(own.min() - reach <= (run - total / count).norm() <= own.max() + reach)


def _splits(count: int, chance: torch.Generator) -> Tensor:
    """Each row gives the difference of two halves' means. The first is the real split."""
    real = torch.tensor([1.0, -1.0], dtype=torch.float64).repeat_interleave(count) / count
    return torch.cat([real[None], real[torch.rand(_SPLITS, 2 * count, generator=chance).argsort()]])


def _within_halves(pairs: Tensor, splits: Tensor) -> Tensor:
    """How much larger a number for each two runs is within a half than across."""
    sums = (splits @ pairs.fill_diagonal_(0) * splits).sum(1)
    return sums.round(decimals=12)  # The order of a sum must not break a tie.


def _standardised(runs: Tensor) -> Tensor:
    return ((runs - runs.mean(0)) / runs.std(0)).nan_to_num(0, 0, 0)


def _beyond(gaps: Tensor, least: float) -> Tensor:
    return (gaps.abs() - least).clamp(min=0).nan_to_num()
