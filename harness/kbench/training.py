"""Rewards for training a model to write kernels."""

import math
from collections.abc import Mapping
from typing import Any

from kbench.errors import UsageError
from kbench.formats import catalog
from kbench.frontends.executor import Executor
from kbench.schema import text
from kbench.schema.problem import Problem
from kbench.schema.request import Request
from kbench.schema.verdict import Verdict

__all__ = ["compute_score", "reward"]

_RIGHT = 0.1  # A copy of the reference earns this, so any right kernel of its own must earn more.
_RANKED = 0.3
_MOST_SPEEDUP = 31  # One problem with a slow reference must not outweigh a whole batch.


def reward(verdict: Verdict) -> float:
    """0 unless the solution is right; 0.1 if it is not ranked; else 0.3 + log2(1 + speedup).

    The speedup is the low end of its confidence interval, so that noise earns nothing, and counts
    up to 31. So a reward is at most 5.3.
    """
    if verdict.status not in ("passed", "correct"):
        return 0.0
    if verdict.status != "passed" or not verdict.ranked or verdict.speedup is None:
        return _RIGHT
    speedup = verdict.interval[0] if verdict.interval else verdict.speedup
    return _RANKED + math.log2(1 + min(max(speedup, 0), _MOST_SPEEDUP))


def compute_score(
    data_source: str,
    solution_str: str,
    ground_truth: str,
    extra_info: Mapping[str, Any] | None = None,
    *,
    server: str | None = None,
    options: Mapping[str, Any] | None = None,
    **_from_the_trainer: Any,
) -> float:
    """The reward of a model's whole reply, in the form that verl calls.

    `ground_truth` is a registered problem's name, or the source of a KernelBench problem.
    `server` is the URL of a `kbench serve`, which takes names only. `options` are fields of
    `kbench.Options`. A fault that is not the solution's raises a `KbenchError`: it is never a 0.
    """
    if not isinstance(ground_truth, str) or not isinstance(solution_str, str):
        raise UsageError("solution_str and ground_truth must be strings.")
    named = "\n" not in ground_truth
    if server:
        from kbench.frontends.server import remote

        if not named:
            raise UsageError("A server takes a problem's name as ground_truth, not its source.")
        code = text.normalise(solution_str)
        fields = {**(options or {}), "kernel_code": code, "problem": ground_truth}
        return reward(remote.evaluate(server, **fields))
    if named:
        problem = catalog.by_name(ground_truth)
    else:
        problem = Problem(name=str(data_source), source=text.normalise(ground_truth))
        problem.parse()
    return reward(Executor().evaluate(Request.from_text(solution_str, problem, **(options or {}))))
