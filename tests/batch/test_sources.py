import json
import os
from pathlib import Path

import pytest
from batch import support
from kbench.errors import UsageError
from kbench.formats import catalog
from kbench.frontends.batch import sources
from kbench.frontends.batch.sources import Job, Skipped

pytestmark = pytest.mark.usefixtures("checkout")


def jobs(found):
    return [(job.problem.name, job.name) for job in found if isinstance(job, Job)]


def faults(found):
    return {item.name: str(item.error) for item in found if isinstance(item, Skipped)}


def test_a_run_folder_is_read_in_order_without_its_scripts_and_verdicts():
    run = Path("run")
    for problem, number in ((19, 0), (2, 10), (2, 9), (77, 0)):
        support.sample(run, problem, number, "# problem: level1/1\n")
    for other in ("analyse.py", "verdicts/1/solution.py", "._level_1_problem_2_sample_9_kernel.py"):
        support.write(run / other, support.solution())
    found = sources.find(run)
    assert jobs(found) == [
        ("level1/2", "level_1_problem_2_sample_9_kernel"),
        ("level1/2", "level_1_problem_2_sample_10_kernel"),
        ("level1/19", "level_1_problem_19_sample_0_kernel"),
    ]
    assert list(faults(found)) == ["level_1_problem_77_sample_0_kernel"]
    assert sources.run_folder_for(run, Path("runs")) == run


def test_a_tree_names_problems_by_folder_or_comment():
    support.write(Path("tree/add_rmsnorm/tuned/solution.py"), support.solution())
    support.write(Path("tree/level1/19/mine/solution.PY"), support.solution())
    support.write(Path("tree/loose.py"), "# problem: level2/1\n" + support.solution())
    assert jobs(sources.find(Path("tree"))) == [
        ("level2/1", "loose"),
        ("add_rmsnorm", "tuned"),
        ("level1/19", "mine"),
    ]
    one = catalog.by_name("level1/1")
    assert {problem for problem, _ in jobs(sources.find(Path("tree"), one))} == {"level1/1"}
    assert sources.run_folder_for(Path("tree"), Path("runs")) == Path("runs/tree")


def test_jsonl_rows_are_numbered_and_bad_lines_are_named():
    rows = [
        {"level": 1, "problem_id": 19, "kernel": "a"},
        {"problem": "level1/19", "solution": "b\r\n"},
        {"problem": "level1/19", "sample_id": "1", "response": None},
        {"level": 1, "problem_id": 2, "sample_id": 4, "name": "model", "code": "d"},
        {"problem_id": 2, "solution": "e"},
        {"problem": "level1/2"},
        {"problem": "checkout/KernelBench/level1/1_One.py", "solution": "f"},
    ]
    content = "\n".join(map(json.dumps, rows)) + '\n{"cut": "off'
    found = sources.find(support.write(Path("a.jsonl"), content))
    assert [(job.name, job.read()) for job in found if isinstance(job, Job)] == [
        ("sample_0", "a"),
        ("sample_1", "b\n"),
        ("sample_1 (2)", ""),
        ("model/sample_4", "d"),
    ]
    causes = {5: "no `level`", 6: "none of the keys", 7: "There is no problem", 8: "not JSON"}
    assert len(faults(found)) == len(causes)
    for line, cause in causes.items():
        assert cause in faults(found)[f"a.jsonl, line {line}"]


def test_a_pipe_is_not_waited_for():
    Path("run").mkdir()
    os.mkfifo("run/level_1_problem_1_sample_0_kernel.py")
    with pytest.raises(UsageError, match="not a regular file"):
        sources.find(Path("run"))[0].read()


def test_nothing_to_judge_is_an_error():
    Path("empty").mkdir()
    support.sample(Path("run"), 1, 0, "", level=3)
    for path, message in (("empty", "no solutions"), ("gone", "no folder"), ("run", "--dataset")):
        with pytest.raises(UsageError, match=message):
            sources.find(Path(path))


def test_rows_bring_their_problems_under_their_own_keys():
    rows = [
        {"Ref": support.problem(), "answer": "a", "code": "not this", "level": "easy"},
        {"Ref": support.problem("x"), "answer": "b", "level": 1, "problem_id": 7},
        {"Ref": "add_rmsnorm", "answer": "c"},
        {"Ref": "rows.jsonl", "answer": "d"},
        {"Ref": "def (\n\nx", "answer": "e"},
        {"answer": "f"},
    ]
    path = support.write(Path("rows.jsonl"), "\n".join(map(json.dumps, rows)))
    own, numbered, named, *faulty = sources.find(path, columns=sources.Columns("answer", "Ref"))
    assert (own.problem.source, own.read()) == (support.problem(), "a")
    assert (numbered.problem.name, numbered.problem_name) == ("sent:level1/7", "level1/7")
    assert named.problem.name == "add_rmsnorm"
    causes = ("There is no problem", "not Python", "no key `Ref`")
    assert all(cause in str(s.error) for cause, s in zip(causes, faulty, strict=True))
