import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from kbench.numerics import distribution
from kbench.numerics.distribution import RUNS

X = torch.randn(4096, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def dropped(rate=0.1, scale=None, masks=RUNS, count=4096):
    return (X[:count] * (torch.rand(masks, count) >= rate) * (scale or 1 / (1 - rate))).expand(
        RUNS, -1
    )


def lasting(make, count=4096, reference=None, rounding=3e-4):
    reference = reference or (lambda: dropped(count=count))
    rounds = (
        set(distribution.differences(make(), reference(), rounding, seed))
        for seed in range(distribution.ROUNDS)
    )
    return set.intersection(*rounds)


@settings(max_examples=20)
@given(st.integers(0, 1 << 30), st.sampled_from([1, 7, 300]))
def test_equal_distributions_do_not_differ(seed, count):
    torch.manual_seed(seed)
    assert not lasting(lambda: dropped(count=count), count)
    assert distribution.is_among(dropped(count=300)[0], dropped(count=300), 3e-4)


@pytest.mark.parametrize(
    ("make", "difference"),
    [
        (lambda: dropped(0), "their spread"),
        (lambda: dropped(0.13), "their spread"),
        (lambda: dropped(scale=1), "their scale"),
        (lambda: dropped(masks=1), "their mean"),
        (lambda: dropped().index_fill(1, torch.tensor([9]), 3.0), "the mean of some elements"),
    ],
)
def test_a_wrong_dropout_differs(make, difference):
    torch.manual_seed(0)
    assert difference in lasting(make)


@pytest.mark.parametrize("period", [1, 16, 256])
def test_a_mask_that_repeats_within_a_call_differs(period):
    def repeating():
        return X * (torch.rand(RUNS, period) >= 0.1).repeat(1, len(X) // period) / 0.9

    torch.manual_seed(0)
    assert lasting(repeating)


def test_even_noise_differs_from_normal_noise_of_the_same_size():
    def normal():
        return X + torch.randn(RUNS, len(X))

    torch.manual_seed(0)
    even = lasting(lambda: X + (torch.rand(RUNS, len(X)) - 0.5) * 12**0.5, reference=normal)
    assert even == {"the shape of their noise"} and not lasting(normal, reference=normal)


@pytest.mark.parametrize(("temperature", "differs"), [(0.7, False), (1, True), (0.5, True)])
def test_tokens_that_are_sampled_at_another_temperature_differ(temperature, differs):
    torch.manual_seed(0)
    logits = torch.randn(512, 32)
    right, answer = (
        lambda t=t: (logits / t).softmax(1).multinomial(RUNS, replacement=True).T.double()
        for t in (0.7, temperature)
    )
    assert bool(lasting(answer, reference=right, rounding=0)) == differs


def test_a_rate_in_eight_bits_and_16_bit_results_do_not_differ():
    torch.manual_seed(0)
    assert not lasting(lambda: dropped(26 / 256, 1 / 0.9))
    assert not lasting(lambda: dropped().half().double())


@pytest.mark.parametrize("run", [X, X * 0, X.flip(0), X * 2])
def test_one_run_without_the_right_noise_is_no_likely_one(run):
    torch.manual_seed(0)
    assert not distribution.is_among(run, dropped(), 3e-4)


@given(st.integers(0, 1 << 30))
def test_a_backward_pass_with_another_mask_is_uncoupled(seed):
    torch.manual_seed(seed)
    forward, other = torch.randn(2, 2 * RUNS, dtype=torch.float64)
    rounded = forward + torch.cat([other[:RUNS] / 30, other[RUNS:] * 0])
    assert not distribution.uncoupled(forward, rounded, 0)
    assert not distribution.uncoupled(forward, other * 0, 0)
    assert not distribution.uncoupled(forward, 2 * forward + 1, 0)
    assert distribution.uncoupled(forward, torch.cat([other[:RUNS], forward[RUNS:]]), 0)
