"""Keep the reference out of the time for which an evaluation has the card to itself.

Where its kept time stands, it only has to answer. So it answers many timed inputs ahead, beside
other evaluations: if it is slow and bound by the host, as a Python loop is, and at the small
shapes of a problem that has many.
"""

from statistics import median

from kbench.judge.clocks import host, stopping
from kbench.judge.clocks.agreement import Baseline
from kbench.judge.clocks.stopping import LEAST_CALLS, LONG_US, STEADY_CALLS
from kbench.judge.correctness.checks import Checks
from kbench.judge.plan import Check
from kbench.judge.timing import baseline
from kbench.schema.problem import Shape

WIDER_EVERY = 8  # Among so many calls one more has wider inputs: counting calls gains nothing.
_USUAL_US = 2e6
# What the small shapes' answers may take of the room that an evaluation holds for its largest.
_SPARE_SHARE, _SPARE_BYTES = 0.15, 256 << 20


def answer(checks: Checks) -> dict[str, int]:
    """How many rounds each slow shape gets, by its name."""
    problem, card, rounds = checks.problem, checks.problem.card, dict[str, int]()
    if len(card.unanswered) < 2 or problem.sequence_length or problem.setting.low_memory:
        return rounds
    shapes, held = problem.problem.timed, problem.footprint
    claims = [sum(reference.stopwatch_us) for reference, _ in checks.stock.values()]
    if max(claims) > LONG_US and not baseline.is_prepared(problem):
        with baseline.card_alone(problem, ()):  # This shows whether it is slow by itself.
            pass
    has_many = card.clock.own_rounds and stopping.crowd(len(shapes)) > 1
    spare = max(_SPARE_SHARE * held, _SPARE_BYTES) if has_many else 0
    for shape in sorted(shapes, key=lambda shape: checks.call_bytes[shape.name]):
        slow = _rounds_if_slow(problem.baselines.get(shape.name), len(shapes))
        count = slow or STEADY_CALLS
        wider = -(-count // WIDER_EVERY)
        more = (count + wider) * checks.call_bytes[shape.name]
        if slow and card.memory.try_resize(held + more):
            held, rounds[shape.name] = held + more, count
            _answer(checks, shape, count, wider)  # The first is live, but one more warms up.
        elif not slow and more < spare:
            spare -= more
            _answer(checks, shape, count - 1, wider)
    return rounds


def _rounds_if_slow(known: Baseline | None, shapes: int) -> int:
    if not known or known.disturbed or not host.is_bound(known.undisturbed.host):
        return 0
    if (time_us := median(known.undisturbed.stopwatch)) < LONG_US:
        return 0
    if stopping.crowd(shapes) > 1:  # The timing takes no more of each then.
        return STEADY_CALLS
    return max(min(2 * int(_USUAL_US / time_us / 2), LEAST_CALLS), STEADY_CALLS)


def _answer(checks: Checks, shape: Shape, usual: int, wider: int) -> None:
    checks.answer_ahead(Check(shape.label(checks.problem.card.device.name), "timed", shape), usual)
    if signed := checks.signed.get(shape.name):
        checks.answer_ahead(signed, wider)
