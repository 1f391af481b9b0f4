import pytest
from hypothesis import given
from hypothesis import strategies as st
from judging import problem
from kbench.errors import ProblemError, UsageError
from kbench.training import compute_score, reward
from service.serving import OWN_KERNEL, RIGHT, WRONG, verdict

SPEEDUPS = st.floats(1e-6, 1e6)
CPU = {"device": "cpu"}


def ranked(speedup):
    return verdict(ranked=True, speedup=speedup * 1.1, interval=(speedup, speedup * 1.2))


def test_the_values():
    assert [reward(ranked(s)) for s in (1, 3, 31, 1000)] == pytest.approx([1.3, 2.3, 5.3, 5.3])
    assert reward(verdict("correct")) == 0.1
    for status in ("compiled", "incorrect", "invalid", "compile_error", "timeout", "rejected"):
        assert reward(verdict(status, speedup=9, ranked=True)) == 0


@given(SPEEDUPS, SPEEDUPS)
def test_speed_pays_only_when_it_is_ranked(a, b):
    assert (
        reward(verdict(speedup=a)) == 0.1 < reward(ranked(min(a, b))) <= reward(ranked(max(a, b)))
    )


def test_scores_of_real_replies():
    def score(code):
        chat = f"<think>Hm.</think>\nHere:\n```python\n{code}```\nDone."
        return compute_score("d", chat, problem().source, {"index": 1}, options=CPU, tokenizer=None)

    assert (score(WRONG), score(RIGHT)) == (0, 0.1)
    assert score(OWN_KERNEL) > 0.3


def test_a_fault_raises():
    with pytest.raises(ProblemError):
        compute_score("d", RIGHT, problem("raise ValueError").source, options=CPU)
    with pytest.raises(UsageError, match="no problem"):
        compute_score("d", RIGHT, "unknown")
