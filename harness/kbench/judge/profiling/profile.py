"""Trace one call at a timed shape."""

from kbench.judge.correctness.checks import Checks
from kbench.judge.correctness.plans import Plan
from kbench.judge.workers.worker import Raised, TimedOut
from kbench.protocol.messages import Profiled
from kbench.schema.problem import Shape

_PATIENCE_S = 10  # Beyond all the time that the solution has taken so far.


def trace(checks: Checks, shape: Shape, timeout: float) -> Profiled:
    """The solution's claim. It has passed every check, so a fault here may be the profiler's."""
    solution, worker = checks.solution, checks.solution.worker
    if worker.broken:
        return Profiled()
    inputs = checks.draw(Plan("profile", "timed", shape))
    worker.budget_s = min(worker.budget_s, timeout - worker.budget_s + _PATIENCE_S)
    try:
        return solution.profile(inputs, checks.stock[shape.name][0])
    except (TimedOut, Raised):
        return Profiled()
    finally:
        checks.start_anew()
