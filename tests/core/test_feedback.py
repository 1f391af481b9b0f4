"""What a wrong solution is told: a cause or a place, and nothing that the evidence denies."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from judging import DEVICES, judge, problem, solution, words
from kbench.judge.feedback import patterns
from kbench.numerics import compare, limits
from kbench.protocol.sketch import distance, sketch

LAYERS = """
self.first, self.second = nn.Linear(64, 64), nn.Linear(64, 48)
self.norm, self.act = nn.GroupNorm(4, 48), nn.Mish()
self.shift = nn.Parameter(torch.randn(32, 1))
"""
FORWARD = """
x = self.first(x)
x = self.act(x)
x = self.second(x) + self.shift
x = self.norm(x)
return x.softmax(1)
"""
LAYERED = problem(FORWARD, init=LAYERS)
FIRST = "self.first(x)"


def told(old, new, device="cpu", **parts):
    assert old in FORWARD
    source = solution(FORWARD.replace(old, new), **{"init": LAYERS} | parts)
    verdict = judge(source, LAYERED, device=device)
    assert verdict.status == "incorrect", verdict.summary
    return verdict


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("self.act(x)", "x", "without `act` (Mish)"),
        (FIRST, "x", "without `first` (Linear)"),
        (FIRST, "x @ self.first.weight.T", "without the bias of `first`"),
        (FIRST, "x @ self.first.weight + self.first.bias", "weight of `first` (Linear) read trans"),
        (
            "self.second(x)",
            "x @ self.second.weight.view(64, 48) + self.second.bias",
            "weight of `second` (Linear) read transposed",
        ),
        (FIRST, "x[:, :32] @ self.first.weight.T[:32] + self.first.bias", "first 32 of the 64"),
        ("softmax(1)", "softmax(0)", "`return x.softmax(1)` along axis 0"),
        ("self.shift", "self.shift.flatten().repeat(48).view(32, 48)", "flat index modulo"),
        ("self.act(x)", "nn.functional.silu(x)", "SiLU in place of `act`"),
        (
            FIRST,
            "x.bfloat16().float() @ self.first.weight.bfloat16().float().T + self.first.bias",
            "`first` (Linear) rounded to bfloat16",
        ),
    ],
)
def test_a_slip_in_one_step_is_named(old, new, said, device):
    assert said in words(told(old, new, device))


@pytest.mark.parametrize("device", DEVICES)
def test_the_first_module_that_differs_is_named(device):
    verdict = told(FIRST, FIRST, device, init=LAYERS.replace("nn.Mish()", "nn.Softsign()"))
    assert "`act` is the first module whose output differs" in verdict.summary
    assert verdict.feedback[0].excerpt.strip() == "x = self.act(x)"


def test_a_kernel_that_writes_behind_torchs_back_is_placed():
    kernel = "def kernel(x, out):\n    out.numpy()[:] = x.numpy() ** 3"
    launch = "y = torch.empty_like(x)\nkernel(\n    x, y\n)\nx = y"
    verdict = told("x = self.act(x)", launch, prelude=kernel)
    assert "the reference's as far as `first` (Linear)" in verdict.summary
    assert verdict.feedback[0].excerpt.strip() == "out.numpy()[:] = x.numpy() ** 3"
    assert verdict.feedback[0].hint.startswith("Check what follows: `act` (Mish), `second`")


def test_a_module_that_differs_on_purpose_is_not_blamed():
    fused = "self.first.register_forward_hook(lambda m, _, y: nn.functional.mish(y))"
    forward = FORWARD.replace("x = self.act(x)\n", "").replace("softmax(1)", "cos()")
    verdict = judge(solution(forward, init=LAYERS + fused), LAYERED)
    assert "as far as `norm`" in verdict.summary and "first module" not in verdict.summary


def test_a_result_that_varies_is_said_to():
    noise = "x.softmax(1) + torch.tensor(np.random.default_rng().random(48) / 99).float()"
    assert "A second call" in words(told("x.softmax(1)", noise, prelude="import numpy as np"))


@pytest.mark.parametrize("fault", ["raise ValueError", "import os; os.abort()"])
def test_a_fault_in_the_second_call_leaves_the_status(fault):
    second = f"self.calls += 1\nif self.calls > 1:\n    {fault}\nreturn x.cos()"
    verdict = told("return x.softmax(1)", second, init=LAYERS + "self.calls = 0")
    assert verdict.feedback[0].code == "wrong_values"


def test_one_input_read_with_other_axes_is_named():
    parts = {"arguments": "q, k"}
    against = problem("return (q * k).cumsum(1)", "torch.randn(2, 6, 4, 8), " * 2, **parts)
    misread = "return (q * k.view(2, 4, 6, 8).transpose(1, 2)).cumsum(1).contiguous()"
    said = words(judge(solution(misread, **parts), against))
    assert "`k` is laid out as [2, 6, 4, 8], but it is read as [2, 4, 6, 8]" in said


def test_a_small_product_that_is_dropped_is_not_taken_for_rounding():
    init = "self.w = nn.Parameter(torch.randn(64, 64) / 9000)"
    verdict = judge(
        solution("return x.sin()", init=init), problem("return (x + x @ self.w).sin()", init=init)
    )
    assert (
        "without the second operand of the `add`" in verdict.summary
        and "precision" not in words(verdict)
    )


def test_a_long_serial_sum_is_taken_for_rounding():
    parts, inputs = {"arguments": "a, b"}, "torch.rand(8, 1 << 20), torch.rand(1 << 20, 1)"
    serial = "return torch.from_numpy((a * b.T).numpy().cumsum(1)[:, -1:].copy())"
    verdict = judge(solution(serial, **parts), problem("return a @ b", inputs, **parts))
    assert "a sum of 1,048,576 terms" in verdict.summary and "one by one" in words(verdict)
    assert "factor" not in verdict.summary


def found(spoil, shape=(64, 64), offset=0, largest=0):
    torch.manual_seed(0)
    want = torch.randn(shape) + offset
    got, wrong = spoil(want.clone()), torch.zeros(shape, dtype=torch.bool)
    limit = limits.base_tolerance(want, [])
    errors = compare.measure(got, want, limit, mark=wrong)
    assert not errors.within(limit)
    evidence = patterns.Evidence(got, want, wrong, limit, errors.l2, {}, largest=largest)
    return " ".join(f"{p.finding} {p.hint}" for p in patterns.find(evidence))


def two_wrong(y):
    y = y * (1 + 2e-7 * torch.randn_like(y))
    y[3, 5] += 0.1
    y[40, 9] -= 0.1
    return y


def diagonal_tiles(y):
    return y + torch.block_diag(*torch.randn(8, 16, 16)).triu()


def border(y):
    y[..., [0, -1], :] += 1
    y[..., [0, -1]] += 2
    return y


@pytest.mark.parametrize(
    ("spoil", "options", "said", "unsaid"),
    [
        (two_wrong, {}, "", "small"),
        (lambda y: y.T, {}, "axes 0 and 1 swapped", "[64, 64]"),
        (lambda y: y * 0, {}, "Every element is", "cuda"),
        (lambda y: y + 1e-3 * torch.randn_like(y), {}, "spread over", "Triton"),
        (lambda y: y + 1e-3 * torch.randn_like(y), {"largest": 1 << 32}, "one by one", "64 bits"),
        (lambda y: y + 1e-3 * torch.randn_like(y), {"largest": 1 << 20}, "spread over", "one by"),
        (lambda y: y * (torch.arange(64) < 16), {"largest": 1 << 31}, "in 64 bits", "one by one"),
        (lambda y: y * (torch.arange(64) < 16), {"largest": (1 << 31) - 1}, "exactly 0", "64 bits"),
        (lambda y: y.bfloat16().float(), {}, "a bfloat16 number", "Only"),
        (lambda y: y * 0.9995, {}, "constant factor, 0.9995", "small"),
        (lambda y: y * 0.9998 + 0.02 * torch.randn_like(y), {"offset": 1000}, "small", "factor"),
        (lambda y: y.roll(1, 1), {}, "one place late along axis 1", "Only"),
        (lambda y: y.flip(0), {}, "in the wrong places", "Only"),
        (lambda y: torch.randn_like(y), {}, "", "right"),
        (lambda y: y[:1].expand(64, 64), {}, "same at every index of axis 0", "small"),
        (lambda y: y * (torch.arange(64) < 16), {}, "exactly 0", "small"),
        (lambda y: torch.randn_like(y) / 1000, {}, "", "times"),
        (lambda y: y + torch.eye(64), {}, "within 0 of the diagonal", "small"),
        (
            lambda y: y.put(torch.arange(64, 4096), torch.randn(4032)),
            {},
            "begin at index 1",
            "small",
        ),
        (lambda y: y.put(torch.arange(40, 4096), torch.randn(4056)), {}, "first 40 elem", "row"),
        (lambda y: y.flip(1) * (torch.arange(64) < 8)[:, None], {}, "3,584 of the wrong", "small"),
        (lambda y: y.put(torch.arange(2, 14), torch.randn(12)), {"shape": (8, 2)}, "", "tail"),
        (diagonal_tiles, {"shape": (128, 128)}, "within 15 of the diagonal", "chunks"),
        (lambda y: y.flip(0) + 1e-2 * torch.randn_like(y), {"offset": 150}, "mean, 150", "prec"),
        (lambda y: torch.randn_like(y) / 9 - 30, {"offset": 50}, "", "times"),
        (border, {"shape": (2, 3, 16, 16)}, "border of width 1", "small"),
    ],
)
def test_a_pattern_says_what_the_values_show(spoil, options, said, unsaid):
    text = found(spoil, **options)
    assert said in text and unsaid not in text, text


@given(st.integers(200, 5000), st.floats(0, 1), st.integers(0, 999))
def test_sketches_are_about_as_far_apart_as_their_tensors(size, share, seed):
    noise = torch.Generator().manual_seed(seed)
    want = torch.randn(size, generator=noise)
    error = torch.randn(size, generator=noise) * (torch.arange(size) <= 20 + share * size) / 100
    true = (error.norm() / want.norm()).item()
    assert true / 4 < distance(sketch(want + error), sketch(want)) < 4 * true
    assert distance(sketch(want * 0), sketch(want * 0)) == math.inf


@pytest.mark.parametrize(("dtype", "largest"), [("float8_e4m3fn", 448), ("float16", 60000)])
def test_a_large_value_of_a_narrow_type_is_not_called_poison(dtype, largest):
    forward = f"return (x.clamp(-1, 1) * {{}}).to(torch.{dtype})"
    verdict = judge(solution(forward.format(largest)), problem(forward.format(largest / 4)))
    assert verdict.status == "incorrect" and "poison" not in words(verdict)


def test_zeros_in_some_rows_are_not_called_a_wrong_formula():
    inputs = "(torch.randn(8, 4096) * torch.tensor([1, 1e-3] * 4)[:, None])"
    forward = "return x.tanh() * (x.std(1, keepdim=True) > 0.5)"
    verdict = judge(solution(forward), problem("return x.tanh()", inputs))
    assert "exactly 0" in words(verdict) and "a function of" not in words(verdict)


def test_a_wrong_formula_is_found_inside_one_kernel():
    init = "self.dense = nn.Linear(64, 64)"
    fused = "return (x @ self.dense.weight.T + self.dense.bias).exp().tanh()"
    against = problem("return nn.functional.mish(self.dense(x))", init=init)
    verdict = judge(solution(fused, init=init), against)
    assert "a function of `dense` (Linear) alone" in verdict.summary
    assert verdict.feedback[0].hint.startswith("Check the formula of the `mish`")
    unwritten = "y = torch.zeros_like(x)\ny[0, :4] = x[0, :4]\nreturn y"
    for other in (fused.replace("x @", "x.flip(1) @"), unwritten):
        verdict = judge(solution(other, init=init), against)
        assert verdict.status == "incorrect" and "a function of" not in verdict.summary


def test_a_weight_that_the_constructor_folded_away_is_not_blamed():
    dense = "self.dense = nn.Linear(64, 48)\n"
    against = problem(
        "return (self.dense(x) + self.shift).tanh()",
        init=f"{dense}self.shift = nn.Parameter(torch.randn(48))",
    )
    folded = f"{dense}self.dense.bias.data += torch.randn(48)"
    verdict = judge(solution("return self.dense(x).tanh().half().float()", init=folded), against)
    assert verdict.status == "incorrect" and "not given" not in verdict.summary


def test_a_weight_that_has_no_place_is_the_cause():
    against = problem("return self.dense(x)", init="self.dense = nn.Linear(64, 48)")
    own = "self.w = nn.Parameter(torch.randn(64, 48))\nself.b = nn.Parameter(torch.randn(48))"
    verdict = judge(solution("return x @ self.w + self.b", init=own), against)
    assert "`dense.weight`: it has no free parameter of shape [48, 64]" in verdict.summary


@pytest.mark.parametrize(
    ("weight", "said"),
    [
        ("w.flip(2)", "in reverse order"),
        ("w.transpose(0, 1).flip(2)", "as a plain convolution's"),
        ("w * torch.eye(4)[..., None]", "input channel of its own number"),
    ],
)
def test_a_slip_in_a_convolution_is_named(weight, said):
    init = "self.conv = nn.ConvTranspose1d(4, 4, 3, bias=False)"
    against = problem("return self.conv(x)", "torch.randn(2, 4, 16)", init=init)
    forward = f"w = self.conv.weight\nreturn torch.conv_transpose1d(x, {weight})"
    assert said in judge(solution(forward, init=init), against).summary


@pytest.mark.parametrize(
    "form", ["{}.argmax(1)", "{} > 0", "{}.to(torch.float8_e4m3fn)", "{}.sum()"]
)
def test_outputs_of_any_type_get_their_worst_element(form):
    sides = [f"return {form.format(x)}" for x in ("(x * 2).cos()", "(x * 2).sin()")]
    verdict = judge(solution(sides[0]), problem(sides[1]))
    assert verdict.status == "incorrect" and "The worst" in verdict.summary


def test_keys_in_another_order_are_not_taken_for_a_race():
    against = problem("return {'a': x * 2, 'b': x.tanh()}")
    verdict = judge(solution("return {'b': x.sin(), 'a': x * 2}"), against)
    assert "`output.b` is wrong" in words(verdict) and "second call" not in words(verdict)


def test_a_conjugate_is_not_taken_for_the_right_values():
    verdict = judge(
        solution("return torch.fft.rfft(x).conj()"), problem("return torch.fft.rfft(x)")
    )
    assert verdict.status == "incorrect" and "values are right" not in words(verdict)


def test_a_places_hint_gives_way_to_a_mistake_that_gives_the_same():
    rows = "torch.randn(32, 64) * (torch.arange(32) >= 8)[:, None].add(1e-2)"
    against = problem("return x * (x.square().mean(1, True) + 1e-5).rsqrt()", rows)
    hint = judge(solution("return x * x.square().mean(1, True).rsqrt()"), against).feedback[0].hint
    assert "If that is not it: Check the strides" in hint


def test_values_that_are_the_same_in_every_call_are_not_called_stale():
    table = "y = torch.arange(2048.0)\ny[1] = {}\nreturn y"
    late = "self.calls += 1\n" + table.format("x.sum() + 999 * (self.calls > 1)")
    verdict = judge(solution(late, init="self.calls = 0"), problem(table.format("x.sum()")))
    assert "Only this one element" in words(verdict) and "its answer to" not in words(verdict)


def test_a_few_wrong_rows_are_not_taken_for_all_after_the_first():
    verdict = judge(solution("y = x.relu()\ny[[8, 21]] = 5\nreturn y"))
    assert verdict.status == "incorrect" and "errors begin" not in words(verdict)


@pytest.mark.parametrize(
    ("case", "wrong"),
    [
        ("outliers", "x.abs().amax(1, True) > 20 * x.abs().median(1, True).values"),
        ("a scale per row", "x.abs().mean(1, True) < x.abs().mean(1).max() / 8"),
    ],
)
def test_places_that_kbench_chose_are_not_blamed_on_the_indices(case, wrong):
    first = f"wrong = {wrong}\nreturn x.where(wrong.cumsum(0) * wrong != 1, x + x.flip(1))"
    verdict = judge(solution(first), problem("return x * 1", "torch.randn(32, 512)"))
    assert f"with {case}" in verdict.summary
    assert "axis" not in words(verdict) and "tail" not in words(verdict)


def test_an_errors_colours_are_left_out():
    verdict = judge(solution(r"raise ValueError('\x1b[91m\x1b[1merror:\x1b[0m no such layout')"))
    assert "ValueError: error: no such layout" in verdict.summary
