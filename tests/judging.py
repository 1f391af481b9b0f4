"""Shorthand for tests that send a few lines through the real judge."""

import os
import textwrap
import time
import zlib
from collections import Counter

import pytest
from kbench import Problem, Request, evaluate

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
_SEEDS_DRAWN = Counter()


def next_seed():
    """Another one on every call, and the same ones on every run of the test."""
    test = os.environ.get("PYTEST_CURRENT_TEST", "")
    _SEEDS_DRAWN[test] += 1
    return f"{zlib.crc32(test.encode()):08x}-{_SEEDS_DRAWN[test]}"


def module(name, forward, init="", prelude="", arguments="x"):
    def indented(code):
        return textwrap.indent(textwrap.dedent(code).strip("\n"), " " * 8)

    return (
        f"import torch\nfrom torch import nn\n{textwrap.dedent(prelude)}\n"
        f"class {name}(nn.Module):\n"
        f"    def __init__(self):\n        super().__init__()\n{indented(init)}\n"
        f"    def forward(self, {arguments}):\n{indented(forward)}\n"
    )


def problem(forward="return x.relu()", inputs="torch.randn(32, 64)", **parts):
    functions = f"def get_inputs():\n    return [{inputs}]\ndef get_init_inputs():\n    return []\n"
    return Problem(name="test", source=module("Model", forward, **parts) + functions)


def solution(forward="return x.relu()", **parts):
    return module("ModelNew", forward, **parts)


def request(source=None, against=None, **options):
    options = {"device": "cpu", "mode": "check"} | options
    return Request.from_text(source or solution(), against or problem(), **options)


def judge(source=None, against=None, **options):
    return evaluate(request(source, against, **{"seed": next_seed()} | options))


def words(verdict):
    return " ".join(f"{item.message} {item.hint}" for item in verdict.feedback)


def codes(verdict):
    return [item.code for item in verdict.feedback]


def eventually(condition, patience=20):
    deadline = time.monotonic() + patience
    while not (result := condition()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return result
