"""A verdict in the form of KernelBench's result."""

import statistics
from typing import Any

from pydantic import BaseModel, ConfigDict

from kbench.frontends.batch.metrics import geometric_mean
from kbench.schema.verdict import Times, Verdict

MARK = "kbench"
"""The key of `metadata` that holds what KernelBench has no field for."""


class KernelExecResult(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True, defer_build=True)

    compiled: bool = False
    """Whether it built and loaded."""
    correctness: bool = False
    metadata: dict[str, Any] = {}
    runtime: float = -1.0
    """The solution's median time in ms, or -1.0."""
    runtime_stats: dict[str, Any] = {}
    ref_runtime: float = -1.0
    """The reference's, from the same card. Over `runtime`, it gives the verdict's speedup."""
    ref_runtime_stats: dict[str, Any] = {}


def from_verdict(verdict: Verdict) -> KernelExecResult:
    unbuilt = verdict.status in ("invalid", "compile_error")
    result = KernelExecResult(
        compiled=verdict.ok or not (unbuilt or verdict.stage in ("source", "build", "load")),
        correctness=verdict.status in ("passed", "correct"),
        metadata={"hardware": verdict.machine.card, "device": verdict.machine.device},
    )
    if result.correctness and verdict.speedup and verdict.timings:
        where = dict(result.metadata)
        result.runtime_stats = _stats([t.solution for t in verdict.timings]) | where
        result.ref_runtime_stats = _stats([t.reference for t in verdict.timings]) | where
        result.runtime = result.runtime_stats["median"]
        result.ref_runtime = result.runtime * verdict.speedup
    if not verdict.ok:
        key = "correctness_issue" if verdict.status == "incorrect" else "runtime_error"
        key = key if result.compiled else "compilation_error"
        result.metadata |= {key: verdict.summary, f"{key}_name": cause(verdict)}
    fields = {"schema_version", "id", "status", "speedup", "ranked", "unranked_reason", "rules"}
    fields |= {"backward"} if verdict.backward else set()
    result.metadata[MARK] = verdict.model_dump(mode="json", include=fields)
    return result


def cause(verdict: Verdict) -> str:
    errors = (item.code for item in verdict.feedback if item.level == "error")
    return "" if verdict.ok else next(errors, verdict.status)


def _stats(shapes: list[Times]) -> dict[str, Any]:
    """In ms. Several timed shapes are combined as their speedups are."""

    def over_shapes(name: str) -> float:
        values = [getattr(times, f"{name}_us") / 1000 for times in shapes]
        return geometric_mean(values) if values[1:] and min(values) > 0 else statistics.mean(values)

    names = {"mean": "mean", "median": "median", "std": "stdev", "min": "min", "max": "max"}
    trials = sum(len(times.samples_us) for times in shapes)
    return {key: over_shapes(name) for key, name in names.items()} | {"num_trials": trials}
