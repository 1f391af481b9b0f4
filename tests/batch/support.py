"""Tiny problems, solutions and verdicts for the tests of batches."""

import itertools
import subprocess
import sys
import time
from datetime import UTC, datetime

from kbench.schema.verdict import Feedback, Identity, Machine, Times, Timing, Verdict
from kbench.storage import store

_MODEL = """import torch

class {name}(torch.nn.Module):
    def forward(self, x):
        return {body}
"""
_INPUTS = """
def get_inputs():
    return [torch.rand(64, 64)]

def get_init_inputs():
    return []
"""
_COUNT = itertools.count()


def problem(body="torch.relu(x)"):
    return _MODEL.format(name="Model", body=body) + _INPUTS


def solution(body="torch.relu(x)"):
    return _MODEL.format(name="ModelNew", body=body)


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content, encoding="utf-8")
    return path


def sample(run, problem_id, sample_id, source, level=1):
    return write(run / f"level_{level}_problem_{problem_id}_sample_{sample_id}_kernel.py", source)


def command(*arguments):
    return [sys.executable, "-m", "kbench", *map(str, arguments)]


def kbench(*arguments):
    return subprocess.run(command(*arguments), capture_output=True, text=True, check=False)


def verdicts(run):
    return [store.load(path) for path in store.find(run / "verdicts")]


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)


def verdict(problem_name, name, speedup=None, *, code="wrong_values", **fields):
    """Passed and ranked if it has a speedup; else incorrect."""
    made = Verdict(
        status="incorrect",
        summary="It is wrong.",
        stage="check",
        feedback=[Feedback(level="error", code=code, message="It is wrong.")],
        id=f"20250101-{next(_COUNT):06}",
        created=datetime.now(UTC),
        problem=Identity(name=problem_name, sha256="p"),
        solution=Identity(name=name, sha256="s"),
        machine=Machine(device="cuda", card="A card"),
    )
    if speedup:
        reference, own = _times(1000 * speedup), _times(1000)
        timing = Timing(
            shape="default",
            speedup=speedup,
            interval=(speedup, speedup),
            clock="stopwatch",
            reference=reference,
            solution=own,
            other_reference=reference,
            other_solution=own,
            empty_round_us=1,
            resolution_us=1,
            checked_calls=20,
        )
        passed = {"status": "passed", "summary": "It is right.", "stage": "done", "feedback": []}
        fields = passed | {"speedup": speedup, "ranked": True, "timings": [timing]} | fields
    return made.model_copy(update=fields)


def _times(median):
    return Times(
        median_us=median,
        mean_us=median + 7,
        stdev_us=0,
        min_us=median,
        max_us=median + 21,
        samples_us=[median, median, median + 21],
    )
