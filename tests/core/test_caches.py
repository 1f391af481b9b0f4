"""What a judge keeps of a problem changes how soon a verdict comes, and never which."""

import os

import pytest
from judging import judge, problem, solution
from kbench import Problem
from suites import operand, sol


def status(source, against, **options):
    """Always by the same judge, since each card has its own."""
    return judge(source, against, card=0, **options).status


@pytest.mark.parametrize(
    ("prelude", "seen"),
    [("seen = []", "seen"), ("class Record:\n    seen = []", "Record.seen")],
    ids=["of the module", "of a class"],
)
def test_a_reference_that_changes_a_global_starts_each_evaluation_afresh(prelude, seen):
    forward = f"{seen}.append(float(x.abs().max()))\nreturn x / max(10, *{seen})"
    parts = {"forward": forward, "prelude": prelude}
    assert [status(solution(**parts), problem(**parts)) for _ in range(3)] == ["correct"] * 3


@pytest.mark.parametrize("variable", ["KBENCH_FACTOR", "KBENCH_SANDBOX_READ"])
def test_an_outside_file_counts_even_with_its_old_size_and_time(variable, outside, monkeypatch):
    (factor := outside / "factor").write_text("2")
    monkeypatch.setenv(variable, str(factor))
    path = f"os.environ[{variable!r}]" if variable == "KBENCH_FACTOR" else repr(str(factor))
    against = problem("return x * FACTOR", prelude=f"import os\nFACTOR = int(open({path}).read())")
    assert status(solution("return x * 2"), against) == "correct"
    before = factor.stat()
    factor.write_text("3")
    os.utime(factor, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert status(solution("return x * 2"), against) == "incorrect"


def test_problems_that_differ_in_one_key_of_a_workload_share_nothing(tmp_path):
    def with_key(key):
        square = operand("n", "n")
        parts = {"axes": {"n": {"type": "var"}}, "inputs": {"x": square}, "outputs": {"y": square}}
        reference = "def run(x):\n    return x.softmax(1)\n"
        tolerance = {"max_atol": 1e-6, "max_rtol": 0, key: 0.5}
        workload = {"uuid": "a", "axes": {"n": 64}, "inputs": {}, "tolerance": tolerance}
        folder = sol(tmp_path, [workload], **parts, reference=reference)
        one_row_off = "def run(x):\n    y = x.softmax(1)\n    y[0] *= 1.2\n    return y\n"
        return status(one_row_off, Problem.from_path(folder), rules="sol-execbench")

    assert with_key("required_matched_ratio") == "correct"
    assert with_key("required_match_ratio") == "incorrect"  # That harness ignores this spelling.
