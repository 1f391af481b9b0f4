"""KernelBench's three metrics, as pure functions."""

import math
from collections.abc import Iterable

THRESHOLDS = (0.0, 0.5, 0.8, 1.0, 1.5, 2.0)
"""The values of `p` that KernelBench publishes."""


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
