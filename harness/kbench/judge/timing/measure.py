"""Time both sides by both clocks. Every call gets new inputs, and every answer is checked."""

import random
import time
from dataclasses import dataclass, field, replace
from statistics import median

from kbench.devices.base import Clock
from kbench.judge.clocks import stopping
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
from kbench.judge.prepared import derive
from kbench.judge.timing.ahead import LIVE_ROUNDS, WIDER_EVERY
from kbench.judge.timing.baseline import record
from kbench.schema.problem import Shape

_FEWEST_CALLS = 4
_UNSTEADY = 1.1  # A median that is this many times the quickest call.
_SLOW_S = 30  # For one shape, whatever the number.
_JUDGE_EVERY = 7  # After the least number of calls, of which the judge's clock times half.


@dataclass
class Measurement:
    shape: Shape
    baseline: Baseline
    reference: Samples = field(default_factory=Samples)
    solution: Samples = field(default_factory=Samples)
    calls: int = 0
    cut_short: bool = False

    def overhead(self, clock: Clock) -> NullCallOverhead:
        empty = self.baseline.overhead
        return empty if clock.own_rounds else empty.beside(self.reference)

    def agreement(self, clock: Clock, more_us: float = 0) -> Agreement:
        empty = self.overhead(clock)
        return reconcile(*pairs(empty, self.reference, self.solution), empty, clock.slack, more_us)

    def take_kept_times(self, clock: Clock) -> bool:
        """Add them to the reference's, unless it is faster now."""
        kept, now = self.baseline.undisturbed, self.reference
        if min(kept.stopwatch) > (1 + clock.drift) * min(now.stopwatch):
            return False
        self.reference = Samples(**{name: v + vars(kept)[name] for name, v in vars(now).items()})
        return True

    def stop_reason(self, clock: Clock, spent_s: float, shapes: int) -> stopping.Reason | None:
        """Contexts that start or end meanwhile hold up a solution that calls the driver, as
        cudaMalloc and cublasCreate do, for many times its own time."""
        empty = self.baseline.overhead
        times = Pair(empty.by_stopwatch(self.reference), empty.by_stopwatch(self.solution))
        quickest = min(times.solution + empty.by_judge(self.solution))
        disturbed = clock.own_rounds and median(times.solution) > _UNSTEADY * quickest
        return stopping.reason(
            times, self.calls, spent_s, clock.patience, clock.offset_us, disturbed, shapes
        )


def measure(checks: Checks, shape: Shape, shapes_left: int, rounds: int = 0) -> Measurement:
    """The caller has the card to itself. With `rounds`, the reference has answered ahead."""
    problem, worker, clock = checks.problem, checks.solution.worker, checks.problem.card.clock
    check = Check(shape.label(problem.card.device.name), "timed", shape)
    m = Measurement(shape, problem.baselines[shape.name])
    chance = random.Random(derive(checks.seed, f"order/{check.name}"))
    signed = checks.signed.get(shape.name)
    if sum(checks.stock[shape.name][1].stopwatch_us) < LONG_US or checks.last_shape is not shape:
        checks.attempt(check, timed=True, by_judge=True)
    checks.start_anew()
    start, budget, agree = time.monotonic(), worker.budget_s, True
    while True:
        sparse = (
            agree and m.calls >= LEAST_CALLS and clock.own_rounds and not problem.sequence_length
        )
        period = _JUDGE_EVERY if sparse else 2
        by_judge = m.calls % period == period - 1
        if m.calls % WIDER_EVERY == 0:
            wider_at = m.calls + chance.randrange(WIDER_EVERY)
        if signed and m.calls == wider_at:
            checks.attempt(signed, timed=True, by_judge=by_judge)
        live = not rounds or m.calls < LIVE_ROUNDS
        trial = checks.attempt(check, timed=True, by_judge=by_judge, live=live)
        assert trial
        record(m.reference, trial.expected, low_memory=problem.setting.low_memory)
        record(m.solution, trial.actual, low_memory=problem.setting.low_memory)
        del trial
        m.calls += 1
        if rounds and m.calls == LIVE_ROUNDS and not m.take_kept_times(clock):
            problem.baselines[shape.name], rounds = replace(m.baseline, disturbed=True), 0
        spent, used = time.monotonic() - start, budget - worker.budget_s
        if m.calls % 2 == 0 and m.calls >= _FEWEST_CALLS:
            too_slow = spent > _SLOW_S or used > budget / (shapes_left + 1)
            reason = m.stop_reason(clock, spent, len(problem.problem.timed))
            reason = reason or ("out of patience" if 0 < rounds <= m.calls else None)
            # A few disturbed rounds must not overrule a stopwatch, so the judge's clock gets more.
            if reason or not agree:
                agree = m.agreement(clock).stopwatch_stands
            patience = clock.patience.close_s if m.calls >= LEAST_CALLS else stopping.VAGUE_S
            if too_slow or (reason and (agree or spent > patience)):
                m.cut_short = m.calls < LEAST_CALLS and (too_slow or reason == "clearly slower")
                return m
