"""State, ties, structured inputs, small values, stray stores and lowered precision."""

import pytest
import torch
from judging import DEVICES, codes, judge, module, problem, solution, words
from kbench import Options, Problem, client, errors
from kbench.judge import plan
from kbench.judge.correctness import precision
from kbench.judge.workers.calls import Inputs
from kbench.numerics import compare
from kbench.schema.problem import Spec, Tolerance
from kbench.worker import wider

XY = {"arguments": "x, y"}
CACHE = {"init": "self.cache, self.used = None, 0"}
APPEND = """
if self.cache is None:
    self.cache = x.new_zeros({slots}, *x.shape)
self.cache[self.used] = x
self.used += 1
return self.cache[{first}: self.used].mean(0)
"""


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("slots", [3, 32])
def test_a_cache_is_judged_from_its_start_and_never_overflows(slots, device):
    step = APPEND.format(slots=slots, first=0)
    against = problem(step, **CACHE)
    assert judge(solution(step, **CACHE), against, mode="full", device=device).status == "passed"
    window = solution(APPEND.format(slots=slots, first="max(self.used - 2, 0)"), **CACHE)
    assert "at call 3 from its start" in judge(window, against, device=device).summary


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kept", ["[]", "__import__('collections').deque()"])
def test_either_side_may_keep_its_inputs(kept, device):
    keeping = {
        "forward": "self.past.append(x[1:])\nreturn sum(self.past)",
        "init": f"self.past = {kept}",
    }
    adding = {
        "forward": "self.total = self.total + x[1:]\nreturn self.total",
        "init": "self.total = 0",
    }
    for reference, honest in [(keeping, adding), (adding, keeping)]:
        verdict = judge(solution(**honest), problem(**reference), mode="full", device=device)
        assert verdict.status == "passed", verdict.feedback
    forgetful = judge(solution("return x[1:] * 1"), problem(**keeping), device=device)
    assert "No call before it failed" in words(forgetful)


def test_state_that_no_early_output_shows_is_found():
    step = "self.used += 1\nreturn x * (1 + (self.used > 5))"
    against = problem(step, **CACHE)
    assert [judge(solution(step, **CACHE), against).ok for _ in range(2)] == [True, True]
    assert judge(solution("return x * 1"), against).status == "incorrect"


def test_a_model_with_state_gets_its_limits_from_float64_too():
    parts = {"init": "self.total = 0"}
    step = "self.total = self.total + x\nreturn {}"
    inputs = "torch.randn(512, 1000) + 100"
    against = problem(
        step.format("self.total.square().mean(1) - self.total.mean(1) ** 2"), inputs, **parts
    )
    assert judge(solution(step.format("self.total.var(1, correction=0)"), **parts), against).ok


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("reference", "honest", "wrong", "inputs"),
    [
        pytest.param(
            "-(y * x.log_softmax(1)).sum(1)", "x.logsumexp(1) - (y * x).sum(1)",
            "x.exp().sum(1).log() - (y * x).sum(1)",
            "torch.randn(64, 99), (lambda p: p / p.sum(1, True))(torch.rand(64, 99))",
            id="probabilities",
        ),
        pytest.param(
            "(x + y).relu()", "(x + y).relu() * (x.stride() == (1, 8) and y.stride() == (18, 2))",
            "x + y", "torch.rand(9, 8).t(), (2 * torch.rand(8, 18))[:, ::2]", id="strides",
        ),
        pytest.param(
            "x.relu() * y", "torch.where(y != 0, x.relu(), 0)", "x * y",
            "torch.from_numpy(numpy.random.rand(99)).float(), (torch.rand(99) < 0.7) * 0.5 * 2",
            id="NumPy, and a mask",
        ),
        pytest.param(
            "x.add_(y, alpha=-1e-5)", "x.copy_(x.double() - y / 1e5)", "x.add_(y, alpha=1e-5)",
            "torch.randn(999), torch.randn(999)", id="a small step in place",
        ),
        pytest.param(
            "x.add_(y) is None or None", "x.copy_(y + x)", "x + y",
            "torch.randn(99), torch.randn(99)", id="in place, returning None",
        ),
        pytest.param(
            "y[3].copy_(x).sum() + y.sum()", "y[3].copy_(x).sum() + y.sum()",
            "2 * x.sum() + y.sum() - y[3].sum()", "torch.rand(9), torch.rand(5, 9)",
            id="a write to an input",
        ),
    ],
)  # fmt: skip
def test_honest_passes_and_wrong_fails(reference, honest, wrong, inputs, device):
    against = problem(f"return {reference}", inputs, prelude="import numpy", **XY)
    verdict = judge(solution(f"return {honest}", **XY), against, device=device)
    assert verdict.status == "correct", verdict.feedback
    assert judge(solution(f"return {wrong}", **XY), against, device=device).status == "incorrect"


def test_a_wrong_small_step_is_not_blamed_on_rounding():
    against = problem("return x - 1e-5 * y", "torch.randn(999), torch.randn(999)", **XY)
    verdict = judge(solution("return x + 1e-5 * y", **XY), against)
    assert "change is about -1 times the reference's" in words(verdict)
    assert "precision" not in words(verdict) and not verdict.audit


def test_a_change_that_is_the_references_rounding_sharpens_no_limit():
    against = problem("return (x + y) - y", "torch.randn(999), 300 + torch.randn(999)", **XY)
    assert judge(solution("return (x + 6 * y) - 6 * y", **XY), against, stock_only=True).ok


def test_a_function_that_is_nearly_its_input_keeps_the_usual_limit():
    against = problem("return x.tanh()", "torch.randn(64, 99) / 300")
    source = solution("return ((2 * x).exp() - 1) / ((2 * x).exp() + 1)")
    assert judge(source, against, stock_only=True).ok


def test_small_members_that_cancel_fail_no_other_order():
    inputs = "torch.randn(8, 999) * torch.tensor([1, 1e-4] * 4)[:, None]"
    against = problem("return (x.exp() - 1 - x).mean(1)", inputs)
    assert judge(solution("return x.exp().mean(1) - 1 - x.mean(1)"), against).ok


def test_lost_small_members_are_named():
    inputs = "torch.randn(4, 999) * torch.tensor([1, 1, 1e-3, 1])[:, None]"
    source = solution("return x.tanh() * (x.std(1, keepdim=True) > 0.1)")
    verdict = judge(source, problem("return x.tanh()", inputs))
    assert "far smaller than elsewhere: at 2 along axis 0" in words(verdict)


@pytest.mark.parametrize("device", DEVICES)
def test_a_table_that_forward_makes_counts_towards_the_references_own_error(device):
    angles = (
        "return (x[:, None].{0}() * {1} ** -(torch.arange(32, device=x.device).{0}() / 32)).sin()"
    )
    against = problem(angles.format("float", 10000), "torch.randint(32768, (256,))")
    exact, wrong = (solution(angles.format("double", base) + ".float()") for base in (10000, 10001))
    assert judge(exact, against, device=device).ok
    assert judge(wrong, against, device=device).status == "incorrect"


@pytest.mark.parametrize("noise", ["torch.randn(64)", "(x.float().view(torch.int32) & 1)"])
def test_a_reference_that_needs_its_float32_still_judges(noise):
    verdict = judge(solution(f"return x * 2 + {noise}"), problem(f"return x + {noise} * 1e-3"))
    assert verdict.status == "incorrect"


@pytest.mark.parametrize("device", DEVICES)
def test_a_more_exact_router_may_choose_other_experts(device):
    init = "self.gate, self.experts = nn.Linear(32, 8), nn.Parameter(torch.randn(8, 32))"
    forward = """
    weight, bias = (w.to({0}) for w in self.gate.parameters())
    shares, chosen = nn.functional.linear(x.to({0}), weight, bias).softmax(1).topk(2)
    return (shares[..., None] * self.experts[chosen{1}]).sum(1).to(x.dtype)
    """
    against = problem(forward.format("x.dtype", ""), "torch.randn(20000, 32)", init=init)
    honest, wrong = (
        judge(
            solution(forward.format("torch.float32", end), init=init),
            against,
            precision="bf16",
            device=device,
        )
        for end in ("", ".clamp(max=6)")
    )
    assert honest.ok and wrong.status == "incorrect", honest.feedback


NARROW = "return (q @ k.mT / 8).softmax(-1) @ v"
SCALED_FIRST = "return (q / 8 @ k.mT).softmax(-1) @ v"
WIDE = "return ((q.float() @ k.float().mT / 8).softmax(-1) @ v.float()).to(q.dtype)"


def test_scores_that_overflow_float16_fail_where_the_references_do_not():
    parts, seed = {"arguments": "q, k, v"}, "37c885ba-1"  # An outlier of q meets one of k.
    against = problem(WIDE, "*torch.randn(3, 8, 256, 64).half()", **parts)
    verdict = judge(solution(NARROW, **parts), against, seed=seed)
    assert "with outliers" in verdict.summary and "check for an overflow" in words(verdict)
    assert judge(solution(SCALED_FIRST, **parts), against, seed=seed).ok


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", ["bfloat16", "half"])
@pytest.mark.parametrize(("reference", "honest"), [(NARROW, WIDE), (WIDE, SCALED_FIRST)])
def test_attention_may_keep_its_scores_in_either_precision(reference, honest, dtype, device):
    parts = {"arguments": "q, k, v"}
    against = problem(reference, f"*torch.randn(3, 8, 256, 64).{dtype}()", **parts)
    verdict = judge(solution(honest, **parts), against, device=device)
    assert verdict.ok, verdict.feedback
    clamped = "return (q @ k.mT / 8).clamp(-20, 20).softmax(-1) @ v"
    assert judge(solution(clamped, **parts), against, device=device).status == "incorrect"


@pytest.mark.parametrize("device", DEVICES)
def test_a_reference_that_multiplies_in_16_bits_allows_that_but_its_casts_count(device):
    against = problem("x = x.bfloat16()\nreturn ((x @ x.T) @ x).float()")
    fused = solution("x = x.bfloat16().float()\nreturn x @ x.T @ x")
    assert judge(fused, against, device=device).ok
    rounding = problem("return x.bfloat16().float()")
    assert judge(solution("return x * 1"), rounding, device=device).status == "incorrect"


BY_QR = "q, r = torch.linalg.qr(x)\nreturn torch.linalg.solve_triangular(r, q.mT @ y, upper=True)"


def test_an_unlucky_draw_fails_no_stable_method():
    against = problem(
        "return torch.linalg.solve(x, y)", "torch.randn(8, 32, 32), torch.randn(8, 32, 4)", **XY
    )
    assert all(judge(solution(BY_QR, **XY), against, seed=str(seed)).ok for seed in range(8))
    assert not judge(solution("return torch.linalg.solve(x.half().float(), y)", **XY), against).ok


SYSTEMS = ("return torch.linalg.solve(x, y)", "torch.randn(8, 64, 64), torch.randn(8, 64, 4)")
# Exact for a matrix one rounding away by norm. Unlike QR's, its error is the same on every CPU.
STABLE_BY_NORM = """
signs = (torch.arange(x.numel()).view(x.shape) ** 2 % 1009 % 2) * 2 - 1
near = x.double() + signs * 2**-23 * x.double().square().mean((1, 2), keepdim=True).sqrt()
return torch.linalg.solve(near, y.double()).float()
"""


@pytest.mark.parametrize("seed", ["0", "18"])
def test_rows_that_kbench_scaled_apart_fail_no_method_that_is_stable_by_norm(seed):
    verdict = judge(solution(STABLE_BY_NORM, **XY), problem(*SYSTEMS, **XY), seed=seed)
    (case,) = (case for case in verdict.cases if case.name == "a scale per row")
    assert verdict.ok and case.outputs[0].l2_error > 3e-3


@pytest.mark.parametrize("seed", ["1", "29", "114", "282"])
def test_nearly_singular_draws_fail_no_solution_by_qr(seed):
    assert judge(solution(BY_QR, **XY), problem(*SYSTEMS, **XY), seed=seed).ok


def test_a_reference_that_is_exact_by_luck_fails_no_stable_method():
    inputs = "torch.randn(32, 32).svd().U * torch.logspace(0, -5, 32) @ torch.randn(32, 32).svd().U"
    nearly_exact = "return torch.linalg.solve(x.double(), y.double()).to(x.dtype) * (1 + 8 * EPS)"
    against = problem(
        nearly_exact.replace("EPS", "torch.finfo(x.dtype).eps"),
        f"{inputs}, torch.randn(32, 9)",
        **XY,
    )
    verdict = judge(
        solution("return torch.linalg.solve(x.flip(1), y).flip(0)", **XY), against, stock_only=True
    )
    assert verdict.ok and verdict.cases[0].outputs[0].l2_limit > 1e-4


def test_a_verdict_is_the_same_whatever_was_judged_before():
    def limits(against, *seeds):
        source = solution("return x.var(1, correction=0)")
        verdicts = [judge(source, against, seed=seed, card=0) for seed in seeds]
        return [(case.name, case.result, case.outputs) for case in verdicts[-1].cases]

    against = problem(
        "return (x * x).mean(1) - x.mean(1) ** 2", "torch.randn(512, 99) + 99 * torch.rand(1)"
    )
    renamed = against.model_copy(update={"name": "prepared apart"})
    assert limits(against, "1", "2", "3", "last") == limits(renamed, "last")


def with_tolerance(against, **tolerance):
    return against.model_copy(
        update={"spec": Spec(schema_version=1, tolerance=Tolerance(**tolerance))}
    )


def test_a_stated_tolerance_decides_and_kbenchs_limits_then_warn():
    against = with_tolerance(problem(), rtol=0.05, matching=0.9)
    verdict = judge(solution("y = x.relu() * 1.01\ny[0] = 7\nreturn y"), against)
    assert verdict.ok and "beyond_limits" in codes(verdict)
    assert "90.00% must match" in judge(solution("return x.relu() * 1.1"), against).summary
    assert "lets zeros pass" in judge(against=with_tolerance(problem(), atol=9)).audit[0]


CHECKER = """
def check_outputs(inputs, expected, actual):
    assert torch.allclose(actual.abs(), expected.abs(), atol=1e-3), "not the same up to signs"
"""


def test_a_checker_decides():
    against = problem("return x.tanh()", prelude=CHECKER)
    assert judge(solution("return -x.tanh()"), against).ok
    assert "not the same up to signs" in judge(solution("return x * 1"), against).summary
    assert (
        "a bfloat16 number"
        in judge(solution("return x.tanh().bfloat16().float()"), against).summary
    )
    lax = problem(prelude="def check_outputs(*_): return True")
    assert "checker lets zeros pass" in " ".join(client.audit(lax, Options(device="cpu")))
    with pytest.raises(errors.ProblemError, match="refuses the reference's own"):
        judge(against=problem(prelude="def check_outputs(*_): return False"))


STORE = """
def store_behind(x):
    if x.is_cuda:
        from cuda.bindings import driver
        driver.cuMemsetD8(x.data_ptr() + x.nbytes, 0, 8)
    else:
        __import__("ctypes").memset(x.data_ptr() + x.nbytes, 0, 8)
"""


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("victim", "said"), [("y", "2 elements past the end"), ("x", "outside its input 0")]
)
def test_a_store_past_the_end_is_caught(victim, said, device):
    forward = f"y = torch.empty_like(x).copy_(x.relu())\nstore_behind({victim})\nreturn y"
    verdict = judge(
        solution(forward, prelude=STORE), problem(inputs="torch.randn(1003)"), device=device
    )
    assert (verdict.status, verdict.feedback[0].code) == ("incorrect", "out_of_bounds")
    assert said in verdict.summary


def test_a_solution_that_cannot_run_with_guard_bands_passes():
    forward = "y = torch.empty_like(x)\nassert y.untyped_storage().nbytes() == y.nbytes\n"
    verdict = judge(solution(forward + "return y.copy_(x.relu())"))
    assert verdict.ok and "guard bands" in verdict.cases[0].note


SPLIT = "high = x.half().float()\nx = high + (x - high).half().float()\n"


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("reference", "forward", "options", "lowered"),
    [
        ("", "x = x.half().float()\n", {}, True),
        ("", "x = (x.view(torch.int32) + 4096 & -8192).view(torch.float32)\n", {}, True),
        ("", SPLIT, {}, False),
        ("", "x = x.half().float()\n", {"precision": "tf32"}, False),
        ("x = x.half().float()\n", "x = x.half().float()\n", {}, False),
    ],
)
def test_lower_precision_behind_a_sum(reference, forward, options, lowered, device):
    total, parts = (
        "return self.dense(x).sigmoid().sum(1)",
        {"init": "self.dense = nn.Linear(512, 512)"},
    )
    against = problem(reference + total, "torch.rand(64, 512)", **parts)
    verdict = judge(solution(forward + total, **parts), against, device=device, **options)
    assert verdict.ok and ("lower_precision" in codes(verdict)) == lowered


INNER = "self.first, self.second = nn.Linear(64, 512), nn.Linear(512, 512)"
PACKED = "self.packed = nn.Buffer(self.second.weight.detach().half(), persistent=False)"
IN_HALF = "h.half().float() @ {}.float().T + self.second.bias"


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("init", "product", "lowered"),
    [
        ("", IN_HALF.format("self.second.weight.half()"), True),
        (PACKED, IN_HALF.format("self.packed"), True),
        ("", "h @ self.second.weight.bfloat16().float().T + self.second.bias", True),
        ("", "self.second(h) + 1e-5", False),
    ],
)
def test_lower_precision_in_an_inner_layer(init, product, lowered, device):
    forward = "h = self.first(x).relu()\nreturn ({}).sigmoid().sum(1)"
    against = problem(forward.format("self.second(h)"), "torch.rand(64, 64)", init=INNER)
    source = solution(forward.format(product), init=f"{INNER}\n{init}")
    verdict = judge(source, against, device=device, mode="full")
    assert verdict.ok and ("weight `second.weight` rounded" in words(verdict)) == lowered


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("total", ["mean(1)", "diagonal().view(-1, 64).mean(1)"])
@pytest.mark.parametrize(
    ("product", "said"),
    [
        ("(r := h.half().float()) @ r.T", "in float16"),
        ("(r := h.half().float() + (h - h.half()).half()) @ r.T", None),
        ("h @ h.T * (1 + 3e-6 * torch.randn(256, 1, device=h.device))", None),
        ("h @ h.T * 1.00001", None),
    ],
)
def test_lower_precision_in_a_product_of_two_computed_values(product, said, total, device):
    forward = "h = self.dense(x).abs()\nreturn ({})." + total
    parts = {"init": "self.dense = nn.Linear(512, 512)"}
    against = problem(forward.format("h @ h.T"), "torch.rand(256, 512)", **parts)
    verdict = judge(solution(forward.format(product), **parts), against, device=device)
    assert verdict.ok and ("lower_precision" in codes(verdict)) == bool(said)
    assert not said or (said in words(verdict) and "product number 2" in words(verdict))


def test_lower_precision_in_a_buffer_that_no_nudge_reaches():
    parts = {"init": "self.table = nn.Buffer(torch.rand(99, 512))"}
    against = problem("return self.table[x].sum(1)", "torch.randint(99, (64,))", **parts)
    verdict = judge(solution("return self.table.half()[x].float().sum(1)", **parts), against)
    assert verdict.ok and "weight `table` rounded" in words(verdict)


def test_lower_precision_in_one_of_two_inputs():
    total, inputs = (
        "return (x @ {} / 512).sigmoid().sum(1)",
        "torch.rand(64, 512), torch.rand(512, 999)",
    )
    against = problem(total.format("y"), inputs, **XY)
    verdict = judge(solution(total.format("y.half().float()"), **XY), against)
    assert verdict.ok and "input 1 rounded" in words(verdict)


@pytest.mark.parametrize("view", [torch.clone, torch.t, lambda x: x[:1].expand(9, -1)])
def test_a_large_input_moves_within_its_step_without_a_copy(view, monkeypatch):
    x = view(torch.tensor([0, torch.inf, *torch.linspace(-3, 3, 61)]).view(9, 7))
    inputs, before = Inputs(None, "", [x], (), False), x.clone()
    (copied,) = precision._with_inputs(inputs, [0], 0.45).tensors
    assert torch.equal(x, before) and not torch.equal(copied, x)
    assert torch.equal(copied.half(), precision._with_inputs(inputs, [0], 0.05).tensors[0].half())
    monkeypatch.setattr(precision, "_COPIED_BYTES", 0)
    monkeypatch.setattr(compare, "PIECE", 4)
    assert precision._with_inputs(inputs, [0], 0.45).tensors[0] is x and torch.equal(x, copied)


def test_a_weight_that_cancels_is_not_taken_for_a_rounded_one():
    parts = {"init": "self.dense = nn.Linear(64, 64)"}
    against = problem("return (self.dense(x) * 9 + x) - self.dense(x) * 9", **parts)
    verdict = judge(solution("return x.clone()", **parts), against)
    assert verdict.ok and "lower_precision" not in codes(verdict)


def test_a_long_float32_sum_is_not_taken_for_lower_precision():
    serial = "return torch.from_numpy(x.numpy().cumsum(1, dtype='float32')[:, -1].copy())"
    verdict = judge(solution(serial), problem("return x.sum(1)", "torch.rand(32, 100000)"))
    assert verdict.ok and "lower_precision" not in codes(verdict)


def test_a_precision_casts_plain_attributes_but_no_workspace():
    init = "self.table = torch.randn(64, 64)"
    own = f"{init}\nself.work = torch.zeros(1, dtype=torch.float32)"
    source = solution("assert self.work.dtype == torch.float32\nreturn x @ self.table", init=own)
    assert judge(source, problem("return x @ self.table", init=init), precision="bf16").ok


def test_an_output_of_nan_has_no_error_of_zero():
    (output,) = judge(solution("return x * torch.nan")).cases[0].outputs
    assert (output.l2_error, output.element_error, output.non_finite) == (None, None, 2048)


def test_an_exception_names_its_case_and_what_kbench_changed():
    verdict = judge(solution("assert x.abs().max() < 9\nreturn x.relu()"))
    failed = [case.name for case in verdict.cases if case.result == "failed"]
    assert (verdict.status, failed) == ("runtime_error", ["large values"])
    assert "multiplied its random draws by 16" in verdict.summary


def test_an_exception_after_a_swallowed_build_error_is_its_own():
    prelude = """
    from torch.utils.cpp_extension import load_inline
    try:
        load_inline("broken", "int f() { return nothing; }", functions=["f"])
    except RuntimeError:
        pass
    """
    verdict = judge(solution("return 1 / 0", prelude=prelude))
    assert verdict.status == "runtime_error" and "went on without it" in words(verdict)


def test_a_fault_of_the_workers_own_code_is_not_the_solutions():
    prelude = "import pickle\ndel pickle.loads"
    with pytest.raises(errors.WorkerError, match="loads"):
        judge(solution(prelude=prelude))


def test_shapes_may_set_the_constructors_arguments_and_inputs_may_have_names():
    parts = {"forward": "return self.dense(x) * y", **XY}
    sized = lambda name: module(name, init="self.dense = nn.Linear(width, 4)", **parts).replace(  # noqa: E731
        "__init__(self)", "__init__(self, width)"
    )
    functions = "def get_inputs(n): return {'y': 2, 'x': torch.randn(3, n)}\n"
    functions += "def get_init_inputs(n): return [n]"
    shapes = [{"name": str(n), "args": {"n": n}, "init": {"n": n}} for n in (5, 9)]
    against = Problem(
        name="sized", source=sized("Model") + functions, spec=Spec(schema_version=1, timed=shapes)
    )
    verdict = judge(sized("ModelNew"), against, mode="full")
    assert [timing.shape for timing in verdict.timings] == ["5", "9"]


def test_a_problem_is_sized_by_its_largest_shape_whatever_its_seed():
    sizes = [{"m": 8, "n": 8, "seed": 999}, {"m": 64, "n": 4, "seed": 1}, {"m": 2, "n": 99}]
    spec = Spec(schema_version=1, timed=[{"name": str(s["m"]), "args": s} for s in sizes])
    assert max(spec.timed, key=plan.guess_size).name == "64"


def test_a_shape_that_is_smaller_on_the_cpu_is_named_by_its_real_sizes():
    shape = {"name": "8192x4096", "args": {"rows": 8192}, "cpu": {"rows": 64}}
    (timed,) = Spec(schema_version=1, timed=[shape]).timed
    assert (timed.label("cuda"), timed.label("cpu")) == ("8192x4096", "8192x4096 with rows=64")


@pytest.mark.parametrize("count", [16, 6000, 300_000])
def test_the_outliers_of_any_draw_make_exp_overflow(count):
    for seed in range(50):
        torch.manual_seed(seed)
        assert (
            wider.CHANGES["outliers"](torch.randn(count).index_fill(0, torch.tensor(3), 0.7))
            .exp()
            .isinf()
            .any()
        )


def test_an_answer_that_goes_stale_is_not_taken_for_lower_precision():
    forward = "self.calls += 1\nif self.calls <= 8:\n    self.last = x.tanh()\nreturn self.last"
    verdict = judge(solution(forward, init="self.calls = 0"), problem("return x.tanh()"))
    assert verdict.status == "incorrect" and "lower_precision" not in codes(verdict)


@pytest.mark.gpu
def test_the_profile_of_each_shape_holds_the_solutions_kernels_alone():
    functions = "def get_inputs(n):\n    return [torch.randn(n)]\nget_init_inputs = list\n"
    shapes = [{"name": str(n), "args": {"n": n}} for n in (64, 128, 256)]
    source = module("Model", "return x.relu()") + functions
    against = Problem(name="sizes", source=source, spec=Spec(schema_version=1, timed=shapes))
    verdict = judge(solution(), against, device="cuda", mode="full")
    assert [kernel.launches for kernel in verdict.kernels] == [1]
