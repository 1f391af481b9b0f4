"""KernelBench's three metrics, and the intervals for comparing two runs, as pure functions."""

import math
import statistics
from collections.abc import Iterable, Sequence

THRESHOLDS = (0.0, 0.5, 0.8, 1.0, 1.5, 2.0)
"""The values of `p` that KernelBench publishes."""
_USUAL_K = (1, 2, 5, 10, 20, 50, 100)
_Z = 1.96  # 95%.
_STUDENT = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228)  # 95%.


def fast_p(speedups: Iterable[float | None], p: float) -> float:
    """The share of problems with a speedup strictly above `p`; 0 with no problems.

    Give one value for each problem, and None where it has no correct answer.
    """
    values = list(speedups)
    return sum(s is not None and s > p for s in values) / len(values) if values else 0.0


def geometric_mean(speedups: Iterable[float | None]) -> float:
    """Of the speedups that are not None; 0 with none."""
    logs = [math.log(s) for s in speedups if s is not None]
    return math.exp(math.fsum(logs) / len(logs)) if logs else 0.0


def pass_at_k(samples: int, correct: int, k: int) -> float:
    """The chance that `k` samples, drawn without replacement, include a correct one."""
    if not (0 <= correct <= samples and 1 <= k <= samples):
        raise ValueError(f"pass@{k} is undefined for {correct} correct of {samples} samples")
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)


def k_values(samples: Iterable[int]) -> list[int]:
    """Those for which each problem has enough, given the number of samples of each."""
    fewest = min(samples, default=0)
    return sorted({k for k in (*_USUAL_K, fewest) if 0 < k <= fewest})


def paired_gain(gains: Sequence[float]) -> tuple[float, float, float]:
    """The mean of differences between two shares, and the ends of its 95% interval.

    Bonett and Price's: one more win and one more loss keep a few equal gains from looking certain.
    """
    mean, padded = statistics.fmean(gains), [*gains, 1, -1]
    middle = statistics.fmean(padded)
    reach = _Z * math.sqrt(statistics.pvariance(padded) / len(padded))
    return mean, max(middle - reach, -1), min(middle + reach, 1)


def mean_reach(values: Sequence[float]) -> float:
    """Half the width of Student's 95% interval for the mean of two or more values."""
    freedom = len(values) - 1
    series = _Z + 2.372 / freedom + 3.07 / freedom**2  # Within 0.001 beyond the table.
    quantile = _STUDENT[freedom - 1] if freedom <= len(_STUDENT) else series
    return quantile * statistics.stdev(values) / math.sqrt(len(values))
