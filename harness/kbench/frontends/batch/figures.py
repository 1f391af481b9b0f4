"""The figures of one level, from what each sample achieved. Pure functions."""

from collections.abc import Callable, Sequence
from statistics import fmean
from typing import NamedTuple

from kbench.frontends.batch import metrics
from kbench.schema.verdict import Record


class Answer(NamedTuple):
    sample: int
    correct: bool = False
    ranked: bool = False
    speedup: float | None = None


class Figures(Record):
    correct: int
    """Problems whose sample 0 counts."""
    fast_p: dict[str, float] | None
    """By threshold, over sample 0 of every problem. Null if the run was not timed."""
    geometric_mean: float | None
    pass_at_k: dict[str, float]
    """By k, over all samples of the answered problems."""
    best_of_k: dict[str, dict[str, float]] | None
    """By k and threshold: `fast_p` for the best of k samples, over every problem."""


class Countings(Record):
    ranked: Figures | None
    """Counting only ranked answers. Null if the run was not timed."""
    all_correct: Figures
    """Counting every correct answer, as KernelBench does, even one that is all PyTorch."""


def count(problems: Sequence[Sequence[Answer]], divisor: int, *, timed: bool) -> Countings:
    """`problems` are the answered ones, and `divisor` the number of all."""
    ks = metrics.k_values(map(len, problems))

    def chances(k: int, counts: Callable[[Answer], bool]) -> list[float]:
        return [metrics.pass_at_k(len(found), sum(map(counts, found)), k) for found in problems]

    def figures(counts: Callable[[Answer], bool]) -> Figures:
        def best_of(k: int, p: float) -> float:
            return sum(chances(k, lambda a: counts(a) and (a.speedup or 0) > p)) / max(divisor, 1)

        first = [a.speedup for found in problems for a in found if a.sample == 0 and counts(a)]
        padded = first + [None] * (divisor - len(first))
        shares = {str(p): metrics.fast_p(padded, p) for p in metrics.THRESHOLDS}
        best = {str(k): {str(p): best_of(k, p) for p in metrics.THRESHOLDS} for k in ks}
        return Figures(
            correct=len(first),
            fast_p=shares if timed else None,
            geometric_mean=metrics.geometric_mean(first) if timed else None,
            pass_at_k={str(k): fmean(chances(k, counts)) for k in ks},
            best_of_k=best if timed else None,
        )

    return Countings(
        ranked=figures(lambda answer: answer.ranked) if timed else None,
        all_correct=figures(lambda answer: answer.correct),
    )
