"""Medians, their confidence intervals, and when to stop measuring. Plain numbers only."""

import math
import statistics
from collections.abc import Sequence

from kbench.schema.verdict import Times, Timing, Verdict

_Z = 1.96  # 95%.
_STUDENT = {2: 12.71, 3: 4.30, 4: 3.18, 5: 2.78}  # The same, by the number of samples.
_MAX_REACH = 10
NARROW = 0.004  # The half width, as a share of the speedup, at which measuring stops.
CARD_OFFSET_US = 0.25  # How far all samples of one process on a card may be off.


def describe(samples: Sequence[float]) -> Times:
    return Times(
        median_us=statistics.median(samples),
        mean_us=statistics.fmean(samples),
        stdev_us=statistics.stdev(samples) if len(samples) > 1 else 0.0,
        min_us=min(samples),
        max_us=max(samples),
        samples_us=[round(sample, 3) for sample in samples],
    )


def median_interval(samples: Sequence[float]) -> tuple[float, float]:
    """By rank, which assumes nothing about the distribution.

    The whole range of fewer than six samples misses the median too often, so Student's interval
    of their logarithms widens it.
    """
    ordered = sorted(samples)
    if len(ordered) in _STUDENT:
        logarithms, middle = list(map(math.log, ordered)), statistics.median(ordered)
        reach = _STUDENT[len(ordered)] * statistics.stdev(logarithms) / math.sqrt(len(ordered))
        factor = math.exp(min(reach, _MAX_REACH))
        return min(ordered[0], middle / factor), max(ordered[-1], middle * factor)
    rank = max(math.floor((len(ordered) - _Z * math.sqrt(len(ordered))) / 2), 0)
    return ordered[rank], ordered[-1 - rank]


def time(times: Times, offset: float) -> tuple[float, float, float]:
    """The median and the ends of its interval, with an `offset` as in `speedup`."""
    middle = times.median_us
    down, up = _reach(middle, times.samples_us, offset)
    return middle, middle * math.exp(-down), middle * math.exp(up)


def _reach(middle: float, samples: Sequence[float], offset: float) -> tuple[float, float]:
    """How far the median's interval reaches down and up, as logarithms."""
    shared = math.log1p(offset / middle)
    down, up = (math.hypot(math.log(end / middle), shared) for end in median_interval(samples))
    return down, up


def speedup(
    reference: Sequence[float], solution: Sequence[float], offset: float = 0.0
) -> tuple[float, float, float]:
    """The ratio of the medians of positive samples, and the ends of its interval.

    `offset` is an error of each side that all its samples share, and so do not show.
    """
    top, bottom = statistics.median(reference), statistics.median(solution)
    top_down, top_up = _reach(top, reference, offset)
    bottom_down, bottom_up = _reach(bottom, solution, offset)
    down, up = math.hypot(top_down, bottom_up), math.hypot(top_up, bottom_down)
    return top / bottom, top / bottom * math.exp(-down), top / bottom * math.exp(up)


def widened(figure: tuple[float, float, float], error: float) -> tuple[float, float, float]:
    """With a further relative `error`, which is independent of those that its interval has."""
    value, *ends = figure
    down, up = (math.hypot(math.log(end / value), math.log1p(error)) for end in ends)
    return value, value * math.exp(-down), value * math.exp(up)


def combine(speedups: Sequence[tuple[float, float, float]]) -> tuple[float, float, float]:
    """The geometric mean of independent speedups, and the ends of its interval."""
    mean = statistics.geometric_mean(value for value, _, _ in speedups)
    down = math.hypot(*(math.log(value / low) for value, low, _ in speedups)) / len(speedups)
    up = math.hypot(*(math.log(high / value) for value, _, high in speedups)) / len(speedups)
    return mean, mean * math.exp(-down), mean * math.exp(up)


def over_shapes(
    timings: Sequence[Timing], times: Sequence[tuple[float, float, float]]
) -> tuple[float, float, float]:
    """One time for all shapes: that of the mean call if they have `calls`, else `combine`."""
    if not any(timing.calls for timing in timings):
        return combine(times)
    return _weighted(times, [timing.calls or 1 for timing in timings])


def overall_speedup(timings: Sequence[Timing]) -> tuple[float, float, float]:
    speedups = [(timing.speedup, *timing.interval) for timing in timings]
    if not any(timing.calls for timing in timings):
        return combine(speedups)
    return _weighted(speedups, [(t.calls or 1) * t.solution.median_us for t in timings])


def _weighted(
    values: Sequence[tuple[float, float, float]], weights: Sequence[float]
) -> tuple[float, float, float]:
    pairs = [(weight / sum(weights), value) for weight, value in zip(weights, values, strict=True)]
    mean = sum(share * value for share, (value, _, _) in pairs)
    down = math.hypot(*(share * (value - low) for share, (value, low, _) in pairs))
    up = math.hypot(*(share * (high - value) for share, (value, _, high) in pairs))
    return mean, mean - down, mean + up


def own_times(verdict: Verdict) -> list[tuple[float, float, float]]:
    """The solution's `time` on each shape."""
    offset = CARD_OFFSET_US if verdict.machine.device == "cuda" else 0
    return [time(timing.solution, offset) for timing in verdict.timings]


def own_time(verdict: Verdict) -> tuple[float, float, float]:
    return over_shapes(verdict.timings, own_times(verdict))


def ratio(
    top: tuple[float, float, float], bottom: tuple[float, float, float]
) -> tuple[float, float, float]:
    """Of two independent times, each with the ends of its interval."""
    middle, low, high = bottom
    value, least, most = combine([top, (1 / middle, 1 / high, 1 / low)])
    return value**2, least**2, most**2


def over_rounds(rounds: Sequence[tuple[float, float, float]]) -> tuple[float, float, float]:
    """The median of repeated measurements. Its interval spans those of all rounds, until there
    are enough rounds for their own scatter to give one."""
    values = [value for value, _, _ in rounds]
    if len(rounds) > max(_STUDENT):
        return statistics.median(values), *median_interval(values)
    return statistics.median(values), min(r[1] for r in rounds), max(r[2] for r in rounds)


def narrow_enough(
    reference: Sequence[float], solution: Sequence[float], width: float = NARROW
) -> bool:
    value, low, high = speedup(reference, solution)
    return (high - low) / 2 <= width * value
