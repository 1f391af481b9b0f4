"""A problem's code is confined too, and still gets what it was handed."""

import ast
import os
import random
import socket
from pathlib import Path
from unittest import mock

import pytest
import torch
from judging import judge, problem, solution
from kbench import Problem, errors
from kbench.client import access, hub
from kbench.frontends import sent
from kbench.judge.workers import handout
from kbench.judge.workers.worker import Raised
from kbench.protocol.messages import LoadProblem, ProblemLoaded
from kbench.protocol.session import Access
from kbench.worker import setup
from safetensors.torch import save_file
from suites import write

PLACES = {
    "import": lambda line: problem(prelude=line),
    "constructor": lambda line: problem(init=line),
    "get_inputs": lambda line: problem(inputs=f"(exec({line!r}), torch.randn(9))[1]"),
    "forward": lambda line: problem(f"{line}\nreturn x.relu()"),
}


@pytest.mark.parametrize("place", PLACES)
def test_it_cannot_write_outside(place, outside):
    against = PLACES[place](f"open('{outside}/written', 'w')")
    with pytest.raises(errors.ProblemError, match="runs in a sandbox"):
        judge(against=against)
    assert not (outside / "written").exists()
    assert judge(against=against, sandbox=False).ok
    assert (outside / "written").exists()


def test_it_cannot_reach_a_listener():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        line = f"import socket; socket.create_connection({listener.getsockname()})"
        with pytest.raises(errors.ProblemError):
            judge(against=PLACES["import"](line))
        with pytest.raises(BlockingIOError):
            listener.accept()
        assert judge(against=PLACES["import"](line), sandbox=False).ok
        listener.accept()[0].close()


def test_it_cannot_read_a_token(monkeypatch, outside):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    monkeypatch.setenv("KBENCH_TOKEN", "hf_secret")
    (outside / "token").write_text("hf_secret")
    spy = f"""
    import contextlib, os
    seen = str(os.environ) + "HF_TOKEN KBENCH_TOKEN"
    for file in ("/proc/self/environ", "/proc/{os.getpid()}/environ", "{outside}/token"):
        with contextlib.suppress(OSError):
            seen += open(file, errors="replace").read()
    assert "hf_" + "secret" not in seen, "found the token"
    """
    assert judge(against=problem(prelude=spy)).ok
    with pytest.raises(errors.ProblemError, match="found the token"):
        judge(against=problem(prelude=spy), sandbox=False)


def folder_problem(folder, **parts):
    (folder / "model.py").write_text(problem(**parts).source)
    (folder / "scale.txt").write_text("3")
    return Problem.from_path(folder)


SCALE = "float((Path(__file__).parent / 'scale.txt').read_text())"
PATHS = "from pathlib import Path"


def test_it_reads_its_own_folder_and_a_change_there_counts(outside):
    against = folder_problem(outside, forward=f"return x * {SCALE}", prelude=PATHS)
    assert judge(solution("return x * 3"), against).ok
    spy = judge(solution(f"return x * float(open('{outside}/scale.txt').read())"), against)
    assert spy.status == "runtime_error"
    (outside / "scale.txt").write_text("4.0")
    assert judge(solution("return x * 3"), against).status == "incorrect"


def test_its_folder_is_read_only(outside):
    against = folder_problem(outside, prelude=f"open('{outside}/scale.txt', 'w')")
    with pytest.raises(errors.ProblemError):
        judge(against=against)
    assert (outside / "scale.txt").read_text() == "3"


def test_a_solution_gets_the_folder_if_the_constructor_needs_it(outside):
    parts = {"forward": "return x * self.scale", "init": f"self.scale = {SCALE}", "prelude": PATHS}
    assert judge(solution(**parts), folder_problem(outside, **parts)).ok


def test_it_gets_the_variables_that_it_names_and_their_paths(outside, monkeypatch):
    (outside / "scale.txt").write_text("3")
    monkeypatch.chdir(outside)
    monkeypatch.setenv("KBENCH_SCALE", "scale.txt")
    monkeypatch.setenv("KBENCH_OTHER", "1")
    forward = "return x * float(open(os.environ['KBENCH_SCALE']).read())"
    against = problem(forward, prelude="import os")
    assert judge(solution("return x * 3"), against).ok
    assert access.grant(against).environment == {"KBENCH_SCALE": str(outside / "scale.txt")}


def test_one_that_came_with_a_request_gets_no_variable_and_no_download(monkeypatch):
    def download(name, *, local_files_only=False, **_):
        assert local_files_only
        raise FileNotFoundError(name)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    monkeypatch.setenv("KBENCH_WEIGHTS", "secret")
    own = problem("return x  # KBENCH_WEIGHTS")
    assert access.grant(own).environment == {"KBENCH_WEIGHTS": "secret"}
    assert access.grant(sent.problem("p", own.source)).environment == {}
    monkeypatch.setenv(hub.SHARED_MODELS, "some/model")
    with pytest.raises(errors.ProblemError, match="nothing is downloaded"):
        access.grant(sent.problem("p", own.source + "\nAny.from_pretrained('some/model')"))


def test_one_that_came_with_a_request_gets_only_the_models_that_are_shared(monkeypatch, tmp_path):
    snapshot = write(tmp_path / "model/snapshots/0", {"model.safetensors": ""})
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: str(snapshot))
    asking = sent.problem("p", "Any.from_pretrained('some/model')")
    monkeypatch.setenv(hub.SHARED_MODELS, "some/model-2,other")
    with pytest.raises(errors.UsageError, match="only the models"):
        access.grant(asking)
    monkeypatch.setenv(hub.SHARED_MODELS, "other,some/model")
    assert access.grant(asking).models == (tmp_path / "model",)


def test_a_solution_gets_no_file_but_those_that_the_constructor_needs(outside):
    save_file({"shift": torch.ones(1)}, outside / "shift.st")  # Native code opens it.
    secrets = dict.fromkeys([".env", ".git/config", "solution.py", "answers.txt"], "secret")
    parts = {
        "forward": "return x * self.scale + self.shift",
        "init": f"self.scale = {SCALE}\nself.shift = float(load_file('shift.st')['shift'])",
        "prelude": f"{PATHS}\nfrom safetensors.torch import load_file",
    }
    against = folder_problem(write(outside, secrets), **parts)
    look = f"print(*sorted(p.name for p in Path('{outside}').iterdir()))\n"
    for _ in ("searched", "remembered"):
        verdict = judge(solution(**parts) + look, against)
        assert verdict.ok and verdict.log.split() == ["scale.txt", "shift.st"]


@pytest.mark.parametrize(
    ("source", "needed", "starts"),
    [
        ("import torch", [], 1),
        ("import a\nfrom b import x\ndef get_inputs():\n    import secret", ["a.py", "b.py"], 1),
        ("import a\nopen('b.py')", ["a.py", "b.py"], 3),
    ],
)
def test_the_modules_that_a_problem_imports_are_found_with_one_worker(source, needed, starts):
    def ask(command, _):
        if not command.links.keys() >= set(needed):
            raise Raised(worker, mock.Mock(types=[], message=""))
        return ProblemLoaded(opened=needed)

    worker = mock.MagicMock(ask=ask, budget_s=0, readable=lambda path, _: path)
    worker.__enter__.return_value, start = worker, mock.Mock(return_value=worker)
    data = {name: Path(name) for name in ("a.py", "b.py", "secret.py")}
    granted = Access(data=data, own=tuple(data.values()))
    command = LoadProblem(source=source, precision="native")
    handout.Handout(granted, command, start).for_solution(source, [{}])
    assert (start.call_count, *start.call_args.args) == (starts, list(map(Path, needed)))


def test_the_fewest_paths_are_those_that_are_needed():
    chance = random.Random(0)
    for count in range(1, 40):
        needed = set(chance.sample(range(count), chance.randrange(min(count, 4) + 1)))
        assert set(handout.fewest(list(range(count)), needed.issubset)) == needed


@pytest.mark.parametrize(
    ("source", "model"),
    [
        ("A.from_pretrained(pretrained_model_name_or_path='a/b')", ("a/b", None, None)),
        ("NAME: str = 'a/b'\nA.from_pretrained(NAME, revision='v2')", ("a/b", "v2", None)),
        ("def f(x, name='a/b'): A.from_pretrained(name)", ("a/b", None, None)),
        ("def f(*, at='vae'): A.from_pretrained('a/b', subfolder=at)", ("a/b", None, "vae")),
    ],
)
def test_a_model_is_found_however_its_name_is_given(source, model):
    assert list(hub.named_in(ast.parse(source))) == [model]


def test_a_cached_model_is_asked_for_by_the_files_that_were_fetched(monkeypatch, tmp_path):
    snapshot, fetched = tmp_path / "model/snapshots/0", []

    def download(name, *, local_files_only, allow_patterns=None, **more):
        if not local_files_only:
            fetched.append((allow_patterns, more["revision"]))
            write(snapshot, {"part/model.safetensors": ""})
        elif allow_patterns not in [patterns for patterns, _ in fetched]:
            raise FileNotFoundError("the snapshot is incomplete")
        return str(snapshot)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    asking = Problem(name="p", source="A.from_pretrained('a/b', revision='v2', subfolder='part')")
    assert access.grant(asking).models == access.grant(asking).models == (tmp_path / "model",)
    ((patterns, revision),) = fetched
    assert revision == "v2" and "part/*.safetensors" in patterns


def test_an_installation_below_the_working_folder_is_no_part_of_the_problem():
    """In a sandbox that folder is /tmp, where a checkout and its environment may lie."""
    for module in (torch, setup):
        above = Path("/", Path(module.__file__).parts[1])
        assert module.__name__ not in setup.modules_in(above)
    assert "torch" in setup.modules_in(Path(torch.__file__).parent)
