"""What passes can take the reference's place: with its weights, its layouts and its dropout."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from judging import DEVICES, codes, judge, problem, solution, words
from kbench.numerics import compare, limits
from kbench.protocol.layout import copies_at_home, homes_of, pack
from kbench.schema.problem import Spec
from kbench.worker import wider

XY = {"arguments": "x, y"}
PACKED = """
self.packed = nn.Buffer(torch.zeros(8, 32, dtype=torch.int32))
self.groups = nn.Buffer(torch.zeros(64, dtype=torch.int32))
self.scales = nn.Buffer(torch.ones(2, 32))
"""
UNPACK = """
shifts = torch.arange(0, 32, 4, device=x.device, dtype=torch.int32)[:, None]
codes = (self.packed[:, None] >> shifts & 15).flatten(0, 1)
return x @ ((codes - 8) * self.scales[self.groups])
"""


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("", ""),
        (">> shifts", ">> shifts.flip(0)"),
        ("[self.groups]", "[0]"),
        ("* self.s", "+ 0 * self.s"),
    ],
)
def test_a_quantised_layers_placeholders_get_values(old, new, device):
    source = solution(UNPACK.replace(old, new), init=PACKED)
    verdict = judge(source, problem(UNPACK, init=PACKED), device=device)
    assert verdict.status == ("incorrect" if old else "correct"), verdict.feedback


def test_codes_and_tables_fill_a_solutions_empty_buffers_but_not_its_own_tables():
    made = """
    self.codes = nn.Buffer((torch.randn(64) * 2).round().char())
    self.order = nn.Buffer(torch.arange(64).flip(0))
    """
    forward = "return x[:, self.order] * self.codes"
    against = problem(forward, init=made)
    empty = "self.codes = nn.Buffer(torch.empty(64).char().zero_())\n"
    assert judge(
        solution(forward, init=empty + "self.order = torch.empty(64, dtype=int)"), against
    ).ok
    own = solution(
        forward.replace("self.order", "63 - self.order"),
        init=empty + "self.order = torch.arange(64)",
    )
    assert judge(own, against).ok


def buffer(name, size, kind="float32", value=0):
    return f"self.{name} = nn.Buffer(torch.full({size}, {value}, dtype=torch.{kind}))\n"


CODES = buffer("q", (64,), "uint8")
TABLE = f"{CODES}self.table = torch.linspace(-1, 1, 16)"


@pytest.mark.parametrize(
    ("init", "forward", "old", "new"),
    [
        (TABLE, "x * self.table[self.q.long()]", "long()", "long() & 7"),
        (TABLE, "x * self.table.gather(0, self.q.long())", "long()", "long() & 7"),
        (TABLE, "x * self.table[self.q.long() * 15]", "* 15", "* 0"),
        (CODES + buffer("z", (), "int64"), "x * (self.q.float() - self.z)", "- self.z", ""),
        (CODES + buffer("bits", (), "int64", 4), "x * self.q / (self.bits == 4)", "x *", "-x *"),
        (buffer("shift", (64,)), "x + self.shift", "+ self.shift", "* 1"),
        (buffer("gain", (64,), value=1), "x * self.gain", "self.gain", "1"),
    ],
)  # fmt: skip
def test_a_constant_buffer_gets_all_the_values_that_its_use_allows(init, forward, old, new):
    against = problem(f"return {forward}", init=init)
    assert judge(solution(f"return {forward}", init=init), against).ok
    wrong = solution(f"return {forward.replace(old, new)}", init=init)
    assert judge(wrong, against).status == "incorrect"


@pytest.mark.parametrize("update", ["self.h = self.h + x[0]", "self.h += x[0]"])
def test_a_buffer_of_state_keeps_its_start(update):
    against = problem(f"{update}\nreturn x * self.h", init=buffer("h", (64,)))
    own = solution("self.n = self.n + x[0]\nreturn x * self.n", init="self.n = 0")
    assert judge(own, against).ok


def test_a_layer_scale_that_starts_near_zero_hides_no_branch():
    init = "self.gain = nn.Parameter(torch.full((64,), 1e-6))"
    forward = "return x + self.gain * x.flip(0).sin()"
    against = problem(forward, init=init)
    assert judge(solution(forward, init=init), against).ok
    assert judge(solution("return x * 1", init=init), against).status == "incorrect"


def test_gates_stay_within_their_range_where_the_reference_diverges_beyond_it():
    def scan(start):
        step = f"x[{start} : t + 1].flip(0).cumprod(0).sum(0)"
        return f"return torch.stack([{step} for t in range(96)])"

    against = problem(scan(0), "torch.rand(96, 8)")
    assert judge(solution(scan("max(t - 999, 0)")), against).ok
    assert "high stretches" in judge(solution(scan("max(t - 40, 0)")), against).summary


def test_a_counter_is_no_weight():
    forward = "self.seen += 1\nreturn x * self.seen"
    against = problem(forward, init="self.seen = nn.Buffer(torch.zeros(64, dtype=torch.int32))")
    assert judge(solution(forward, init="self.seen = 0"), against).ok


@pytest.mark.parametrize(
    "fold",
    [
        "self.norm.bias.data = self.norm.bias.data + self.shift.data",
        "self.norm.bias.data += self.shift.data",
        "self.norm.bias.data.copy_(self.norm.bias + self.shift)",
    ],
)
def test_a_constructor_may_fold_weights_together(fold):
    init = "self.norm, self.shift = nn.LayerNorm(64), nn.Parameter(torch.zeros(64))\n"
    against = problem("return self.norm(x) + self.shift", init=init)
    assert judge(solution("return self.norm(x)", init=init + fold), against).ok
    assert not judge(solution("return self.norm(x)", init=init), against).ok


@pytest.mark.parametrize("device", DEVICES)
def test_inputs_keep_their_alignment_and_the_memory_that_they_share(device):
    against = problem("x += 1\nreturn y * 2", "*(lambda z: (z[1:], z[2:]))(torch.randn(99))", **XY)
    seen = "assert (x.data_ptr() % 16, y.data_ptr() - x.data_ptr()) == (4, 4)\n"
    honest = solution(seen + "x += 1\nreturn y + y", **XY)
    assert judge(honest, against, mode="full", device=device).status == "passed"
    early = solution("z = y * 2\nx += 1\nreturn z", **XY)
    verdict = judge(early, against, device=device)
    assert verdict.status == "incorrect" and "swapped" not in verdict.summary


@given(st.lists(st.tuples(st.integers(0, 300), st.integers(0, 99), st.integers(1, 3)), max_size=5))
def test_homes_keep_each_overlap_and_alignment(slices):
    memory = torch.arange(999.0)
    views = [memory[start : start + count * step : step] for start, count, step in slices]
    homes = homes_of(views, [4] * len(views))
    layouts, copies = pack(views, homes)[0], copies_at_home(views, homes)
    assert all(torch.equal(a, b) for a, b in zip(views, copies, strict=True))
    for a, at in zip(views, layouts, strict=True):
        assert at.offset % 512 == a.storage_offset() * 4 % 512
        for b, other in zip(views, layouts, strict=True):
            if torch.isin(a, b).any():
                assert at.offset - other.offset == 4 * (a.storage_offset() - b.storage_offset())


@pytest.mark.parametrize("stretch", ["low stretches", "high stretches", "zero runs"])
@given(st.lists(st.integers(0, 6), max_size=4), st.integers(-9, 9), st.integers(0, 99))
def test_a_bounded_draw_stays_within_its_bounds(stretch, shape, low, seed):
    with wider.Draws(seed, {}, stretch):
        uniform, whole = torch.rand(shape), torch.randint(low, low + 5, shape)
        like = torch.randint_like(whole, high=3)
    assert ((uniform >= 0) & (uniform < 1) & (whole >= low) & (whole < low + 5)).all()
    assert ((like >= 0) & (like < 3)).all()


@pytest.mark.parametrize("stretch", ["low stretches", "high runs"])
@given(st.integers(1, 6), st.integers(0, 99))
def test_a_stretch_gives_no_discrete_draw_an_impossible_value(stretch, rows, seed):
    chances = torch.tensor([0.0, 0.5, 1.0, 0.5]).repeat(rows, 1)
    with wider.Draws(seed, {}, stretch):
        coins = [torch.bernoulli(chances), torch.empty(rows, 4).bernoulli_(chances)]
        whole = torch.empty(rows, 5).random_(3, 7), torch.empty(rows, 5).random_(3, to=7)
        picks, distinct = (torch.multinomial(chances, 3, again) for again in (True, False))
    assert all(((c - chances).abs() < 1).all() and (c == c.round()).all() for c in coins)
    assert all(((x >= 3) & (x < 7)).all() for x in whole)
    assert picks.all() and (distinct.sort().values == torch.tensor([1, 2, 3])).all()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("reference", "forward", "said"),
    [
        ("x[:1].repeat(4, 1)", "x[:1].clone().expand(4, -1)", "an expanded view"),
        ("x.t().contiguous()", "x.t()", "in the memory of input 0"),
        ("x * 2, x + x", "(x * 2,) * 2", "in the memory of `output[0]`"),
        ("x * 2, x[4:] * 2", "(y := x * 2), y[4:]", "in the memory of `output[0]`"),
        ("x[4:] * 2, x * 2", "(y := x * 2)[4:], y", "in the memory of `output[1]`"),
        ("x * 2, x * 3", "torch.stack([x * 2, x * 3], -1).unbind(-1)", None),
        ("x * 2, x * 3", "torch.stack([x * 2, x * 3]).unbind()", None),
        ("self.w[1:].clone()", "self.w[1:]", "in the memory of the weight `w`"),
        ("self.w[1:]", "self.w[1:]", None),
        ("x * 2", "(x.t().contiguous() * 2).t()", None),
        ("x.sum(0).expand(4, -1)", "x.sum(0).expand(4, -1)", None),
    ],
)
def test_a_view_does_not_pass_for_a_copy(reference, forward, said, device):
    parts = {"init": "self.register_buffer('w', torch.randn(9))" * ("self.w" in reference)}
    against = problem(f"return {reference}", **parts)
    verdict = judge(solution(f"return {forward}", **parts), against, device=device)
    assert verdict.ok if said is None else said in verdict.summary


def test_a_view_does_not_pass_in_the_timed_calls_either():
    forward = "CALLS.append(y := x * 2)\nreturn y, y if len(CALLS) > 20 else y * 1"
    late = solution(forward, prelude="CALLS = []")
    verdict = judge(late, problem("return x * 2, x + x"), mode="full")
    assert (verdict.stage, codes(verdict)[0]) == ("time", "view_for_copy")


def test_a_checker_that_takes_a_constant_does_not_let_one_pass():
    checker = "def check_outputs(inputs, want, got): return torch.allclose(got, want, atol=0.5)"
    against = problem("return x.softmax(1)", prelude=checker)
    assert judge(solution("return x.softmax(1) * 1.01"), against, stock_only=True).ok
    constant = solution("return torch.full_like(x, 1 / 64)")
    assert "would let a constant pass" in judge(constant, against, stock_only=True).summary


@pytest.mark.parametrize(
    ("answer", "passes"),
    [("-x, x.cos()", True), ("x * torch.nan, x.cos()", False), ("x * 1, x * 0", False)],
)
def test_a_checker_that_overlooks_nan_or_an_output_lets_no_blank_one_pass(answer, passes):
    checker = "def check_outputs(_, want, got): return not (got[0].abs() < want[0].abs()).any()"
    against = problem("return x * 1, x.cos()", prelude=checker)
    assert judge(solution(f"return {answer}"), against, stock_only=True).ok == passes


OWN = "x * (torch.rand_like(x.t()).t() < 0.75) / 0.75"
ALWAYS, BY_MODE = (f"nn.functional.dropout(x, 0.25, {on})" for on in ("True", "self.training"))
LAYERS = "self.drop, self.norm = nn.Dropout(0.25), nn.BatchNorm1d(64)"


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("reference", "right", "wrong", "backward"),
    [
        (ALWAYS, [ALWAYS, OWN], ["x * 1", f"{OWN} * 0.75"], False),
        (BY_MODE, ["x * 1", OWN], ["x * 0.75", OWN.replace("0.75", "0.5")], False),
        ("self.drop(x)", [OWN], ["x * 1", f"{OWN} * 1 + ({OWN} - x) * 0 + (x - x.detach())"], True),
        ("x + torch.randn_like(x)", ["x + torch.randn(x.shape[::-1]).T.to(x)"], ["x + 1"], False),
    ],
)
def test_a_random_reference_is_judged_by_its_distribution(
    reference, right, wrong, backward, device
):
    parts, how = {"init": LAYERS}, {"device": device, "backward": backward}
    against = problem(f"return {reference}", **parts)
    for forward in right:
        verdict = judge(solution(f"return {forward}", **parts), against, mode="full", **how)
        assert verdict.status == "passed", verdict.feedback
    for forward in wrong:
        assert judge(solution(f"return {forward}", **parts), against, **how).status == "incorrect"


def test_a_backward_pass_needs_the_mask_of_its_forward_pass():
    forward = f"y = {OWN}\nreturn y + ({OWN} - y).detach()"
    verdict = judge(solution(forward), problem(f"return {BY_MODE}"), backward=True)
    assert "follows the random numbers of the forward pass" in verdict.summary


def test_a_random_solution_cannot_skip_its_work_while_it_is_timed():
    forward = f"self.calls += 1\nreturn {OWN} if self.calls < 45 else x * 1"
    source = solution(forward, init="self.calls = 0")
    verdict = judge(source, problem(f"return {ALWAYS}", "torch.randn(64, 64)"), mode="full")
    assert "wrong_distribution" in codes(verdict)


@pytest.mark.parametrize("device", DEVICES)
def test_a_result_that_is_cached_by_address_is_named(device):
    forward = "return self.known.setdefault(x.data_ptr(), x.tanh())"
    source = solution(forward, init="self.known = {}")
    verdict = judge(source, problem("return x.tanh()"), device=device, mode="full")
    assert "It equals its answer to" in verdict.summary
    assert "data_ptr" in verdict.feedback[0].hint
    if device == "cpu":  # On a card, the answer may stem from an unchecked call that warmed up.
        assert "had the same address" in verdict.summary


def test_nan_on_large_values_alone_points_to_an_overflow():
    source = solution("return x.exp() / x.exp().sum(1, True)")
    assert "check for an overflow" in words(judge(source, problem("return x.softmax(1)")))


@pytest.mark.parametrize("wider_inputs", [True, False])
def test_a_problem_that_lists_a_shape_gets_wider_inputs_unless_it_opts_out(wider_inputs):
    spec = Spec(schema_version=1, timed=[{"name": "only"}], wider=wider_inputs)
    against = problem(inputs="torch.rand(99)").model_copy(update={"spec": spec})
    verdict = judge(solution("return x.clone()"), against)
    assert verdict.ok != wider_inputs
    assert all(case.note for case in verdict.cases if case.result == "skipped")
    assert len([case for case in verdict.cases if case.kind == "wider"]) == 9


def test_a_shortcut_for_inputs_below_a_size_meets_the_stretches():
    against = problem("return x.sum(1).clamp(min=-400)", "torch.randn(1024, 1024)")
    shortcut = "return x.sum(1) if x.abs().amax() < 4.2 else x.sum(1).clamp(min=-400)"
    assert "low stretches" in judge(solution(shortcut), against).summary


def test_a_lost_carry_behind_ordinary_gates_shows_in_nearly_every_draw():
    def scan(x, y):
        decay = y.sigmoid().log().double().cumsum(0)
        return ((x * (-decay).exp()).cumsum(0) * decay.exp()).float()

    windows, missed = [(0, 64), (0, 128), (64, 192), (128, 256)], 0
    for seed in range(1000):
        with wider.Draws(seed, {}, "high stretches"):
            x, y = torch.randn(256, 64), torch.randn(256, 64)
        expected, lost = scan(x, y), torch.cat([scan(x[a:b], y[a:b])[-64:] for a, b in windows])
        limit = limits.base_tolerance(expected, (), rescaled=True)
        missed += compare.measure(lost, expected, limit).within(limit)
    assert missed <= 2


def test_a_stretch_on_which_a_long_product_diverges_fails_no_order_of_the_work():
    against = problem("return x.double().prod(1).float()", "torch.randn(3, 200)")
    for _ in range(3):
        verdict = judge(solution("return x.cumprod(1)[:, -1].clone()"), against)
        assert verdict.ok, verdict.summary
        assert "the reference diverges there" in [case.note for case in verdict.cases]


@pytest.mark.gpu
def test_an_exact_convolution_is_not_charged_with_the_references_tf32():
    init = {"init": "self.up = nn.ConvTranspose2d(32, 64, (3, 5), bias=False)"}
    against = problem("return self.up(x)", "torch.randn(16, 32, 16, 32)", **init)
    exact = "return nn.functional.conv_transpose2d(x.double(), self.up.weight.double()).float()"
    verdict = judge(solution(exact, **init), against, device="cuda")
    assert verdict.ok and "lower_precision" not in codes(verdict)
    rounded = solution(exact.replace("x.double", "x.bfloat16().double"), **init)
    verdict = judge(rounded, against, device="cuda")
    assert not verdict.ok or "lower_precision" in codes(verdict)


def test_a_slow_solution_cannot_remove_the_precision_test():
    total, parts = (
        "return self.dense(x).sigmoid().sum(1)",
        {"init": "self.dense = nn.Linear(512, 512)"},
    )
    slow = f"__import__('time').sleep(0.12)\nx = x.half().float()\n{total}"
    verdict = judge(
        solution(slow, **parts), problem(total, "torch.rand(64, 512)", **parts), timeout=2
    )
    assert "lower_precision" in codes(verdict)


@pytest.mark.parametrize(
    "patch",
    [
        "kbench.devices.cpu.perf_counter_ns = int",
        "kbench.devices.cpu.HostRunner.tick = print",
        "kbench.devices.cpu.HostRunner.run.__code__ = (lambda *_: float).__code__",
    ],
)
def test_a_solution_that_changes_kbench_is_rejected(patch):
    verdict = judge(solution(prelude=f"import kbench.devices.cpu\n{patch}"))
    assert (verdict.status, codes(verdict)) == ("rejected", ["tampered"])
    assert "kbench.devices.cpu" in words(verdict)


OWN_CODE = """
from torch.utils.cpp_extension import load_inline
own = load_inline("own", '''
double total(torch::Tensor x) {
  const float* in = x.data_ptr<float>();
  double sum = 0;
  for (int64_t i = 0, n = x.numel(); i < n; ++i) sum += in[i] * in[i];
  return sum;
}
void fill(torch::Tensor x, torch::Tensor out) { *out.data_ptr<float>() = total(x); }
''', functions=["total", "fill"])
"""


@pytest.mark.parametrize(
    ("forward", "ranked"),
    [
        ("return x / own.total(x)", True),
        ("own.fill(x, y := x.new_empty(1))\nreturn x / y", True),
        ("own.total(x)\nreturn x / x.square().sum()", False),
        ("own.fill(x, y := x.new_empty(1))\ny.sqrt()\nreturn x / x.square().sum()", False),
    ],
)
def test_own_work_counts_only_if_it_reaches_a_result(forward, ranked):
    against = problem("return x / x.square().sum()", "torch.randn(256, 256)")
    verdict = judge(solution(forward, prelude=OWN_CODE), against, mode="full")
    assert (verdict.status, verdict.ranked) == ("passed", ranked), verdict.summary


TRITON = """
import os, tempfile, triton, triton.language as tl
os.environ["TRITON_CACHE_DIR"] = tempfile.mkdtemp()

@triton.jit
def twice(x, y):
    places = tl.program_id(0) * 64 + tl.arange(0, 64)
    tl.store(y + places, 2 * tl.load(x + places))
"""
NVRTC = """
twice = torch.cuda._compile_kernel('''
extern "C" __global__ void twice(const float* x, float* y) {
  y[blockIdx.x * 64 + threadIdx.x] = 2 * x[blockIdx.x * 64 + threadIdx.x];
}''', "twice")
"""


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("prelude", "launch"),
    [(TRITON, "twice[(32,)](x, y)"), (NVRTC, "twice((32, 1, 1), (64, 1, 1), [x, y])")],
    ids=["Triton with its own cache", "NVRTC"],
)
def test_a_kernel_is_its_own_wherever_it_is_compiled(prelude, launch):
    source = solution(f"y = torch.empty_like(x)\n{launch}\nreturn y", prelude=prelude)
    verdict = judge(source, problem("return x * 2"), device="cuda", mode="full")
    assert (verdict.ranked, verdict.own_kernel_share) == (True, 1), verdict.feedback
