import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from kbench.frontends.leaderboard import gate
from kbench.frontends.leaderboard.duel import time_ratio
from kbench.frontends.leaderboard.entries import entry_of
from kbench.frontends.leaderboard.schema import NotJudged
from leaderboard import made

KEY = ("p", "a")
ELSEWHERE = NotJudged(problem="p", name="a", reason="It needs a GPU.")
FAULT = ELSEWHERE.model_copy(update={"exit_code": 3})


def entry(time=50.0, **fields):
    return entry_of(made.verdict("a", time, **{"spread": 0.001} | fields))


def check(base, *heads):
    """Also fails unless the gate asks for exactly as many rounds as there are heads."""
    rounds = iter([(base, head) for head in heads])
    change = gate.check(KEY, next(rounds), lambda: next(rounds))
    assert not list(rounds)
    return change.outcome, change.fails


def test_a_suspect_fails_only_if_it_is_worse_each_time():
    assert check(entry(), entry(55), entry(55), entry(55)) == ("slower", True)
    assert check(entry(), entry(55), entry(55), entry(50)) == ("same", False)
    assert check(entry(), entry(status="timeout"), entry()) == ("same", False)
    assert check(entry(), *[entry(status="runtime_error")] * 3) == ("broken", True)
    assert check(entry(), *[entry(ranked=False)] * 3) == ("unranked", True)


def test_one_wrong_answer_is_enough():
    assert check(entry(), entry(status="incorrect")) == ("broken", True)
    assert check(entry(), entry(55), entry(status="incorrect")) == ("broken", True)


def test_what_passes_at_once():
    assert check(entry(), entry(52)) == ("same", False)
    assert check(entry(), entry(55, spread=0.9)) == ("same", False)
    assert check(entry(), entry(40)) == ("faster", False)
    assert check(entry(status="timeout"), entry()) == ("fixed", False)
    assert check(entry(status="timeout"), entry(status="invalid")) == ("still_failing", False)
    assert check(ELSEWHERE, ELSEWHERE) == ("elsewhere", False)


@pytest.mark.parametrize("sides", [(entry(), ELSEWHERE), (FAULT, entry()), (FAULT, FAULT)])
def test_a_comparison_that_could_not_run_does_not_pass(sides):
    assert check(*sides) == ("not_compared", True)


def test_runs_that_drift_by_two_percent_are_told_from_a_slowdown_of_ten():
    chance = random.Random(0)

    def outcomes(factor):
        def sides():
            return tuple(entry(time * chance.uniform(0.98, 1.02)) for time in (50, 50 * factor))

        return {gate.check(KEY, sides(), sides).outcome for _ in range(50)}

    assert (outcomes(1), outcomes(1.1)) == ({"same"}, {"slower"})


@given(st.floats(10, 1e6), st.floats(10, 1e6), st.floats(0.001, 0.5))
def test_the_ratio_of_times_turns_over_with_its_sides(one, other, spread):
    a, b = entry(one, spread=spread), entry(other)
    ratio, back = time_ratio(a, b), time_ratio(b, a)
    assert ratio.value == pytest.approx(one / other) and ratio.low < ratio.value < ratio.high
    assert (ratio.low, ratio.high) == pytest.approx((1 / back.high, 1 / back.low))
