"""kbench as root in a default container, on Linux before 6.12."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import judging
import pytest
from kbench.sandbox import landlock

HERE = Path(__file__).parent
pytestmark = pytest.mark.skipif(
    os.geteuid() or not landlock.version() or not shutil.which("setpriv"),
    reason="needs root, Landlock and setpriv",
)


def inside(version, *module):
    command = [sys.executable, HERE / "container.py", str(version), sys.executable, "-m", *module]
    return subprocess.run(command, capture_output=True, text=True)


def test_a_solution_is_judged_in_a_sandbox(tmp_path):
    (problem := tmp_path / "problem.py").write_text(judging.problem().source)
    (solution := tmp_path / "mine.py").write_text(judging.solution())
    flags = ["--device", "cpu", "--check-only", "--json", "--no-warm", "--runs", tmp_path]
    done = inside(1, "kbench", "submit", solution, "-p", problem, *flags)
    assert done.returncode == 0, done.stdout + done.stderr
    assert json.loads(done.stdout)["machine"]["sandbox"] == ["landlock", "limits", "seccomp"]


def test_the_sandbox_stops_its_attacks_and_floods():
    tests = HERE.parent / "core" / "test_sandbox.py"
    done = inside(2, "pytest", "-q", "-p", "no:cacheprovider", tests, "-k", "[all")
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout


def test_without_landlock_doctor_refuses_and_names_what_would_work():
    done = inside(0, "kbench", "doctor", "--json")
    (finding,) = (found for found in json.loads(done.stdout) if found["part"] == "sandbox")
    assert (done.returncode, finding["state"]) == (2, "broken")
    assert "Landlock" in finding["remedy"] and "apparmor=unconfined" in finding["remedy"]
