import itertools
import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st
from kbench.frontends.batch import metrics
from kbench.frontends.batch.samples import sample_ids

speedups = st.lists(st.none() | st.floats(1e-3, 1e3))


def test_fast_p_is_strict_and_divides_by_all_problems():
    assert [metrics.fast_p([1.0, 2.0, None, 0.5], p) for p in (0, 0.5, 1, 2)] == [
        0.75,
        0.5,
        0.25,
        0,
    ]
    assert metrics.fast_p([], 1) == 0


@given(speedups)
def test_the_geometric_mean_is_that_of_the_correct_answers(values):
    correct = [value for value in values if value]
    expected = statistics.geometric_mean(correct) if correct else 0
    assert metrics.geometric_mean(values) == pytest.approx(expected)


def test_the_geometric_mean_of_a_large_run_does_not_underflow():
    assert metrics.geometric_mean([0.01] * 5000) == pytest.approx(0.01)


@given(st.lists(st.booleans(), min_size=1, max_size=9), st.data())
def test_pass_at_k_is_the_share_of_draws_with_a_correct_sample(samples, data):
    k = data.draw(st.integers(1, len(samples)))
    expected = statistics.fmean(map(any, itertools.combinations(samples, k)))
    assert metrics.pass_at_k(len(samples), sum(samples), k) == pytest.approx(expected)


def test_pass_at_k_needs_k_samples():
    with pytest.raises(ValueError, match="pass@3"):
        metrics.pass_at_k(2, 1, 3)


def test_a_name_gives_the_sample_id_and_the_rest_are_counted():
    assert sample_ids(["b", "x_sample_1_kernel", "a", "sample_1", "sample_10"]) == [0, 1, 2, 3, 10]


@given(st.lists(st.text() | st.integers(0, 5).map("sample_{}".format)))
def test_sample_ids_never_collide(names):
    assert len(set(sample_ids(names))) == len(names)
