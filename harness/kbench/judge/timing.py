"""Time both sides by both clocks. Every call gets new inputs, and every answer is checked."""

import functools
import random
import time
from dataclasses import dataclass, field
from statistics import median

from kbench.device import Layout
from kbench.judge.agreement import Empty, Samples
from kbench.judge.bench import Bench
from kbench.judge.checks import Checks, Plan
from kbench.judge.clocks import Reading
from kbench.judge.failure import note
from kbench.judge.peer import Raised
from kbench.judge.side import Call
from kbench.schema import stats
from kbench.schema.problem import Shape
from kbench.schema.verdict import Feedback, Timing

LEAST_CALLS = 20
_FEWEST_CALLS = 6  # When calls are so slow that more would end in a timeout.
_MOST_CALLS = 2000
_BUDGET_S = {"cuda": 0.4, "cpu": 1.0}  # For one shape, once the least number of calls is reached.
_CLOSE_BUDGET_S = {"cuda": 0.7, "cpu": 1.0}  # While it is open which side is the faster.
_SLOW_S = 30  # For one shape, whatever the number.
_ALONE_CALLS, _ALONE_BUDGET_S = 12, 0.25
_JUDGE_EVERY = 7  # After the least number of calls, of which the judge's clock times half.
_WIDER_EVERY = 8  # Among so many calls one more has wider inputs: counting calls gains nothing.


@dataclass(frozen=True)
class Traffic:
    """The bytes of one call."""

    inputs: int
    outputs: int

    @property
    def total(self) -> int:
        return self.inputs + self.outputs


@dataclass
class Measurement:
    shape: Shape
    empty: Empty
    alone: Samples  # The reference, before the solution loaded.
    traffic: Traffic
    reference: Samples = field(default_factory=Samples)
    solution: Samples = field(default_factory=Samples)
    calls: int = 0
    peaks: tuple[int | None, int | None] = (None, None)


def _record(samples: Samples, call: Call, lean: bool) -> None:
    if call.stopwatch_us is not None:
        samples.stopwatch.append(call.stopwatch_us)
    if call.reading is not None:
        # In lean mode the judge's copies cross the bus, and vary too much to say anything.
        samples.readings.append(Reading(call.reading.core) if lean else call.reading)
    samples.copied += call.copied


def time_alone(bench: Bench, shape: Shape, *, empty: bool = False) -> tuple[Samples, Traffic]:
    """Time the reference, or an empty model with its outputs."""
    bench.await_clear_card()
    inputs = bench.draw(shape, "alone")
    first = bench.expect(inputs)
    if empty:
        outputs = [Layout.of(output).to_json() for output in first.outputs.values()]
        bench.solution.ask("rehearse", outputs=outputs)
    run = (
        functools.partial(bench.answer, inputs, first)
        if empty
        else functools.partial(bench.expect, inputs)
    )
    run(timed=True, by_judge=True)
    samples, deadline = Samples(), time.monotonic() + _ALONE_BUDGET_S
    for number in range(_ALONE_CALLS):
        _record(samples, run(timed=True, by_judge=number % 2 == 1), bench.lean)
        if number >= (5 if empty and not bench.lean else 1) and time.monotonic() > deadline:
            break
    return samples, Traffic(inputs.bytes, sum(output.nbytes for output in first.outputs.values()))


def prepare(bench: Bench, shape: Shape) -> Measurement:
    """All that is subtracted or compared against, measured before any solution code loads."""
    alone, traffic = bench.within_memory(lambda: time_alone(bench, shape))
    empty, _ = bench.within_memory(lambda: time_alone(bench, shape, empty=True))
    return Measurement(shape, Empty.of(empty), alone, traffic)


def measure(bench: Bench, checks: Checks, m: Measurement, shapes_left: int) -> None:
    plan = Plan(m.shape.label(bench.device), "timed", m.shape)
    chance = random.Random(bench.source.derive(f"order/{plan.name}"))
    m.reference, m.solution, m.calls = Samples(), Samples(), 0
    checks.attempt(plan)
    m.peaks = (_peak(bench.reference.ask("peak")), _peak(bench.solution.ask("peak")))
    checks.attempt(plan, timed=True, by_judge=True)
    start, budget = time.monotonic(), bench.solution.peer.budget
    while True:
        period = _JUDGE_EVERY if m.calls >= LEAST_CALLS and bench.clock.own_rounds else 2
        by_judge = m.calls % period == period - 1
        if m.calls % _WIDER_EVERY == 0:
            wider_at = m.calls + chance.randrange(_WIDER_EVERY)
        if checks.signed and m.calls == wider_at:
            checks.attempt(checks.signed, timed=True, by_judge=by_judge)
        trial = checks.attempt(plan, timed=True, by_judge=by_judge)
        assert trial
        _record(m.reference, trial.expected, bench.lean)
        _record(m.solution, trial.actual, bench.lean)
        del trial
        m.calls += 1
        spent, used = time.monotonic() - start, budget - bench.solution.peer.budget
        slow = spent > _SLOW_S or used > budget / (shapes_left + 1)
        if m.calls % 2 == 0 and _enough(bench, m, spent, slow):
            return


def _enough(bench: Bench, m: Measurement, spent: float, slow: bool) -> bool:
    if m.calls < LEAST_CALLS:
        return slow and m.calls >= _FEWEST_CALLS
    reference, solution = (m.empty.by_stopwatch(side) for side in (m.reference, m.solution))
    _, low, high = stats.speedup(reference, solution, bench.clock.offset_us)
    budget = (_CLOSE_BUDGET_S if low <= 1 <= high else _BUDGET_S)[bench.device]
    return spent > budget or m.calls >= _MOST_CALLS or stats.narrow_enough(reference, solution)


def _peak(claim: dict[str, object]) -> int | None:
    size = claim.get("bytes")
    return size if type(size) is int and 0 <= size < 1 << 60 else None


def add_baselines(bench: Bench, m: Measurement, timing: Timing) -> list[Feedback]:
    """Time the other forms of the reference that were asked for."""
    remarks = []
    for name in bench.options.baselines:
        try:
            bench.reference.ask("use_baseline", name=name)
            timing.baselines_us[name] = median(time_alone(bench, m.shape)[0].stopwatch)
        except Raised as error:
            remarks.append(note("baseline_failed", f"The {name} baseline failed: {error}"))
    if bench.options.baselines:
        bench.reference.ask("use_baseline", name="eager")
    return remarks
