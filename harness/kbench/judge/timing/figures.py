"""From one shape's samples to the figures that stand."""

from dataclasses import astuple, dataclass
from statistics import median

from kbench.devices.base import Clock
from kbench.judge.clocks import agreement, host
from kbench.judge.clocks.agreement import Pair, Samples
from kbench.judge.prepared import PreparedProblem
from kbench.judge.timing import baseline
from kbench.judge.timing.measure import Measurement
from kbench.judge.workers.calls import Call
from kbench.judge.workers.model import RemoteModel
from kbench.schema import stats
from kbench.schema.feedback import note, warning
from kbench.schema.verdict import Baseline, Feedback, Half, Halves, Timing

_ON_A_CARD = (
    "Join every stream and thread before forward returns, and leave the timers alone. The "
    "judge's clock also counts the host: launch less, keep no output alive, and do not wait "
    "for the card (cudaDeviceSynchronize, .item())."
)
_ON_THE_CPU = "Join every thread before forward returns, and leave the timers alone."


@dataclass(frozen=True)
class Figures:
    timing: Timing
    remarks: list[Feedback]
    unconfirmed: str | None  # Why they cannot be ranked.
    shared_error: float  # By which they follow the pace of the host, or of the card.


def conclude(
    problem: PreparedProblem,
    solution: RemoteModel,
    m: Measurement,
    claims: tuple[Call, Call],
    others: tuple[Baseline, ...],
) -> Figures:
    """`claims` are both sides' of a call that was only checked. The solution may be ended here."""
    label, clock = m.shape.label(problem.card.device.name), problem.card.clock
    empty = m.overhead(clock)
    remarks = _undo_slowdown(problem, solution, m)
    agreed, unconfirmed = m.agreement(clock), None
    copy_us = clock.roofline_us(2 * m.baseline.output_bytes) if m.solution.copied else None
    if copy_us and not agreed.stopwatch_stands:
        agreed = m.agreement(clock, more_us=clock.slack.us + copy_us)
        if agreed.stopwatch_stands:
            unconfirmed = (
                "its outputs lie in memory that torch did not allocate, so they had to be copied "
                "for the judge, whose clock cannot then confirm the time"
            )
    stopwatch, judge, stands = agreed.stopwatch, agreed.judge, agreed.stopwatch_stands
    if not stands:
        remarks.append(_disagreement(label, stopwatch, judge, on_card=clock.own_rounds))
    if m.cut_short:
        why = "is slow, or takes over twice the reference's time"
        remarks.append(note("few_calls", f"{label} {why}, so only {m.calls} calls were timed."))
    if others:
        _dismiss(solution)
    medians, failures = baseline.time_others(problem, m.shape, others)
    pair, other = (stopwatch, judge) if stands else (judge, stopwatch)
    hosts = host.in_a_loop(m.reference), host.in_a_loop(m.solution)
    looped = [max(median(ts), us or 0) for ts, us in zip(astuple(pair), hosts, strict=True)]
    follows_host = clock.own_rounds and None in hosts
    if (excess := host.excess(*hosts)) > median(pair.solution):
        remarks.append(_host_bound(label, median(pair.solution), excess))
        pair, follows_host = host.charged(pair, excess), True
    shared_error = host.PACE if follows_host else m.drift
    speedup, low, high = stats.widened(
        stats.speedup(pair.reference, pair.solution, clock.offset_us), shared_error
    )
    peaks = [max(filter(None, claim.peak_bytes), default=None) for claim in claims]
    timing = Timing(
        shape=label,
        speedup=speedup,
        interval=(low, high),
        clock="stopwatch" if stands else "judge",
        reference=stats.describe(pair.reference),
        solution=stats.describe(pair.solution),
        other_reference=stats.describe(other.reference),
        other_solution=stats.describe(other.solution),
        empty_round_us=empty.call_us,
        resolution_us=agreed.allowed_us,
        checked_calls=m.calls,
        events_us=clock.events_us,
        floor_us=floor_us(clock, m.baseline, m.shape.flops, stopwatch if stands else judge),
        calls=m.shape.calls,
        reference_host_us=hosts[0],
        solution_host_us=hosts[1],
        loop_speedup=looped[0] / looped[1],
        baselines_us=medians,
        reference_peak_bytes=peaks[0],
        solution_peak_bytes=peaks[1],
        reference_halves=_halves(m.reference, claims[0]),
        solution_halves=_halves(m.solution, claims[1]),
    )
    return Figures(timing, remarks + failures, unconfirmed, shared_error)


def late_company(
    problem: PreparedProblem, solution: RemoteModel, concluded: list[Figures]
) -> list[Feedback]:
    """A warning if another program has begun to use the card. The solution may be ended here."""
    agreed = all(figures.timing.clock == "stopwatch" for figures in concluded)
    if agreed and problem.card.clock.device_is_idle():
        return []
    _dismiss(solution)
    return baseline.others_on_the_card(problem)


def floor_us(
    clock: Clock, known: agreement.Baseline, flops: float | None, times: Pair
) -> float | None:
    """None where the bytes are unknown, or where a side's time shows that it is no bound: that
    side may skip masked work, or leave its output in the cache."""
    if known.input_bytes is None:
        return None
    bound = clock.roofline_us(known.input_bytes + known.output_bytes, flops or known.flops)
    return bound if bound and bound <= min(map(median, astuple(times))) else None


def _halves(samples: Samples, claim: Call) -> Halves | None:
    if len(claim.peak_bytes) < 2:
        return None
    forward, backward = (
        Half(median_us=median(times), peak_bytes=peak)
        for times, peak in zip(zip(*samples.passes, strict=True), claim.peak_bytes, strict=True)
    )
    return Halves(forward=forward, backward=backward, saved_bytes=claim.saved_bytes)


def _undo_slowdown(
    problem: PreparedProblem, solution: RemoteModel, m: Measurement
) -> list[Feedback]:
    """If the reference was slow only while the solution lived, its other times stand."""
    during, drift = median(m.reference.stopwatch), 1 + problem.card.clock.drift
    if during <= drift * median(m.baseline.undisturbed.stopwatch):
        return []
    _dismiss(solution)
    after = baseline.time_reference(problem, m.shape)
    clean = max(m.baseline.undisturbed, after, key=lambda samples: median(samples.stopwatch))
    if during <= drift * median(clean.stopwatch):
        return []
    least = stats.median_interval(m.reference.stopwatch)[0]
    beyond_scatter = least > stats.median_interval(clean.stopwatch)[1]
    m.reference = clean
    message = (
        f"On {m.shape.name} the reference took {during:.1f} µs beside the solution, but at "
        f"most {median(clean.stopwatch):.1f} µs before and after it. The shorter time stands."
    )
    if not beyond_scatter:
        return [note("reference_slowed", f"{message} Its own times scatter as widely.")]
    hint = "A busy machine does that, and so does work that is left running after forward returns."
    return [warning("reference_slowed", message, hint)]


def _dismiss(solution: RemoteModel) -> None:
    """Wait until it has left the card."""
    solution.forget()
    solution.worker.process.close()


def _disagreement(label: str, stopwatch: Pair, judge: Pair, *, on_card: bool) -> Feedback:
    return warning(
        "clocks_disagree",
        f"On {label} the solution's stopwatch reads {median(stopwatch.solution):.1f} µs and the "
        f"judge's clock {median(judge.solution):.1f} µs. The judge's figures stand for both sides.",
        _ON_A_CARD if on_card else _ON_THE_CPU,
    )


def _host_bound(label: str, card_us: float, excess_us: float) -> Feedback:
    return warning(
        "host_bound",
        f"On {label} the solution spends {excess_us:.0f} µs more on the host than the reference "
        f"and an ordinary launcher. That is charged in place of its {card_us:.1f} µs on the card.",
        "Do less in Python for each call: work out shapes and settings once, and launch less.",
    )
