"""`kbench eval` and the KernelBench function, with the real judge."""

import json
import signal
import subprocess
from pathlib import Path

import pytest
import torch
from batch import support
from kbench.compat import eval_kernel_against_ref
from kbench.errors import ProblemError, UsageError
from kbench.storage import store

RUN = Path("run")
CPU = ("--device", "cpu")


def test_a_batch_that_is_stopped_twice_ends_with_one_verdict_each(checkout):
    bodies = ["x.relu()", "-x", "("] * 4
    for number, body in enumerate(bodies):
        support.sample(RUN, 1, number, support.solution(body))
    arguments = ("eval", RUN, "--check-only", "--jobs", 2, *CPU)
    for enough, way, code in ((2, signal.SIGKILL, -9), (6, signal.SIGTERM, 130)):
        with subprocess.Popen(support.command(*arguments)) as batch:
            support.wait_for(lambda n=enough: len(store.find(RUN)) >= n or batch.poll() is not None)
            batch.send_signal(way)
        assert batch.returncode == code
    done = support.kbench(*arguments)
    assert done.returncode == 0, done.stderr
    assert "verdicts per minute" in done.stdout
    assert len(support.verdicts(RUN)) == len(bodies)
    entries = json.loads((RUN / "eval_results.json").read_text())["1"]
    assert [(e["sample_id"], e["compiled"], e["correctness"]) for e in entries] == [
        (number, body != "(", body == "x.relu()") for number, body in enumerate(bodies)
    ]


def test_the_rules_decide_and_a_faulty_problem_is_not_held_against_a_solution():
    support.write(Path("set/level1/1_ReLU.py"), support.problem())
    support.write(Path("set/level1/2_Broken.py"), support.problem("1 / 0"))
    rows = [{"level": 1, "problem_id": n, "solution": support.solution("x + 0")} for n in (1, 2)]
    support.write(Path("copy.jsonl"), "\n".join(map(json.dumps, rows)))
    arguments = ("eval", "copy.jsonl", "--dataset", "set", *CPU)
    assert support.kbench(*arguments, "--rules", "kernelbench", "--out", "old").returncode == 2
    assert [(v.status, v.rules) for v in support.verdicts(Path("old"))] == [
        ("passed", "kernelbench")
    ]
    support.kbench(*arguments)
    against = ("--against", "old/eval_results.json")
    figures = json.loads(support.kbench("report", "copy.jsonl", "--json", *against).stdout)
    assert [(c["problem"], c["now"]) for c in figures["comparison"]["changes"]] == [
        ("level1/1", "incorrect")
    ]
    assert [entry["problem"] for entry in figures["not_judged"]] == ["level1/2"]
    assert figures["levels"][0]["problems"] == 2


def test_the_function_times_a_right_solution():
    result = eval_kernel_against_ref(
        support.problem(), support.solution(), 42, 5, 100, True, device=torch.device("cpu")
    )
    assert (result.compiled, result.correctness) == (True, True)
    assert result.ref_runtime / result.runtime == pytest.approx(
        result.metadata["kbench"]["speedup"]
    )
    assert result.runtime_stats["min"] <= result.runtime <= result.runtime_stats["max"]
    assert json.loads(result.model_dump_json())["runtime_stats"]["num_trials"] > 0


@pytest.mark.parametrize(
    ("body", "compiled", "key"),
    [
        ("(", False, "compilation_error"),
        ("-x", True, "correctness_issue"),
        ("y", True, "runtime_error"),
    ],
)
def test_the_function_files_a_failure_under_kernelbenchs_key(body, compiled, key):
    result = eval_kernel_against_ref(support.problem(), support.solution(body), device="cpu")
    assert (result.compiled, result.correctness, result.runtime) == (compiled, False, -1.0)
    assert result.metadata[key]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_function_casts_to_the_precision(dtype):
    source = support.solution(f"x.relu().to({dtype})")
    assert eval_kernel_against_ref(
        support.problem(), source, device="cpu", precision=dtype
    ).correctness


def test_the_function_raises_what_is_not_the_solutions_fault():
    with pytest.raises(ProblemError):
        eval_kernel_against_ref("def (", support.solution())
    for option in ({"backend": "hip"}, {"precision": torch.int8}, {"device": "mps"}):
        with pytest.raises(UsageError):
            eval_kernel_against_ref(support.problem(), support.solution(), **option)
