"""From one shape's samples to the figures that stand."""

from statistics import median

from kbench.judge import agreement, floor
from kbench.judge.agreement import Pair
from kbench.judge.bench import Bench
from kbench.judge.failure import note, warning
from kbench.judge.timing import LEAST_CALLS, Measurement, time_alone
from kbench.schema import stats
from kbench.schema.verdict import Feedback, Timing


def conclude(bench: Bench, m: Measurement) -> tuple[Timing, list[Feedback], str | None]:
    """The figures, remarks on them, and why they cannot be ranked. The solution is gone by now."""
    label, clock, empty = m.shape.label(bench.device), bench.clock, m.empty
    remarks = _undo_slowdown(bench, m)
    stopwatch, judge = agreement.pairs(empty, m.reference, m.solution)
    allowed = agreement.resolution(stopwatch, judge, empty, clock.slack_us, clock.slack_share)
    stands = agreement.stopwatch_stands(stopwatch, judge, allowed, clock.slack_share)
    unconfirmed = None
    if not stands and m.solution.copied and clock.bytes_per_us:
        allowed += clock.slack_us + 2 * m.traffic.outputs / clock.bytes_per_us
        stands = agreement.stopwatch_stands(stopwatch, judge, allowed, clock.slack_share)
        if stands:
            unconfirmed = (
                "its outputs lie in memory that torch did not allocate, so they had to be copied "
                "for the judge, whose clock cannot then confirm the time"
            )
    if not stands:
        judge = agreement.overruled(stopwatch, judge, clock.slack_us)
        remarks.append(_disagreement(label, stopwatch, judge))
    if m.calls < LEAST_CALLS:
        remarks.append(note("few_calls", f"{label} is slow, so only {m.calls} calls were timed."))
    pair, other = (stopwatch, judge) if stands else (judge, stopwatch)
    speedup, low, high = stats.speedup(pair.reference, pair.solution, clock.offset_us)
    timing = Timing(
        shape=label,
        speedup=speedup,
        interval=(low, high),
        clock="stopwatch" if stands else "judge",
        reference=stats.describe(pair.reference),
        solution=stats.describe(pair.solution),
        other_reference=stats.describe(other.reference),
        other_solution=stats.describe(other.solution),
        empty_round_us=empty.core,
        resolution_us=allowed,
        checked_calls=m.calls,
        floor_us=floor.microseconds(bench, m.shape, m.traffic.total),
        reference_peak_bytes=m.peaks[0],
        solution_peak_bytes=m.peaks[1],
    )
    return timing, remarks, unconfirmed


def _undo_slowdown(bench: Bench, m: Measurement) -> list[Feedback]:
    """If the reference was slow only while the solution lived, its other times stand."""
    during, drift = median(m.reference.stopwatch), 1 + bench.clock.drift
    if during <= drift * median(m.alone.stopwatch):
        return []
    after, _ = bench.within_memory(lambda: time_alone(bench, m.shape))
    clean = max(m.alone, after, key=lambda samples: median(samples.stopwatch))
    if during <= drift * median(clean.stopwatch):
        return []
    m.reference = clean
    message = (
        f"The reference took {during:.1f} µs beside the solution, but at most "
        f"{median(clean.stopwatch):.1f} µs before and after it. The shorter time stands."
    )
    return [warning("reference_slowed", message, "Leave no work running after forward returns.")]


def _disagreement(label: str, stopwatch: Pair, judge: Pair) -> Feedback:
    return warning(
        "clocks_disagree",
        f"On {label} the solution's stopwatch reads {median(stopwatch.solution):.1f} µs and the "
        f"judge's clock {median(judge.solution):.1f} µs. The judge's figures stand for both sides.",
        "Join every stream and thread before forward returns, and leave the timers alone. The "
        "judge's clock also counts the host: launch less, keep no output alive, and do not wait "
        "for the card (cudaDeviceSynchronize, .item()).",
    )
