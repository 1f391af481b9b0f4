import os
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from kbench.errors import UsageError
from kbench.frontends.leaderboard import tree
from leaderboard import made


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    made.write("private/a/solution.py", "private")
    made.write("solutions/p/good/solution.py", "\ufeffgood\r\n")
    made.write("solutions/p/tab\tand é/solution.py", "odd")
    made.write("solutions/p/good/verdict.json", "{}")
    made.write("solutions/p/misplaced.py", "misplaced")
    Path("solutions/p/file").mkdir()
    os.symlink(tmp_path / "private/a/solution.py", "solutions/p/file/solution.py")
    os.symlink(tmp_path / "private/a", "solutions/p/folder")
    os.symlink(tmp_path / "private", "solutions/q")
    subprocess.run(["git", "init", "-q"], check=True)
    made.commit()


@pytest.mark.parametrize("place", ["solutions", "HEAD"])
def test_only_plain_solution_files_are_read(checkout, place):
    found = tree.read(place)
    sources = {key: solution.source for key, solution in found.solutions.items()}
    assert sources == {("p", "good"): "good\n", ("p", "tab\tand é"): "odd"}
    named = [line.split()[0].removeprefix("solutions/") for line in found.skipped]
    assert sorted(named) == ["p/file/solution.py", "p/folder", "p/misplaced.py", "q"]


@pytest.mark.parametrize("place", ["nowhere", "--help", ""])
def test_a_bad_revision_is_named(checkout, place):
    with pytest.raises(UsageError, match="neither a folder nor a git revision"):
        tree.read(place)


@given(st.text("ab #:\n"), st.sampled_from(["cpu", "cuda"]))
def test_the_device_comment_is_a_line_of_its_own(rest, device):
    assert tree.Solution("p", "a", f"{rest}\n# device: {device}\n{rest}").device == device
    assert tree.Solution("p", "a", f"{rest}x # device: {device}\n").device is None
