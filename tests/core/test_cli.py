import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from judging import judge, problem, solution
from kbench import Verdict, errors
from kbench.formats import catalog
from kbench.frontends.cli import view
from kbench.storage import store
from rich.console import Console


@pytest.fixture
def kbench(tmp_path):
    (tmp_path / "p.py").write_text(problem().source)

    def run(*arguments, source=None, python=(), env=None):
        if source is not None:
            (tmp_path / "s.py").write_text(source)
        command = [sys.executable, *python, "-m", "kbench", *arguments]
        env = os.environ | {"KBENCH_RUNS": "runs"} | (env or {})
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, env=env)

    return run


SUBMIT = ("submit", "s.py", "--problem", "p.py", "--device", "cpu")


def test_a_run_is_printed_stored_whole_and_shown_again(kbench, tmp_path):
    source = solution("print('hello')\nreturn x.relu()")
    done = kbench(*SUBMIT, "--json", "--baseline", "tf32", source=source)
    verdict = Verdict.model_validate_json(done.stdout)
    assert (done.returncode, verdict.status, verdict.stage) == (0, "passed", "done")
    assert verdict.timings[0].checked_calls >= 4
    assert verdict.timings[0].baselines_us["tf32"] > 0
    assert verdict.interval[0] <= verdict.speedup <= verdict.interval[1]
    (folder,) = store.find(tmp_path / "runs")
    assert store.load(folder) == verdict
    assert (folder / "solution.py").read_text() == source
    assert "hello" in (folder / "log.txt").read_text()
    assert json.loads(kbench("show", verdict.id[-8:], "--json").stdout)["id"] == verdict.id
    ascii_locale = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    assert "on one core of the CPU" in kbench("show", env=ascii_locale).stdout


def test_wider_cases_that_passed_share_a_row_and_one_that_failed_has_its_own():
    verdict = judge(solution("return x.relu().clamp(max=99)"))
    view.show(console := Console(width=200, record=True), verdict)
    rows = [" ".join(row.split()) for row in console.export_text().split("\n")]
    passed = [case for case in verdict.cases if (case.kind, case.result) == ("wider", "passed")]
    joined, failed, _ = (row for row in rows if row.startswith("wider: "))
    assert joined.startswith(f"wider: {len(passed)} cases passed 0.0e+00")
    assert failed.startswith("wider: outliers failed")


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (SUBMIT, 1, "incorrect"),
        (("submit", "missing.py"), 2, "Cannot read the solution"),
        (("submit", "s.py", "-p", "add_rmsnrom"), 2, "Did you mean add_rmsnorm?"),
        (("submit", "s.py"), 2, "Pass --problem"),
        ((*SUBMIT, "--timeout", "0"), 2, "timeout"),
        ((*SUBMIT, "--baseline", "jax"), 2, "neither a solution"),
        (("show", "p.py"), 0, "get_inputs"),
        (("schema",), 0, "schema_version"),
        (("doctor",), 0, "sandbox"),
        (("audit", "p.py", "--device", "cpu"), 0, "every weight matters"),
    ],
)
def test_exit_codes_and_messages(kbench, arguments, code, message):
    done = kbench(*arguments, source=solution("return x"))
    assert done.returncode == code
    assert message in done.stdout + done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("command", ["--help", "problems"])
def test_quick_commands_do_not_import_torch(kbench, command):
    imports = kbench(command, python=("-X", "importtime")).stderr
    assert "typer" in imports and " torch" not in imports


def test_a_solutions_words_reach_the_terminal_as_plain_text(kbench):
    hostile = r"'\x1b]0;owned\x07[bold red]markup[/bold red] [/oops]'"
    source = solution(f"print({hostile})\nraise ValueError({hostile})  # \x1b[2J")
    shown = kbench(*SUBMIT, source=source, env={"FORCE_COLOR": "1", "COLUMNS": "200"}).stdout
    assert "[bold red]markup[/bold red] [/oops]" in shown
    assert "\x1b]" not in shown and "\x07" not in shown and "\x1b[2J" not in shown


def test_a_new_solution_passes_as_it_is(kbench, tmp_path):
    assert kbench("new", "add_rmsnorm").returncode == 0
    done = kbench("submit", "solutions/add_rmsnorm/mine", "--device", "cpu", "--check-only")
    assert done.returncode == 0, done.stdout + done.stderr
    assert kbench("new", "add_rmsnorm").returncode == 2  # It would overwrite.


def test_the_problem_is_found_from_the_solution(tmp_path):
    assert catalog.infer("# problem: add_rmsnorm\n").name == "add_rmsnorm"
    path = tmp_path / "solutions/gdn_chunk_prefill/x/solution.py"
    assert catalog.infer("", path).name == "gdn_chunk_prefill"
    assert catalog.infer(solution(arguments="q, k, v, gate")).name == "gated_delta_attention"
    with pytest.raises(errors.UsageError, match="no problem"):  # A solution cannot name a path.
        catalog.infer(f"# problem: {__file__}\n")


def test_submissions_at_once_never_collide(tmp_path):
    with ThreadPoolExecutor(6) as pool:
        folders = set(pool.map(lambda _: store.save(judge(), "", tmp_path), range(6)))
    assert set(store.find(tmp_path)) == folders
    assert [store.load(folder).status for folder in folders] == ["correct"] * 6


@pytest.mark.parametrize(
    ("content", "message"),
    [("{", "damaged"), ("{}", "not a verdict"), ('{"schema_version": 99}', "upgrade kbench")],
)
def test_a_bad_stored_verdict_is_named(content, message, tmp_path):
    (tmp_path / "verdict.json").write_text(content)
    with pytest.raises(errors.UsageError, match=message):
        store.load(tmp_path)


def test_a_run_is_stored_although_nobody_reads_the_output(tmp_path):
    (tmp_path / "p.py").write_text(problem().source)
    (tmp_path / "s.py").write_text(solution())
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "kbench", *SUBMIT, "--check-only", "--runs", "runs"]
    subprocess.run(command, cwd=tmp_path, stdout=writing, check=False)
    os.close(writing)
    assert len(store.find(tmp_path / "runs")) == 1


def test_endless_input_is_refused(tmp_path):
    (tmp_path / "p.py").write_text(problem().source)
    command = [sys.executable, "-m", "kbench", "submit", "-", *SUBMIT[2:], "--json", "--runs=runs"]
    with open("/dev/zero") as zeros:
        done = subprocess.run(command, cwd=tmp_path, stdin=zeros, capture_output=True)
    assert json.loads(done.stdout)["feedback"][0]["code"] == "source_too_large"
