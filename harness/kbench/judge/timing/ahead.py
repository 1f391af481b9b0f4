"""Keep a slow reference out of the time for which an evaluation has the card to itself.

One that is bound by the host, as a Python loop is, hardly uses the card. So it answers the timed
inputs ahead, beside other evaluations, and its time is the one that the prepared problem keeps.
"""

from statistics import median

from kbench.judge.clocks import host, kept
from kbench.judge.clocks.stopping import LEAST_CALLS, LONG_US
from kbench.judge.correctness.checks import Checks
from kbench.judge.plan import Check

WIDER_EVERY = 8  # Among so many calls one more has wider inputs: counting calls gains nothing.
_FEWEST_ROUNDS, _USUAL_US = 8, 2e6


def answer(checks: Checks) -> dict[str, int]:
    """How many rounds each such shape gets, by its name."""
    problem, rounds = checks.problem, dict[str, int]()
    if len(problem.card.unanswered) < 2 or problem.sequence_length or problem.setting.low_memory:
        return rounds
    held = problem.footprint
    for shape in problem.problem.timed:
        if not (known := problem.baselines.get(shape.name)) or known.disturbed:
            continue
        time_us = median(known.undisturbed.stopwatch)
        if time_us < LONG_US or not host.is_bound(known.undisturbed.host):
            continue
        count = max(min(2 * int(_USUAL_US / time_us / 2), LEAST_CALLS), _FEWEST_ROUNDS)
        wider = -(-count // WIDER_EVERY)
        more = (count + wider) * known.call_bytes
        if problem.card.memory.try_resize(held + more):
            held, rounds[shape.name] = held + more, count
            timed = Check(shape.label(problem.card.device.name), "timed", shape)
            checks.answer_ahead(timed, count - kept.ROUNDS + 1)  # And one that warms up.
            if signed := checks.signed.get(shape.name):
                checks.answer_ahead(signed, wider)
    return rounds
