"""The geometry of the site's charts, in percent of the plot, so that they fit any screen."""

import bisect
import math
from collections.abc import Callable
from dataclasses import dataclass, field

from kbench.frontends.leaderboard.schema import Attempt, Curve
from kbench.schema.verdict import Times

Point = tuple[float, float]
_MOST_DOTS = 300  # Of one side's samples; more would only paint over each other.
_STEPS_OF_P = 400
_LARGEST_P = 20.0


@dataclass(frozen=True)
class Axis:
    title: str
    low: float
    high: float
    ticks: list[tuple[float, str]]
    log: bool = False

    def at(self, value: float) -> float:
        scale: Callable[[float], float] = math.log if self.log else float
        low, high, value = map(scale, (self.low, self.high, min(max(value, self.low), self.high)))
        return round(100 * (value - low) / (high - low), 2)


@dataclass
class Series:
    name: str
    line: list[Point] = field(default_factory=list)
    dots: list[Point] = field(default_factory=list)
    hollow: list[Point] = field(default_factory=list)
    crosses: list[Point] = field(default_factory=list)


@dataclass
class Chart:
    x: Axis
    y: Axis
    series: list[Series]
    mark: tuple[float, str] | None = None
    """A dashed level, and its name."""


def linear(title: str, high: float, unit: str = "", *, whole: bool = False) -> Axis:
    """From 0 to a round number that is at least `high`."""
    power = 10.0 ** math.floor(math.log10(high / 5))
    step = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor * 5 >= high)
    step = max(step, 1) if whole else step
    values = [step * number for number in range(math.ceil(high / step) + 1)]
    return Axis(title, 0, values[-1], [(value, f"{value:,.12g}{unit}") for value in values])


def logarithmic(title: str, values: list[float]) -> Axis:
    """Between round times on either side of `values`, which are in µs."""
    low, high = max(min(values), 1e-3) / 1.05, min(max(max(values), 1e-3), 1e12) * 1.05
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    marks = [f * 10.0**p for p in powers for f in ((1, 2, 5) if high / low < 200 else (1,))]
    marks = marks[max(bisect.bisect(marks, low) - 1, 0) : bisect.bisect(marks, high) + 1]
    return Axis(title, marks[0], marks[-1], [(mark, _round_time(mark)) for mark in marks], log=True)


def _round_time(microseconds: float) -> str:
    units = ((1e6, "s"), (1e3, "ms"))
    size, unit = next((pair for pair in units if microseconds >= pair[0]), (1, "µs"))
    return f"{microseconds / size:,.12g} {unit}"


def fast_p(curves: list[Curve]) -> Chart:
    reach = max([2.0, *(curve.speedups[-1] for curve in curves if curve.speedups)])
    x = linear("p, the speedup to beat", min(reach, _LARGEST_P), "×")
    series = []
    for curve in curves:
        grid = [x.high * step / _STEPS_OF_P for step in range(_STEPS_OF_P + 1)]
        above = [len(curve.speedups) - bisect.bisect_right(curve.speedups, p) for p in grid]
        line = [(p, 100 * n / curve.problems) for p, n in zip(grid, above, strict=True)]
        series.append(Series(curve.run, line))
    return Chart(x, linear("problems solved faster than p", 100, "%"), series)


def by_turn(attempt: Attempt) -> Chart:
    """Each turn's speedup, and a line for the best ranked one so far."""
    series, best = Series(attempt.model), 0.0
    for step in attempt.steps:
        if step.speedup:
            (series.dots if step.ranked else series.hollow).append((step.turn, step.speedup))
        elif step.status not in (None, "correct", "compiled"):
            series.crosses.append((step.turn, 0))
        series.line += [(step.turn, best)] if best else []
        if step.ranked and step.speedup and step.speedup > best:
            best = step.speedup
            series.line.append((step.turn, best))
    high = max([1.2, *(step.speedup or 0 for step in attempt.steps)])
    x = linear("turn", max(len(attempt.steps), 1), whole=True)
    return Chart(x, linear("speedup", high, "×"), [series], (1, "reference"))


def samples(solution: Times, reference: Times, floor_us: float | None) -> Chart:
    series = []
    for name, side in (("solution", solution), ("reference", reference)):
        calls: list[Point] = list(enumerate(side.samples_us, 1))
        series.append(Series(name, dots=calls[:: 1 + len(calls) // _MOST_DOTS]))
    values = [*solution.samples_us, *reference.samples_us, floor_us or solution.median_us]
    most = max(len(solution.samples_us), len(reference.samples_us))
    x, y = linear("timed call", most, whole=True), logarithmic("time", values)
    return Chart(x, y, series, (floor_us, "floor") if floor_us else None)
