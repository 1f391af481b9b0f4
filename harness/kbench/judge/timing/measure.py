"""Time both sides by both clocks. Every call gets new inputs, and every answer is checked."""

import random
from dataclasses import dataclass, field, replace
from statistics import median

from kbench.devices.base import Clock
from kbench.judge.clocks import host, kept, stopping
from kbench.judge.clocks.agreement import (
    Agreement,
    Baseline,
    NullCallOverhead,
    Pair,
    Samples,
    pairs,
    reconcile,
)
from kbench.judge.clocks.stopping import LEAST_CALLS, LONG_US
from kbench.judge.correctness.checks import Checks
from kbench.judge.plan import Check
from kbench.judge.prepared import PreparedProblem, derive
from kbench.judge.timing.ahead import WIDER_EVERY
from kbench.judge.timing.baseline import record
from kbench.schema.problem import Shape

_FEWEST_CALLS = 4
_UNSTEADY = 1.1  # A median that is this many times the quickest call.
_SLOW_S = 30  # For one shape, whatever the number.
_SETTLING_S = 3  # Others' contexts that were starting or ending as the timing began take so long.
# While another context is at work, the judge's clock reads its time slices too. So many times as
# long is left out of the patience, which lets the clean rounds become enough to speak for all.
_BUSY_WEIGHT = 1.5
_JUDGE_EVERY = 7  # After the least number of calls, of which the judge's clock times half.


@dataclass
class Measurement:
    shape: Shape
    baseline: Baseline
    reference: Samples = field(default_factory=Samples)
    solution: Samples = field(default_factory=Samples)
    calls: int = 0
    cut_short: bool = False
    kept: bool = False  # The reference's times are those of the prepared problem,
    drift: float = 0.0  # from which its time on the card now differs by this share.

    def overhead(self, clock: Clock) -> NullCallOverhead:
        empty = self.baseline.overhead
        return empty if clock.own_rounds else empty.beside(self.reference)

    def agreement(self, clock: Clock, more_us: float = 0) -> Agreement:
        empty = self.overhead(clock)
        stopwatch, judge = pairs(empty, self.reference, self.solution)
        if host.is_bound(self.reference.host) and not host.is_bound(self.solution.host):
            # The gap between its clocks is then the host's scatter, so the usual one stands in.
            judge = replace(judge, reference=[us + clock.slack.us for us in stopwatch.reference])
        return reconcile(stopwatch, judge, empty, clock.slack, more_us)

    @property
    def seems_host_bound(self) -> bool:
        excess = host.excess(host.in_a_loop(self.reference), host.in_a_loop(self.solution))
        return excess > min(self.solution.stopwatch, default=excess)

    def take_kept_times(self, clock: Clock, *, shapes: int, ahead: bool) -> None:
        """In place of the reference's, if they stand."""
        known, live = self.baseline.undisturbed, self.reference
        if self.kept or self.baseline.disturbed:
            return
        found = kept.standing(known, live, self.solution, clock, shapes=shapes, ahead=ahead)
        if found == "stands":
            self.kept, self.reference = True, replace(known, loop=live.loop or known.loop)
            if not host.is_bound(known.host):
                self.drift = abs(min(live.stopwatch) / median(known.stopwatch) - 1)
        elif found == "too slow":
            self.baseline = replace(self.baseline, disturbed=True)

    def stop_reason(self, clock: Clock, spent_s: float, shapes: int) -> stopping.Reason | None:
        """Contexts that start or end meanwhile hold up a solution that calls the driver, as
        cudaMalloc and cublasCreate do, for many times its own time."""
        empty = self.baseline.overhead
        times = Pair(empty.by_stopwatch(self.reference), empty.by_stopwatch(self.solution))
        if self.kept:  # More calls would not make its time more precise.
            times = replace(times, reference=[median(times.reference)])
        quickest = min(times.solution + empty.by_judge(self.solution))
        disturbed = clock.own_rounds and median(times.solution) > _UNSTEADY * quickest
        return stopping.reason(
            times, self.calls, spent_s, clock.patience, clock.offset_us, disturbed, shapes
        )


def measure(checks: Checks, shape: Shape, shapes_left: int, rounds: int = 0) -> Measurement:
    """The caller has the card to itself. With `rounds`, the reference has answered ahead."""
    problem, worker, clock = checks.problem, checks.solution.worker, checks.problem.card.clock
    check = Check(shape.label(problem.card.device.name), "timed", shape)
    m, shapes = Measurement(shape, problem.baselines[shape.name]), len(problem.problem.timed)
    chance = random.Random(derive(checks.seed, f"order/{check.name}"))
    signed = checks.signed.get(shape.name)
    if sum(checks.stock[shape.name][1].stopwatch_us) < LONG_US or checks.last_shape is not shape:
        checks.attempt(check, timed=True, by_judge=True, live=not rounds)
    checks.start_anew()
    now = problem.card.turns.clock
    start, budget, agree, busy_s = now(), worker.budget_s, True, 0.0
    while True:
        sparse = (
            agree and m.calls >= LEAST_CALLS and clock.own_rounds and not problem.sequence_length
        )
        period = _JUDGE_EVERY if sparse else 2
        how = {"timed": True, "by_judge": m.calls % period == period - 1, "live": not m.kept}
        if m.calls % WIDER_EVERY == 0:
            wider_at = m.calls + chance.randrange(WIDER_EVERY)
        if signed and m.calls == wider_at:
            checks.attempt(signed, **how)
        trial = checks.attempt(check, **how)
        assert trial
        if not m.kept:
            record(m.reference, trial.expected, low_memory=problem.setting.low_memory)
        record(m.solution, trial.actual, low_memory=problem.setting.low_memory)
        del trial
        m.calls += 1
        if m.seems_host_bound:  # Its loops may have met a bad moment of the host.
            checks.solution.loops_left = 1
        m.take_kept_times(clock, shapes=shapes, ahead=bool(rounds))
        problem.baselines[shape.name] = m.baseline
        spent, used = now() - start, budget - worker.budget_s
        if m.calls % 2 == 0 and m.calls >= _FEWEST_CALLS:
            too_slow = spent > _SLOW_S or used > budget / (shapes_left + 1)
            reason = m.stop_reason(clock, spent, shapes)
            reason = reason or ("out of patience" if m.kept and 0 < rounds <= m.calls else None)
            if reason or not agree:
                agree = m.agreement(clock).stopwatch_stands
            if not agree and clock.own_rounds and spent < _SETTLING_S:
                busy_s = busy_s if clock.device_is_idle() else spent
            calm_s = spent - _BUSY_WEIGHT * busy_s
            if too_slow or (reason and (agree or _may_overrule(problem, m.calls, calm_s))):
                m.cut_short = m.calls < LEAST_CALLS and (too_slow or reason == "clearly slower")
                return m


def _may_overrule(problem: PreparedProblem, calls: int, spent_s: float) -> bool:
    """A few disturbed rounds must not overrule a stopwatch, so the judge's clock gets more."""
    card = problem.card
    patience_s = card.clock.patience.close_s if calls >= LEAST_CALLS else stopping.VAGUE_S
    has_company = card.clock.own_rounds and len(card.unanswered) > 1
    if has_company and card.turns.seconds_with_card() < _SETTLING_S:
        return False
    return spent_s * stopping.crowd(len(problem.problem.timed)) > patience_s
