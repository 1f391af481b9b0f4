import math
import os
from dataclasses import astuple, replace
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from kbench.numerics import compare, limits
from kbench.schema.problem import Tolerance

shapes = st.lists(st.integers(1, 9), max_size=4).map(torch.Size)
types = st.sampled_from([torch.float32, torch.float16, torch.bfloat16, torch.float64])


def drawn(shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def passes(actual, expected):
    limit = limits.base_tolerance(expected, [])
    return compare.measure(actual, expected, limit).within(limit)


@given(shapes, st.integers(1, 50))
def test_pieces_cover_each_element_once(shape, size):
    seen = torch.zeros(shape)
    for index in compare.pieces(shape, size):
        assert seen[index].numel() <= size
        seen[index] += 1
    assert (seen == 1).all()


@given(shapes, types, st.integers(0, 99), st.integers(-3, 3))
def test_one_rounding_passes_and_three_per_cent_fails_at_any_scale(shape, dtype, seed, power):
    exact = (drawn(shape, seed) + 5) * 10.0**power
    expected = exact.to(dtype)
    assert passes((exact * (1 + torch.finfo(dtype).eps / 2)).to(dtype), expected)
    assert not passes((exact * 1.03).to(dtype), expected)
    assert not passes(torch.zeros_like(expected), expected)


@given(shapes, types, st.integers(0, 9999), st.sampled_from([math.nan, math.inf, -math.inf, 99.0]))
def test_one_odd_element_is_found_and_must_match_in_place(shape, dtype, at, odd):
    plain = drawn(shape).to(dtype)
    spoiled, at = plain.clone(), at % plain.numel()
    spoiled.view(-1)[at] = odd
    assert passes(spoiled, spoiled)
    for actual, expected in ((spoiled, plain), (plain, spoiled)):
        mark = torch.zeros(shape, dtype=torch.bool)
        errors = compare.measure(actual, expected, limits.base_tolerance(plain, []), mark=mark)
        assert errors.wrong == 1 and mark.view(-1)[at]
        assert math.isfinite(errors.l2) and math.isfinite(errors.element)


def test_infinities_of_opposite_sign_differ():
    assert not passes(torch.tensor([math.inf, 1]), torch.tensor([-math.inf, 1]))


@given(st.integers(2**53, 2**62))
def test_integers_match_exactly(value):
    assert not passes(torch.tensor([value + 1]), torch.tensor([value]))


@given(st.integers(0, 99))
def test_kernelbench_rules_are_allclose(seed):
    expected = drawn((20,), seed).float()
    actual = expected + 0.7e-4 * drawn((20,), seed + 1).float()
    limit = limits.kernelbench(expected)
    close = torch.allclose(actual, expected, atol=1e-4, rtol=1e-4)
    assert compare.measure(actual, expected, limit).within(limit) == close


def test_the_float32_floor_admits_a_serial_sum_and_rejects_tf32():
    x = torch.rand(16, 393216, generator=torch.Generator().manual_seed(0))
    serial = torch.from_numpy(x.numpy().cumsum(axis=1, dtype="float32")[:, -1].copy())
    assert not torch.equal(serial, x.sum(1)) and passes(serial, x.sum(1))
    a = drawn((256, 256)).float()
    rounded = a.half().float()  # TF32 has the ten bits of float16.
    assert not passes(rounded @ rounded, a @ a)


def test_the_references_own_error_raises_the_limit_and_never_lowers_it():
    floor = limits.base_tolerance(torch.zeros(1), [])
    assert limits.raised(floor, compare.Errors(9, 0, 1e-9, 1e-9)) == floor
    assert limits.raised(floor, compare.Errors(9, 0, 3e-4, 1e-3)).l2 == pytest.approx(7.5e-4)


def test_empty_outputs_pass():
    assert passes(torch.zeros(0, 4), torch.zeros(0, 4))


@given(st.sampled_from([(32, 64), (16, 8, 32), (40, 4, 4)]), st.integers(2, 8), st.integers(0, 99))
def test_a_small_member_is_held_to_its_own_scale(shape, power, seed):
    expected = drawn(shape, seed).float()
    expected[3] *= 10.0**-power
    limit = replace(limits.base_tolerance(expected, []), small_rows=True)
    assert compare.measure(expected * (1 + 1e-6), expected, limit).within(limit)
    lost = expected.clone()
    lost[3] = 0
    assert not compare.measure(lost, expected, limit).within(limit)


@given(st.sampled_from([(6,), (6, 2), (40, 6), (3, 6, 5)]), types, st.integers(0, 99))
def test_small_members_along_any_axis_are_held_to_their_own_scale(shape, dtype, seed):
    small = compare.Members(shape.index(6), (1, 4))
    exact = drawn(shape, seed).abs() + 1
    exact[small.index] *= 1e-3
    expected, lost, mark = exact.to(dtype), exact.to(dtype, copy=True), torch.zeros(shape).bool()
    limit = replace(limits.base_tolerance(expected, []), small_rows=True, members=small)
    rounded = (exact * (1 + torch.finfo(dtype).eps)).to(dtype)
    assert compare.measure(rounded, expected, limit).within(limit)
    lost[small.index] = 0
    assert compare.measure(lost, expected, limit).wrong == exact.numel() // 3
    compare.measure(lost, expected, limit, mark=mark)
    assert mark.equal(lost == 0)
    assert compare.measure(lost, expected, limit, excused=mark).within(limit)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize("flushed_below", [0.02, 0.05, 0.2])
def test_float8_admits_a_neighbouring_code_but_no_flush(dtype, flushed_below):
    exact = drawn((64, 256)).float()
    assert passes((exact * 1.01).to(dtype), exact.to(dtype))
    assert not passes(exact.masked_fill(exact.abs() < flushed_below, 0).to(dtype), exact.to(dtype))


@given(st.integers(0, 99), st.sampled_from([0, 1e-3]), st.sampled_from([0, 1e-3]))
def test_a_stated_tolerance_is_isclose(seed, rtol, atol):
    expected = drawn((50,), seed)
    actual = expected + 1e-3 * drawn((50,), seed + 1)
    beyond = int((~torch.isclose(actual, expected, rtol, atol)).sum())
    assert compare.beyond_tolerance(actual, expected, Tolerance(rtol=rtol, atol=atol)) == beyond


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("shape", [(), (5,), (3, 7), (70, 9), (33, 4, 4), (300, 769), (3, 70001)])
def test_the_cards_single_pass_agrees_with_torchs_operators(dtype, shape):
    from kbench.devices.cuda.device import Cuda

    expected = (drawn(shape) * 10 ** drawn(shape[:1] + (1,) * (len(shape) - 1), 1)).to(
        "cuda", dtype
    )
    actual = (expected.cpu() * (1 + 0.03 * drawn(shape, 2)) + 1e-3).to("cuda", dtype)
    limit = replace(limits.base_tolerance(expected, []), small_rows=True)
    with mock.patch.dict(os.environ):  # With another environment, tests would start another daemon.
        device = Cuda(os.environ.get("CUDA_VISIBLE_DEVICES", "0"))
    quick = compare._measure_in_one_pass(actual, expected, limit, device)
    plain = compare.measure(actual, expected, limit)
    assert astuple(quick) == pytest.approx(astuple(plain), rel=1e-3)
    actual.view(-1)[-1] = math.nan
    assert compare.measure(actual, expected, limit, device).non_finite == 1
