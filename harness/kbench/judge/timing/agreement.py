"""Turn the readings of both clocks into times, and decide which clock stands."""

import math
from dataclasses import dataclass, field, replace
from statistics import median

from kbench.devices.base import Reading
from kbench.schema import stats

# Cold caches after a context switch make the judge's clock read higher for both sides. What the
# reference shows of that is granted to the solution, up to this many times the clock's slack.
_MOST_GRANTED = 3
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


def resolution(
    stopwatch: Pair, judge: Pair, empty: NullCallOverhead, slack_us: float, share: float
) -> float:
    """How far the solution's stopwatch may read below the judge's clock.

    The scatter of the solution's own samples is no part of this, since it could add to that.
    """
    granted = _bias(stopwatch, judge, slack_us)
    return slack_us + granted + empty.uncertainty + share * median(judge.solution)


def overruled(stopwatch: Pair, judge: Pair, slack_us: float) -> Pair:
    """The figures that stand when the stopwatch does not.

    Work on an unjoined stream escapes the bias of the judge's clock, since it overlaps the raising
    of the flag. So the reference must not carry that bias either. Such work also escapes the
    stopwatch's own overhead, so a solution whose stopwatch missed most of its time gets the bias.
    """
    bias = _bias(stopwatch, judge, slack_us)
    escaped = bias * (median(stopwatch.solution) < median(judge.solution) / 2)
    reference = [max(time - bias, _SHORTEST_US) for time in judge.reference]
    return Pair(reference, [time + escaped for time in judge.solution])


def _bias(stopwatch: Pair, judge: Pair, slack_us: float) -> float:
    """How much higher the judge's clock reads, as far as the reference shows it."""
    gap = median(judge.reference) - median(stopwatch.reference)
    return min(max(gap, 0), _MOST_GRANTED * slack_us)


def stopwatch_stands(stopwatch: Pair, judge: Pair, allowed_us: float, share: float) -> bool:
    """It does if the judge's clock confirms the solution's time, or at least its speedup."""
    confirmed = median(judge.solution) - median(stopwatch.solution) <= allowed_us
    return confirmed or stopwatch.speedup[0] <= judge.speedup[0] * (1 + share)
