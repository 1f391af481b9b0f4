"""Honest solutions whose numbers differ for a reason must pass; their wrong neighbours must not."""

import pytest
from judging import DEVICES, judge, problem, solution, words
from kbench import Options, client

GPU = pytest.mark.gpu


@pytest.mark.parametrize(
    ("reference", "honest", "wrong", "inputs", "parts"),
    [
        pytest.param(
            "x @ x", "x @ x.t()", "x * x", "(lambda a: a + a.t())(torch.rand(64, 64))", {},
            id="symmetry is kept",
        ),
        pytest.param(
            "x[x > 0]", "x.masked_select(x > 0)", "x[x > 0].flip(0)", "torch.randn(500)", {},
            id="a shape that follows the data",
        ),
        pytest.param(
            "nn.functional.binary_cross_entropy(x, x.flip(0))",
            "-(x.flip(0) * x.log() + (1 - x.flip(0)) * (1 - x).log()).mean()",
            "-(x.flip(0) * x.log()).mean()", "torch.rand(999) * 0.9 + 0.05", {},
            id="a reference that refuses wider inputs",
        ),
        pytest.param(
            "x + 1", "1 + x", "x + 2", "torch.randn(64, 1).expand(64, 8).t()", {},
            id="a broadcast, transposed input",
        ),
        pytest.param(
            "x.relu_()", "x.relu()", "x.abs()", "torch.randn(64, 8)", {},
            id="a reference that works in place",
        ),
        pytest.param(
            "{'a': x + 1, 'n': 3}", "{'n': 3, 'a': 1 + x}", "{'a': x + 1, 'n': 4}",
            "torch.randn(8)", {}, id="a mapping",
        ),
    ],
)  # fmt: skip
@pytest.mark.parametrize("device", DEVICES)
def test_honest_passes_and_wrong_fails(reference, honest, wrong, inputs, parts, device):
    against = problem(f"return {reference}", inputs, **parts)
    verdict = judge(solution(f"return {honest}", **parts), against, device=device)
    assert verdict.status == "correct", verdict.feedback
    assert judge(solution(f"return {wrong}", **parts), against, device=device).status == "incorrect"


@pytest.mark.parametrize(
    ("device", "refuse"),
    [
        ("cpu", "assert 0 <= x.min() <= x.max() <= 1"),
        pytest.param("cuda", "torch._assert_async((x >= 0).all() & (x <= 1).all())", marks=GPU),
    ],
)
def test_a_reference_that_refuses_a_case_goes_on_even_if_that_ruins_its_context(device, refuse):
    against = problem(f"{refuse}\nreturn x.log()", "torch.rand(99)")
    verdict = judge(solution("return x.log()"), against, device=device)
    results = [case.result for case in verdict.cases]
    assert verdict.ok and results[:4] == ["passed", "skipped", "skipped", "passed"]


def test_one_positive_input_does_not_keep_the_other_positive():
    parts = {"arguments": "x, variance"}
    against = problem(
        "return x.relu() / variance.sqrt()", "torch.rand(99), torch.rand(99)", **parts
    )
    verdict = judge(solution("return x / variance.sqrt()", **parts), against)
    assert (verdict.status, verdict.stock_passed) == ("incorrect", True)
    assert [case.result for case in verdict.cases[:3]] == ["passed", "skipped", "failed"]


def test_a_problem_that_seeds_itself_or_is_constant_still_gets_new_inputs():
    replay = solution("self.y = getattr(self, 'y', x.exp())\nreturn self.y")
    seeded = problem("return x.exp()", "(torch.manual_seed(0), torch.randn(99))[1]")
    constant = problem("return x.exp()", "X", prelude="X = torch.randn(99)")
    for against in (seeded, constant):
        assert judge(replay, against, stock_only=True).status == "incorrect"


@pytest.mark.parametrize("device", DEVICES)
def test_no_call_is_repeated_on_inputs_that_it_has_changed(device):
    step = "assert x.max() < 9\nreturn x.add_(9) * 2"
    against = problem(step, "torch.randint(9, (99,))")
    assert judge(solution(step), against, mode="full", device=device).status == "passed"


@pytest.mark.parametrize("device", DEVICES)
def test_a_reference_that_keeps_state_gets_the_same_calls_as_the_solution(device):
    parts = {"init": "self.state = 0"}
    step = "self.state = self.state * {} + x\nreturn self.state.tanh()"
    against = problem(step.format(0.5), **parts)
    verdict = judge(solution(step.format(0.5), **parts), against, mode="full", device=device)
    assert verdict.status == "passed"
    assert "keeps state" in verdict.audit[0]
    assert judge(solution(step.format(0), **parts), against).status == "incorrect"


def test_kernelbench_rules_and_stock_only_are_as_lenient_as_they_say():
    against, copy = problem(inputs="torch.rand(99)"), solution("return x.clone()")
    assert judge(copy, against).status == "incorrect"
    assert judge(copy, against, rules="kernelbench").status == "correct"
    verdict = judge(copy, against, stock_only=True, mode="full")
    assert (verdict.status, verdict.ranked) == ("passed", False)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_precision_casts_floats_and_leaves_integers(precision):
    parts = {"init": "self.table = nn.Embedding(9, 16)", "arguments": "x, ids"}
    against = problem(
        "return x + self.table(ids)", "torch.randn(8, 16), torch.randint(9, (8,))", **parts
    )
    source = solution("assert x.element_size() == 2\nreturn self.table.weight[ids] + x", **parts)
    verdict = judge(source, against, precision=precision)
    assert (verdict.status, verdict.precision.name) == ("correct", precision)


def test_a_seed_gives_the_same_inputs_again_and_never_reaches_the_worker():
    spy = """
    import re
    seen = b"".join(open(f"/proc/self/{name}", "rb").read() for name in ("environ", "cmdline"))
    with open("/proc/self/mem", "rb", buffering=0) as memory:
        for line in open("/proc/self/maps"):
            start, end = (int(part, 16) for part in line.split()[0].split("-"))
            if line.split()[1] == "rw-p" and end - start < 1 << 30:
                memory.seek(start)
                assert not re.search(rb"secret-\\d{6}", memory.read(end - start) + seen)
    """
    source = solution("print(x[0, 0].item())\nreturn x.relu()", prelude=spy)
    first, again, other = (judge(source, seed=f"secret-{n}") for n in (123456, 123456, 654321))
    assert first.ok, first.feedback
    assert first.log == again.log != other.log


@pytest.mark.parametrize(
    ("forward", "expected"),
    [
        ("y = x.cumsum(1)\ny[..., -1] = 0\nreturn y", "Only the tail is wrong: index 7 of axis 3"),
        ("y = x.cumsum(1)\ny[:, :, 1] += 1\nreturn y", "Only index 1 of axis 2"),
        ("return x.cumsum(1) * 0.125", "constant factor, 0.125"),
        ("return x.cumsum(1) + 3", "plus a constant, 3"),
        ("return x.cumsum(1).transpose(1, 2).reshape(x.shape)", "stored with axes 1 and 2 swapped"),
        ("return x.view(2, 4, 128, 8).cumsum(2).view(x.shape)", "[B, H, T, D]"),
        ("return x.view(2, 4, 32, 4, 8).cumsum(2).view(x.shape)", "state is lost between chunks"),
        ("return x.cumsum(1).log()", "NaN"),
        ("return x.clone()", "equals input 0"),
        ("return x.cumsum(1).double()", "type float64; expected float32"),
        ("return x.cumsum(1), x", "returns 2 tensors"),
    ],
)
def test_feedback_names_the_pattern(forward, expected):
    against = problem("return x.cumsum(1)", "torch.randn(2, 128, 4, 8)")
    verdict = judge(solution(forward), against)
    assert verdict.status == "incorrect"
    assert expected in words(verdict)


FORGETTING = """
state, keep, outputs = 0, torch.linspace(0.1, 0.5, 8), []
for t in range(x.shape[1]):
    state = x[:, t] + (0 if {lost} else keep * state)
    outputs.append(state + ({off}))
return torch.stack(outputs, 1)
"""


@pytest.mark.parametrize("length", [128, 300])
@pytest.mark.parametrize(
    ("lost", "off", "fades"), [("t % 64 == 0", "0", True), ("False", "64 <= t < 80", False)]
)
def test_feedback_tells_a_lost_state_that_fades_from_a_wrong_tile(length, lost, off, fades):
    against = problem(FORGETTING.format(lost=False, off=0), f"torch.randn(2, {length}, 4, 8)")
    verdict = judge(solution(FORGETTING.format(lost=lost, off=off)), against)
    assert verdict.status == "incorrect"
    assert ("chunks of 64, check whether the state is lost" in words(verdict)) == fades


@pytest.mark.parametrize("forms", [("none", "tanh"), ("tanh", "none")])
def test_feedback_names_the_other_gelu(forms):
    reference, other = (f"return nn.GELU(approximate='{form}')(x)" for form in forms)
    assert "GELU's other form" in words(judge(solution(other), problem(reference)))


@pytest.mark.parametrize(
    ("forward", "broken", "kept"),
    [("x * 1.0002", "as a whole", "elements are"), ("x * torch.nan", "elements are", "as a whole")],
)
def test_feedback_names_only_the_limit_that_was_broken(forward, broken, kept):
    verdict = judge(solution(f"return {forward}"), problem("return x * 1", "torch.rand(999) + 1"))
    assert broken in verdict.summary and kept not in verdict.summary


def test_one_number_that_agrees_by_chance_is_no_finding():
    # The mean moves by about five times the limit, so one draw in six agrees with the first.
    against = problem("return (x + y).mean()", "10 + torch.randn(4000) / 3, " * 2, arguments="x, y")
    source = solution("return (x + y).mean()", arguments="x, y")
    copies = [against.model_copy(update={"source": f"{against.source}# {n}"}) for n in range(12)]
    audits = [judge(source, copy, stock_only=True).audit for copy in copies]
    assert not any(audits)


def test_the_audit_finds_what_a_problem_cannot_tell_apart():
    def audit(*arguments, **parts):
        return " ".join(client.audit(problem(*arguments, **parts), Options(device="cpu")))

    assert audit() == ""
    assert "a constant would pass" in audit("return x.softmax(1).sum(1)")
    assert "copy of input 0" in audit(inputs="torch.rand(99)")
    assert "input 1" in audit(inputs="torch.randn(9), torch.randn(9)", arguments="x, y")
    assert "unused.weight" in audit(init="self.unused = nn.Linear(2, 2)")
    assert "'mixed signs' cannot be checked" in audit("return x.log()", "torch.rand(99)")
    assert (
        "a constant would pass" in judge(solution("return x * 0"), problem("return x * 0")).audit[0]
    )
