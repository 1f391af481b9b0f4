"""Turn the readings of both clocks into times, and decide which clock stands."""

import math
from dataclasses import dataclass, field, replace
from statistics import median

from kbench.devices.base import Reading, Slack
from kbench.schema import stats

_MOST_GRANTED = 3  # Times the slack: the most that a context switch was seen to cost both sides.
_SHORTEST_US = 0.1
_DISTURBED = 1.5  # An empty round that takes this many times the shortest met another context.
_LEAST_CLEAN, _LEAST_CLEAN_SHARE = 3, 0.25
# On the CPU a reference's round is the cheaper, since its worker has just drawn the inputs.
_COLDER_SHARE, _COLDER_US = 0.35, 120


@dataclass
class Samples:
    """What one side's rounds gave."""

    stopwatch: list[float] = field(default_factory=list)
    readings: list[Reading] = field(default_factory=list)
    passes: list[list[float]] = field(default_factory=list)  # The stopwatch, pass by pass.
    host: list[float | None] = field(default_factory=list)
    loop: list[float] = field(default_factory=list)  # The host's time for a call in a loop.
    copied: int = 0  # Rounds in which the worker said that it copied an output for the judge.


@dataclass(frozen=True)
class NullCallOverhead:
    """A round whose model does nothing, measured before any solution code loads."""

    call_us: float
    judge_overhead_us: float
    stopwatch: float
    uncertainty: float
    early_overhead_us: float | None = None
    passes: int = 1
    least_stopwatch: float = 0.0

    @classmethod
    def of(cls, samples: Samples) -> "NullCallOverhead":
        least = min(reading.call_us for reading in samples.readings)
        calls = [r.call_us for r in samples.readings if r.call_us <= _DISTURBED * least]
        judge_overhead_us = median(reading.judge_overhead_us for reading in samples.readings)
        stopwatch = max(median(samples.stopwatch), _SHORTEST_US)
        spread = median(abs(call_us - median(calls)) for call_us in calls)
        early = [r.early_overhead_us for r in samples.readings if r.early_overhead_us is not None]
        early_us, passes = median(early) if early else None, len(samples.passes[0])
        figures = (median(calls), judge_overhead_us, stopwatch, spread, early_us, passes)
        return cls(*figures, least_stopwatch=min(samples.stopwatch))

    def beside(self, reference: Samples) -> "NullCallOverhead":
        """Where both clocks read every round, the reference's own rounds show what one costs now.
        The host's pace may have changed by half since the empty ones."""
        rounds = zip(reference.readings, reference.stopwatch, strict=True)
        cost = median(reading.call_us - claim for reading, claim in rounds)
        uncertainty = max(self.uncertainty, min(_COLDER_SHARE * cost, _COLDER_US))
        return replace(self, call_us=cost + self.stopwatch, uncertainty=uncertainty)

    def by_stopwatch(self, samples: Samples) -> list[float]:
        """No claim counts as shorter than an empty round's, which the judge's clock could miss."""
        return [max(claim, self.least_stopwatch, self.stopwatch / 2) for claim in samples.stopwatch]

    def by_judge(self, samples: Samples, most_charged: float = math.inf) -> list[float]:
        # To run during the judge's own work, a solution must make the card switch contexts twice
        # more, which takes as long as an empty round. It is then charged all of it, and more.
        margin = 0.7 * self.call_us / self.passes + 0.05 * self.judge_overhead_us
        # A slow moment of the host looks the same. So enough clean rounds speak for all.
        enough = max(_LEAST_CLEAN, _LEAST_CLEAN_SHARE * len(samples.readings))
        readings = [r for r in samples.readings if self._excess(r) <= margin]
        if len(readings) < enough:
            readings = samples.readings
        else:
            # A context that starts or ends beside the call adds switches too, and removes none.
            usual = sorted(r.call_us for r in readings)[math.ceil(enough) - 1]
            readings = [r for r in readings if r.call_us <= 1.02 * usual + margin]
        times = []
        for reading in readings:
            excess = self._excess(reading)
            charged = min(excess + margin, most_charged) if excess > margin else 0.0
            times.append(max(reading.call_us - self.call_us + charged, 0) + self.stopwatch)
        return times

    def _excess(self, reading: Reading) -> float:
        """How much longer the judge's own work took than in an empty round."""
        if reading.early_overhead_us is None or self.early_overhead_us is None:
            return reading.judge_overhead_us - self.judge_overhead_us
        return reading.early_overhead_us - self.early_overhead_us


@dataclass(frozen=True)
class Baseline:
    """What timing needs of the reference alone, at one shape."""

    overhead: NullCallOverhead
    undisturbed: Samples
    input_bytes: int | None
    output_bytes: int
    disturbed: bool
    flops: int = 0
    """Counted only for a problem in another harness's format."""


@dataclass(frozen=True)
class Pair:
    reference: list[float]
    solution: list[float]

    @property
    def speedup(self) -> tuple[float, float, float]:
        return stats.speedup(self.reference, self.solution)


def pairs(empty: NullCallOverhead, reference: Samples, solution: Samples) -> tuple[Pair, Pair]:
    """Both sides by the stopwatch, and by the judge's clock.

    The reference's stopwatch is honest. Where it reads higher than the judge's clock, noise in the
    empty round would otherwise shrink the reference, at the solution's cost. Nor does it hide
    work, so it is charged for slow rounds only as far as the solution is.
    """
    stopwatch = Pair(empty.by_stopwatch(reference), empty.by_stopwatch(solution))
    charged = empty.by_judge(solution)
    charge = median(charged) - median(empty.by_judge(solution, 0))
    by_judge = max(empty.by_judge(reference, charge), stopwatch.reference, key=median)
    return stopwatch, Pair(by_judge, charged)


@dataclass(frozen=True)
class Agreement:
    stopwatch: Pair
    judge: Pair
    allowed_us: float  # How far the solution's stopwatch may read below the judge's clock.
    stopwatch_stands: bool


def reconcile(
    stopwatch: Pair, judge: Pair, empty: NullCallOverhead, slack: Slack, more_us: float = 0
) -> Agreement:
    """The stopwatch stands if the judge's clock confirms the solution's time or its speedup.

    The scatter of the solution's own samples widens nothing, since it could add to that.
    """
    # Cold caches make the judge's clock read higher, as far as the reference shows it.
    gap = median(judge.reference) - median(stopwatch.reference)
    bias = min(max(gap, 0), _MOST_GRANTED * slack.us)
    claimed, seen = median(stopwatch.solution), median(judge.solution)
    allowed = slack.us + slack.share * seen + bias + empty.uncertainty + more_us
    if seen - claimed <= allowed or stopwatch.speedup[0] <= judge.speedup[0] * (1 + slack.share):
        return Agreement(stopwatch, judge, allowed, stopwatch_stands=True)
    # Work on an unjoined stream overlaps the raising of the flag, and so escapes the bias. The
    # reference must not carry it either. Such work also escapes the stopwatch's own overhead.
    reference = [max(time - bias, _SHORTEST_US) for time in judge.reference]
    escaped = bias if claimed < seen / 2 else 0
    overruling = Pair(reference, [time + escaped for time in judge.solution])
    return Agreement(stopwatch, overruling, allowed, stopwatch_stands=False)
