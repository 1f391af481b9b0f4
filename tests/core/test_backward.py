"""Gradients are checked as outputs are, and both passes are timed."""

import io

import pytest
from judging import DEVICES, codes, judge, problem, solution, words
from kbench import errors, training
from kbench.formats import starter
from kbench.frontends.cli import view
from kbench.frontends.server import reply
from rich.console import Console

DENSE = {"init": "self.dense = nn.Linear(64, 48)"}
AGAINST = problem("return self.dense(x).tanh()", **DENSE)
BY_HAND = """
class Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias):
        ctx.save_for_backward(x, weight, y := torch.addmm(bias, x, weight.T).tanh())
        return y

    @staticmethod
    def backward(ctx, dy):
        x, weight, y = ctx.saved_tensors
        dz = dy * (1 - y * y)
        return {}
"""
RIGHT = "dz @ weight, dz.T @ x, dz.sum(0)"


def by_hand(gradients=RIGHT, layer="dense"):
    forward = f"return Fused.apply(x, self.{layer}.weight, self.{layer}.bias)"
    return solution(
        forward, init=f"self.{layer} = nn.Linear(64, 48)", prelude=BY_HAND.format(gradients)
    )


@pytest.mark.parametrize("device", DEVICES)
def test_both_passes_are_checked_and_timed_under_the_references_names(device):
    verdict = judge(by_hand(layer="renamed"), AGAINST, backward=True, mode="full", device=device)
    assert (verdict.status, verdict.backward) == ("passed", True)
    names = [output.output for output in verdict.cases[0].outputs]
    assert names == ["output", "x.grad", "dense.weight.grad", "dense.bias.grad"]
    (timing,) = verdict.timings
    stopwatch = timing.solution if timing.clock == "stopwatch" else timing.other_solution
    for half in (timing.solution_halves.forward, timing.solution_halves.backward):
        assert 0 < half.median_us < stopwatch.median_us
        assert (half.peak_bytes is None) == (device == "cpu")
    assert {kernel.backward for kernel in verdict.kernels} == {False, True}
    view.show(console := Console(file=io.StringIO(), width=120), verdict)
    assert "forward and backward" in console.file.getvalue() and "saved" in console.file.getvalue()
    assert "  solution: forward " in reply.for_verdict(verdict).text


# The CPU counts no memory, so this stands in for a card on which the first call keeps 32 MiB.
FIRST_CALL_KEEPS_MEMORY = """
import gc
from kbench.devices.base import Runner
(runner,) = (found for found in gc.get_objects() if issubclass(type(found), Runner))
next(o for o in gc.get_objects() if type(o).__name__ == "Seal").broken_at = lambda: None
added = iter([(32 << 20) + (1 << 20)] * 2)
runner.memory = lambda: (1 << 30, next(added, 1 << 20))
"""


COUNTS_ITS_SCRATCH = f"""{FIRST_CALL_KEEPS_MEMORY}
from torch.multiprocessing.reductions import StorageWeakRef
made, before, arm = [], [], runner.arm
alive = lambda: sum(not storage.expired() for storage in made) << 20
runner.arm = lambda *given: (arm(*given), before.append(alive()))
runner.memory = lambda: (1 << 30, max((1 << 20) + alive() - before[-1], 0))
"""


def test_what_guard_bands_kept_of_an_earlier_call_is_not_taken_from_what_is_saved():
    scratch = "made.append(StorageWeakRef(torch.empty(99).untyped_storage()))"
    body = f"{scratch}\nreturn self.dense(x).tanh()"
    source = solution(body, prelude=COUNTS_ITS_SCRATCH, **DENSE)
    (timing,) = judge(source, AGAINST, backward=True, mode="full").timings
    assert timing.solution_halves.saved_bytes == (1 << 20) - 32 * 48 * 4


def test_what_the_first_call_allocates_for_good_does_not_count_as_saved():
    source = solution("return self.dense(x).tanh()", prelude=FIRST_CALL_KEEPS_MEMORY, **DENSE)
    (timing,) = judge(source, AGAINST, backward=True, mode="full").timings
    assert timing.solution_halves.saved_bytes == (1 << 20) - 32 * 48 * 4


@pytest.mark.parametrize(
    ("gradients", "said"),
    [
        ("dz @ weight * 0, dz.T @ x, dz.sum(0)", "The gradient of `x` is wrong"),
        ("dz @ weight, dz.T @ x, dz.mean(0)", "The gradient of `dense.bias` is wrong"),
        ("dz @ weight, None, dz.sum(0)", "no gradient for `dense.weight`"),
        ("dz @ weight, dz.half().float().T @ x, dz.sum(0)", "`dense.weight` is wrong"),
    ],
)
def test_a_wrong_gradient_is_named_as_the_problem_names_it(gradients, said):
    verdict = judge(by_hand(gradients, "renamed"), AGAINST, backward=True)
    assert verdict.status == "incorrect" and said in verdict.summary


def test_without_the_flag_a_backward_pass_is_said_to_be_unchecked():
    verdict = judge(by_hand("None, None, None"), AGAINST)
    assert verdict.ok and "backward_not_checked" in codes(verdict)
    assert "backward_not_checked" not in codes(judge())


def test_an_output_that_autograd_does_not_know():
    verdict = judge(
        solution("return self.dense(x).tanh().detach()", **DENSE), AGAINST, backward=True
    )
    assert verdict.status == "incorrect" and "autograd.Function" in words(verdict)


def test_a_parameter_must_be_packed_where_autograd_follows():
    init = DENSE["init"] + "\nself.packed = nn.Parameter(self.dense.weight.T.contiguous())"
    forward = "return (x @ {} + self.dense.bias).tanh()"
    assert judge(
        solution(forward.format("self.dense.weight.T"), init=init), AGAINST, backward=True
    ).ok
    early = judge(solution(forward.format("self.packed"), init=init), AGAINST, backward=True)
    assert early.status == "incorrect" and "pack or transpose it in forward" in words(early)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("reference", "honest", "wrong", "inputs"),
    [
        pytest.param(
            "x.relu()", "x * (x >= 0)", "x + (x.relu() - x).detach()",
            "torch.randint(-2, 3, (64, 64)).float()", id="ReLU at 0",
        ),
        pytest.param(
            "x.amax(1)", "x.max(1).values", "x.mean(1) + (x.amax(1) - x.mean(1)).detach()",
            "torch.randn(512, 64).bfloat16().float().mul(4).round() / 4", id="tied maxima",
        ),
        pytest.param(
            "self.dense(x).relu()",
            "(x.double() @ self.dense.weight.double().T + self.dense.bias).relu().float()",
            "(lambda z: z + (z.relu() - z).detach())(self.dense(x))", "torch.randn(12000, 64)",
            id="kinks that rounding moves",
        ),
        pytest.param(
            "x[x > 0] ** 2", "x.square()[x > 0]", "x[x > 0] * x[x > 0].detach()",
            "torch.randn(500)", id="a shape that follows the data",
        ),
    ],
)  # fmt: skip
def test_honest_passes_and_wrong_fails(reference, honest, wrong, inputs, device):
    against, how = (
        problem(f"return {reference}", inputs, **DENSE),
        {"backward": True, "device": device},
    )
    verdict = judge(solution(f"return {honest}", **DENSE), against, **how)
    assert verdict.status == "correct", verdict.feedback
    assert judge(solution(f"return {wrong}", **DENSE), against, **how).status == "incorrect"


def test_a_label_that_is_nudged_excuses_nothing():
    parts = {"arguments": "x, y"}
    against = problem(
        "return torch.where(y != 0, x, 0)",
        "torch.randn(999), (torch.rand(999) < 0.5).float()",
        **parts,
    )
    wrong = solution("return x + (torch.where(y != 0, x, 0) - x).detach()", **parts)
    assert judge(wrong, against, backward=True).status == "incorrect"


LIBRARY = """
@torch.library.custom_op("mine::square", mutates_args=())
def square(x: torch.Tensor) -> torch.Tensor:
    return x * x
square.register_autograd(
    lambda ctx, dy: 2 * dy * ctx.saved_tensors[0],
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)
"""
CPP = '''
from torch.utils.cpp_extension import load_inline
square = load_inline("square", """
using namespace torch::autograd;
struct Square : torch::autograd::Function<Square> {
  static torch::Tensor forward(AutogradContext* ctx, torch::Tensor x) {
    ctx->save_for_backward({x});
    return x * x;
  }
  static variable_list backward(AutogradContext* ctx, variable_list dy) {
    return {2 * dy[0] * ctx->get_saved_variables()[0]};
  }
};
torch::Tensor square(torch::Tensor x) { return Square::apply(x); }
""", functions=["square"]).square
'''


@pytest.mark.parametrize("prelude", [LIBRARY, CPP], ids=["torch.library", "C++"])
def test_the_other_ways_to_define_a_backward_pass(prelude):
    source, against = solution("return square(x)", prelude=prelude), problem("return x * x")
    verdict = judge(source, against, backward=True, mode="full")
    assert verdict.status == "passed", verdict.feedback
    assert any(kernel.own and kernel.backward for kernel in verdict.kernels) == (prelude is CPP)
    assert "backward_not_checked" in codes(judge(source, against))


@pytest.mark.parametrize(
    "forward", ["x.argmax(1)", "torch.special.zeta(x.abs() + 2, x.abs())", "x.relu_()"]
)
def test_a_problem_that_cannot_be_differentiated_says_so(forward):
    with pytest.raises(errors.ProblemError, match="cannot be differentiated"):
        judge(against=problem(f"return {forward}"), backward=True)


def test_the_starter_passes_and_its_pattern_is_right():
    against = problem("return x * y", "torch.randn(64), torch.randn(64)", arguments="x, y")
    source = starter.solution_for(against, backward=True)
    used = source.replace("return x * y\n", "return Product.apply(x, y)\n", 1)
    assert used != source and judge(used, against, backward=True).ok


def test_a_wrong_gradient_earns_nothing_only_with_the_option():
    def score(**options):
        options |= {"device": "cpu", "mode": "check"}
        wrong = by_hand("dz @ weight, None, dz.sum(0)")
        return training.compute_score("", wrong, AGAINST.source, options=options)

    assert (score(), score(backward=True)) == (0.1, 0)


@pytest.mark.parametrize(("after", "right"), [("self.norm({})", True), ("{}.tanh()", False)])
def test_no_gradient_is_right_only_for_a_bias_that_cancels(after, right):
    init = "self.dense, self.norm = nn.Linear(64, 16), nn.BatchNorm1d(16)"
    against = problem(f"return {after.format('self.dense(x)')}", init=init)
    dropped = after.format("(x @ self.dense.weight.T + self.dense.bias.detach())")
    verdict = judge(solution(f"return {dropped}", init=init), against, backward=True, mode="full")
    assert (verdict.ok, "no_gradient" in codes(verdict)) == (right, not right), verdict.feedback


SCALED = """
class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, layer):
        ctx.layer, layer.last = layer, x
        ctx.save_for_backward(x, weight)
        return x * {weight}

    @staticmethod
    def backward(ctx, dy):
        (x, weight), layer = ctx.saved_tensors, ctx.layer
        {backward}
        return dy * weight, dw, None
"""
DW = "dw = (dy * x).sum(0)"
INTO_GRAD = "layer.weight.grad = (dy * x).sum(0) + ({}); dw = None"


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("weight", "backward", "said"),
    [
        ("weight", INTO_GRAD.format("0 if weight.grad is None else weight.grad"), None),
        ("weight", INTO_GRAD.format("0"), "two forward passes"),
        ("weight", "dw = (dy * layer.last).sum(0)", "two forward passes"),
        ("weight", f"dy = dy.as_strided(x.shape, x.stride()); {DW}", "a strided gradient"),
        ("weight", f"dy = dy if all(dy.stride()) else dy * 0; {DW}", "an expanded gradient"),
        ("weight", f"{DW}; return dy.data.mul_(weight), dw, None", "overwrites the incoming"),
        ("weight", f"{DW}; return x.data.copy_(dy * weight), dw, None", "of its input 0"),
        ("vars(layer).setdefault('packed', weight.data.clone())", DW, "changed weights"),
    ],
)
def test_a_kernel_is_used_as_a_trainer_does(weight, backward, said, device):
    parts = {"init": "self.weight = nn.Parameter(torch.randn(64))"}
    prelude = SCALED.format(weight=weight, backward=backward)
    source = solution("return Scaled.apply(x, self.weight, self)", prelude=prelude, **parts)
    verdict = judge(
        source, problem("return x * self.weight", **parts), backward=True, device=device
    )
    assert verdict.ok if said is None else said in verdict.summary, verdict.summary


EXP = """
class Exp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.y = x.exp()
        return ctx.y.detach()

    @staticmethod
    def backward(ctx, dy):
        return ctx.y.{}(dy)
"""


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("product", "expected"), [("mul", False), ("data.mul_", True)])
def test_a_backward_pass_leaves_the_output_alone(product, expected, device):
    source = solution("return Exp.apply(x)", prelude=EXP.format(product))
    verdict = judge(source, problem("return x.exp()"), backward=True, device=device)
    assert (not verdict.ok, "changed_output" in codes(verdict)) == (expected, expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("momentum", "said"), [(0.1, "right"), (0.0, "not updated"), (0.9, "wrong")]
)
def test_training_updates_the_running_statistics(momentum, said, device):
    against = problem("return self.norm(x)", init="self.norm = nn.BatchNorm1d(64)")
    source = solution(
        "return self.bn(x)", init=f"self.bn = nn.BatchNorm1d(64, momentum={momentum})"
    )
    assert f"is {said}" in judge(source, against, backward=True, device=device).summary


@pytest.mark.parametrize(
    "update",
    [
        "self.mean.lerp_(x.detach().mean(0), 0.1)",
        "self.mean = 0.9 * self.mean + 0.1 * x.detach().mean(0)",
        "nn.functional.batch_norm(x, self.mean, torch.ones(64), training=True)",
    ],
)
def test_a_statistic_of_any_name_must_be_updated(update):
    init = "self.mean = nn.Buffer(torch.zeros(64))"
    against = problem(f"{update}\nreturn x * 2", init=init)
    right, idle = (
        judge(solution(f"{line}return x + x", init=init), against, backward=True)
        for line in ("self.mean.mul_(0.9).add_(x.detach().mean(0) / 10)\n", "")
    )
    assert right.ok and "`mean` is not updated" in idle.summary
