"""Honest answers whose numbers differ for a reason must pass; their wrong neighbours must not."""

import pytest
import torch
from judging import judge, problem, solution
from kbench.numerics.decision import decide
from kbench.numerics.rule import Rule
from kbench.schema.problem import Tolerance
from kbench.worker import variants
from kbench.worker.outputs import flatten
from numerics.deciding import DENSE, decisions, failed_case
from torch import nn

OTHER_ORDER = "(x.double() @ self.dense.weight.double().t() + self.dense.bias).float()"
SCORES = "(x.float() @ y.float().mT / 8)"
NEIGHBOURS = pytest.mark.parametrize(
    ("reference", "honest", "wrong", "inputs"),
    [
        pytest.param(
            "(self.dense(x) > 0).float()", f"({OTHER_ORDER} > 0).float()",
            "(self.dense(x) > 0.01).float()", "torch.randn(512, 512), 0", id="a step",
        ),
        pytest.param(
            "self.dense(x).argsort(dim=1)", f"{OTHER_ORDER}.argsort(dim=1)",
            "self.dense(x).half().argsort(dim=1)", "torch.randn(256, 512), 0", id="near ties",
        ),
        pytest.param(
            "(x - x.mean(dim=1, keepdim=True)).mean(dim=1)", "torch.zeros_like(x[:, 0])",
            "x.mean(dim=1)", "torch.randn(512, 100), 0", id="noise around zero",
        ),
        pytest.param(
            "(x * x).mean(1) - x.mean(1) ** 2", "x.var(1, correction=0)",
            "x.var(1, correction=0) * 1.1", "torch.randn(512, 1000) + 100, 0", id="cancellation",
        ),
        pytest.param(
            "x.sum(1)", "x.flip(1).cumsum(1)[:, -1]", "x[:, 1:].sum(1)",
            "torch.randn(1, 4096), 0", id="one signed sum",
        ),
        pytest.param(
            "x.masked_fill(x < 0, torch.finfo(x.dtype).min)",
            "torch.where(x < 0, torch.finfo(x.dtype).min, x)",
            "torch.where(x < 0, torch.finfo(x.dtype).min, 2 * x)", "torch.randn(64, 64), 0",
            id="a huge mask",
        ),
        pytest.param(
            "torch.fft.rfft(x)", "torch.fft.fft(x)[:, :33]", "torch.fft.rfft(x).conj()",
            "torch.randn(8, 64), 0", id="complex",
        ),
        pytest.param(
            "x * (y[0] ** 2 + y[1] ** 2)", "x * 1", "x.clamp(-6, 6)",
            "torch.randn(64, 8), (lambda t: torch.stack([t.cos(), t.sin()]))(torch.arange(8) / 3)",
            id="a table of cosines and sines",
        ),
        pytest.param(
            "torch.linalg.solve(x, y)", "torch.cholesky_solve(y, torch.linalg.cholesky(x))",
            "y / x.diagonal()[:, None]",
            "(lambda m: m @ m.T + torch.eye(9))(torch.rand(9, 9)), torch.randn(9, 40)",
            id="positive definite",
        ),
        pytest.param(
            "x.topk(9).indices",
            "299 - x.flip(1).sort(descending=True, stable=True)[1][:, :9]",
            "x.topk(1).indices.expand(-1, 9)", "torch.randint(20, (64, 300)).float(), 0", id="ties",
        ),
        pytest.param(
            "x.argmax(1)", "299 - x.flip(1).argmax(1)", "x[:, :-1].argmax(1)",
            "torch.randn(30000, 300).bfloat16(), 0", id="accidental ties of a maximum",
        ),
        pytest.param(
            "x.min(dim=0)[1]", "x.argmin(0)", "63 - x.flip(0).argmin(0)",
            "(torch.rand(64, 99) < 0.9).float(), 0", id="the first of a mask",
        ),
        pytest.param(
            "x.median(1)[1]", "(x == x.median(1, True)[0]).byte().argmax(1)", "x.argmin(1)",
            "torch.randint(9, (64, 33)).float(), 0", id="ties of a median",
        ),
        pytest.param(
            "x.kthvalue(5, 0)[1]", "32 - x.flip(0).sort(dim=0, stable=True)[1][4]",
            "x.kthvalue(9, 0)[1]", "torch.randint(9, (33, 64)), 0", id="ties of the kth value",
        ),
        pytest.param(
            "tuple(x.topk(8, sorted=False))", "[z.flip(1) for z in x.topk(8)]",
            "x.topk(8)[0], x.topk(8)[1].flip(1)", "torch.randn(64, 300), 0", id="any order",
        ),
        *(
            pytest.param(
                "(x.relu() * y).amax(1)", f"x.relu().{extreme}(1) * y[:, 0]", "(x * y).mean(1)",
                f"torch.rand(64, 9), {scale}", id=scale,
            )
            for extreme, scale in [
                ("amax", "torch.rand(64, 1) + 0.5"),
                ("amax", "torch.empty(64, 1).uniform_(0.5, 2)"),
                ("amin", "-torch.rand(64, 1)"),
            ]
        ),
        pytest.param(
            "x.softmax(1)", "(x - x.logsumexp(1, True)).exp()", "x.exp() / x.exp().sum(1, True)",
            "torch.rand(64, 99) * 2 - 1, 0", id="a uniform draw about zero",
        ),
        pytest.param(
            "y.gather(1, x.topk(2).indices).sum(1)",
            "y.gather(1, x.sort(descending=True, stable=True)[1][:, :2]).sum(1)",
            "y.gather(1, x.topk(3).indices[:, 1:]).sum(1)",
            "torch.randn(999, 64).bfloat16(), torch.randn(999, 64)", id="ties that route",
        ),
        pytest.param(
            "(x / 6).round().char()", "(x * (1 / 6) * 1.0000001).round().char()", "(x / 6).char()",
            "torch.randint(-99, 99, (64, 64)).float(), 0", id="rounding edges",
        ),
        pytest.param(
            "x @ x.mT", "(x.double() @ x.double().mT).float()",
            "(x @ x.mT) * (x.abs().amax((1, 2), True) > 0.1)",
            "torch.randn(8, 4, 64) * torch.tensor([1, 1e-3] * 4)[:, None, None], 0",
            id="small members",
        ),
        *(
            pytest.param(
                reference, honest, f"({honest}) * (torch.arange(8, device=x.device) != 3)",
                f"(torch.randn(8, 999) * torch.tensor([1, 1e-3] * 4)[:, None]){form}, 0", id=name,
            )
            for name, reference, honest, form in [
                ("one number for each member", "x.var(1)", "x.std(1) ** 2", ""),
                ("likewise in 16 bits", "x.amax(1)", "-(-x).amin(1)", ".bfloat16()"),
                ("members as columns", "x.tanh()", "x.float().tanh().half()", ".t().half()"),
            ]
        ),
        pytest.param(
            "x * (1 - 1e-6) - 3e-5 * y", "x - (x / 30 + y) * 3e-5", "x * 1",
            "torch.randn(64, 99), torch.randn(64, 99)", id="a small step that is returned",
        ),
        pytest.param(
            "x.argsort(axis=0)", "x.t().argsort(dim=1).t()", "x.argsort(dim=1)",
            "torch.randn(64, 64), 0", id="a sort along another axis",
        ),
        pytest.param(
            "x.scatter(1, y, x.tanh())", "x.scatter(1, y.flip(1), x.tanh().flip(1))",
            "x.scatter(1, y, 0.0).scatter_add(1, y, x.tanh())",
            "torch.randn(16, 99), torch.randint(99, (16, 99))", id="any winner of a scatter",
        ),
        pytest.param(
            "x.put(y, x[0].tanh())", "x.put(y.flip(0), x[0].tanh().flip(0))",
            "x.put(y, x[0].tanh(), True)", "torch.randn(2, 99), torch.randint(198, (99,))",
            id="any winner of a put",
        ),
        pytest.param(
            "x.index_copy(0, y, x[:99] * 2)",
            "x.index_copy(0, y.roll(33), x[:99].roll(33, 0) * 2)", "x.index_add(0, y, x[:99] * 2)",
            "torch.randn(999, 8), torch.randint(999, (99,))", id="a winner in the middle",
        ),
        *(
            pytest.param(
                f"{SCORES}.logsumexp(-1)",
                "((x.float() * 0.1237).bfloat16().float() @ y.float().mT / 0.9896).logsumexp(-1)",
                f"{SCORES}[..., 1:].logsumexp(-1)",
                f"torch.randn(8, 16, 64).bfloat16(), torch.randn(8, {keys}, 64).bfloat16()",
                id=f"a float32 result of 16-bit inputs, over {keys} keys",
            )
            for keys in (16, 256)  # Few raise the honest error, and many lower the wrong one.
        ),
        pytest.param(
            "x.cumprod(1)", "x.double().cumprod(1).float()",
            "x.cumprod(1) * (torch.arange(999, device=x.device) < 32)", "torch.rand(64, 999), 0",
            id="a product's small tail",
        ),
        pytest.param(
            "x.sigmoid() * y", "(0.5 + 0.5 * (x / 2).tanh()) * y", "x.sigmoid() * y.abs()",
            "torch.randn(64, 999) * 20, torch.randn(64, 999)", id="a tail that 1 absorbs",
        ),
    ],
)  # fmt: skip


@NEIGHBOURS
def test_honest_passes_and_wrong_fails(reference, honest, wrong, inputs):
    assert failed_case(reference, honest, inputs) is None
    assert failed_case(reference, wrong, inputs)


@pytest.mark.gpu
@NEIGHBOURS
def test_the_judge_decides_alike_on_a_card(reference, honest, wrong, inputs):
    parts = {"arguments": "x, y", "init": DENSE if "self.dense" in reference else ""}
    against = problem(f"return {reference}", inputs, **parts)
    right, other = (
        judge(solution(f"return {answer}", **parts), against, device="cuda")
        for answer in (honest, wrong)
    )
    assert (right.status, other.status) == ("correct", "incorrect"), right.feedback


@pytest.mark.parametrize(
    ("rows", "width", "draws"), [(1 << 19, 24, 1), (1 << 19, 32, 1), (128, 32, 60)]
)
def test_rounding_is_excused_in_every_row_that_cancels(rows, width, draws):
    """As in linear attention that forgets at once, with its normalised keys kept in bfloat16.
    Among few rows, the share of those that cancel varies widely."""
    form = "(({}[..., :16] * {}[..., :16]).sum(-1, True) * y[..., 16:]).bfloat16()"
    exact = [f"nn.functional.normalize({x}.float(), dim=-1)" for x in "xy"]
    rounded = [f"{x}.bfloat16().float()" for x in exact]
    inputs = f"torch.randn({rows}, 16).bfloat16(), torch.randn({rows}, {width}).bfloat16()"
    for seed in range(draws):
        _, stock = next(decisions(form.format(*exact), form.format(*rounded), inputs, seed))
        assert not stock.wrong


@pytest.mark.parametrize("seed", range(5))
def test_small_rows_that_are_wrong_are_not_excused_by_a_right_whole(seed):
    reference = "(x * y.float().sigmoid() ** 8).bfloat16()"
    wrong = f"{reference} * torch.where(y < -0.5, 1.25, 1).bfloat16()"
    inputs = "torch.randn(256, 32).bfloat16(), torch.randn(256, 1).bfloat16()"
    _, stock = next(decisions(reference, wrong, inputs, seed))
    (output,) = stock.wrong
    assert output.errors.l2 <= output.limit.l2


@pytest.mark.parametrize("seed", range(3))
def test_a_reference_that_does_not_repeat_itself_convicts_nobody_of_dropping_values(seed):
    noisy = "x + 99 * torch.randn_like(x) * (torch.rand_like(x) < 0.9)"
    _, stock = next(decisions(noisy, "x.relu()", "torch.randn(32, 64)", seed))
    assert stock.inconclusive


LOST_UPDATE = "x.index_put((y,), x[y] + 1)"
LENGTHS = "torch.randn(2, 9), torch.randint(99999, (2, 1))"


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("reference", "wrong", "inputs", "case"),
    [
        ("x.amax(1)", "x.amax(1).relu()", "torch.randn(32, 999)", "low stretches"),
        ("x.amax(0)", "x.amax(0).relu()", "torch.randn(999, 32)", "low stretches"),
        ("x.amin(1)", "x.amin(1).clamp(max=0)", "torch.randn(3, 999, 5)", "high stretches"),
        ("x.amax(1)", "x.amax(1).clamp(1)", "torch.ones(9, 99).exponential_()", "low stretches"),
        ("x / y.clamp(min=1)", "x / y", LENGTHS, "low stretches"),
        ("x / y.clamp(min=1)", "x / y", "1, torch.ones(9).random_(9999)", "low stretches"),
        (
            "(x * y).sum(1) / y.sum(1).clamp(min=1)", "(x * y).sum(1) / y.sum(1)",
            "torch.randn(8, 99), torch.bernoulli(torch.full((8, 99), 0.7))", "low stretches",
        ),
        (
            "x.index_add(0, y, torch.ones(4))", LOST_UPDATE,
            "torch.randn(99999), torch.multinomial(torch.ones(99999), 4, True)", "low stretches",
        ),
        (
            "x.index_add(0, y, torch.ones(4))", LOST_UPDATE,
            "torch.randn(99999), torch.randint(99999, (4,))", "low stretches",
        ),
        (
            "x / x.norm(dim=1, keepdim=True).clamp(min=1e-12)", "x / x.norm(dim=1, keepdim=True)",
            "torch.randn(8, 99)", "zero stretches",
        ),
        (
            "(x * (y < 0.7))[:, :32].sum(1) / (y < 0.7)[:, :32].sum(1).clamp(min=1)",
            "(x * (y < 0.7))[:, :32].sum(1) / (y < 0.7)[:, :32].sum(1)",
            "torch.randn(8, 99), torch.rand(8, 99).square()", "high stretches",
        ),
    ],
)  # fmt: skip
def test_a_fault_that_only_a_stretch_shows(reference, wrong, inputs, case, seed):
    assert failed_case(reference, wrong, inputs, seed=seed) == case


@pytest.mark.parametrize(
    ("answer", "passes"),
    [
        ("torch.full_like(x, 1 / 999)", False),
        ("x.flip(1).softmax(1)", False),
        ("x.half().softmax(1).float() * 1.05", True),
        ("x.softmax(1).index_fill(1, torch.tensor([7]), 9.0)", True),
    ],
)
def test_no_tolerance_lets_a_blank_answer_through(answer, passes):
    loose = {"tolerance": Tolerance(atol=0.1, matching=0.99), "takes_constants": bool}
    _, stock = next(decisions("x.softmax(1)", answer, "torch.randn(16, 999)", **loose))
    assert (not stock.wrong) == passes


@pytest.mark.parametrize(("factor", "passes"), [(0, False), (0.5, True)])
def test_no_tolerance_lets_zeros_through_for_a_few_small_numbers(factor, passes):
    loose, loss = {"tolerance": Tolerance(atol=0.1), "takes_constants": bool}, "x.var() / 99"
    _, stock = next(decisions(loss, f"{loss} * {factor}", "torch.randn(99)", **loose))
    assert (not stock.wrong) == passes


def test_any_write_may_win_in_a_reference_that_keeps_state():
    parts = {"arguments": "x, y", "init": "self.calls = 0"}
    reference = "self.calls += 1\nreturn x.index_copy(0, y, x[:99] * 2) * (self.calls > 0)"
    against = problem(reference, "torch.randn(999, 8), torch.randint(999, (99,))", **parts)
    answer = "return x.index_copy(0, y.roll(33), x[:99].roll(33, 0) * 2)"
    verdict = judge(solution(answer, **parts), against)
    assert verdict.status == "correct", verdict.feedback


def test_an_output_that_was_unstable_before_is_excused_with_fewer_runs_and_no_more_easily():
    torch.manual_seed(0)
    x, step, kinds = torch.randn(100_000), nn.Threshold(0.5, 0), []
    x[:3] = 0.5

    def rerun(variant, *preferred):
        kinds.append(variant.kind)
        ((_, y),) = flatten(variants.of(step, variant, *preferred)(x.clone()))
        return {"y": y}

    def runs(answer, **rule):
        kinds.clear()
        wrong = decide({"y": answer}, {"y": step(x)}, Rule(inputs=[x], **rule), rerun).wrong
        return None if wrong else len(kinds)

    honest, wrong = x * (x >= 0.5), x * (x > 0.51)
    assert 0 < runs(honest, unstable={"y"}) < runs(honest)
    assert runs(wrong, unstable={"y"}) is None
