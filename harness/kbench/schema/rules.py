"""The tolerances by which other harnesses decide."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from kbench.schema.problem import Problem, Shape, Tolerance
from kbench.schema.verdict import Format, Rules

NAMES: dict[Format, str] = {
    "flashinfer": "flashinfer-bench",
    "sol-execbench": "SOL-ExecBench",
    "gpumode": "GPU MODE",
}


class SolTolerance(BaseModel):
    """A workload's `tolerance`, with SOL-ExecBench's defaults."""

    model_config = ConfigDict(allow_inf_nan=False, defer_build=True)

    max_atol: float = Field(default=0.01, ge=0)
    max_rtol: float = Field(default=0.01, ge=0)
    required_matched_ratio: float = Field(default=0.99, gt=0, le=1)
    # Many published workloads spell it so. SOL-ExecBench's own harness overlooks that.
    required_match_ratio: float | None = Field(default=None, gt=0, le=1)
    max_error_cap: float | None = Field(default=None, ge=0)
    allow_negative_inf: bool = False

    def as_applied(self) -> Tolerance:
        return Tolerance(
            rtol=self.max_rtol,
            atol=self.max_atol,
            matching=self.required_matched_ratio,
            cap=self.max_error_cap,
            non_finite="negative" if self.allow_negative_inf else "refused",
            refuse_zeros=True,
        )

    def as_meant(self) -> Tolerance:
        """A solution is not blamed for an infinity that the reference has too."""
        update: dict[str, Any] = {"non_finite": "matched"}
        if self.required_match_ratio and "required_matched_ratio" not in self.model_fields_set:
            update["matching"] = self.required_match_ratio
        return self.as_applied().model_copy(update=update)


def tolerance(problem: Problem, shape: Shape, rules: Rules) -> Tolerance | None:
    """The one that decides, if any. A problem's checker comes before it."""
    origin, stated = problem.origin, shape.tolerance or problem.settings.tolerance
    if rules == "flashinfer":
        moe = origin and (origin.op_type == "moe" or "moe_fp8_block_scale" in origin.definition)
        share = 0.95 if moe else 1
        return Tolerance(rtol=0.01, atol=0.01, matching=share, either=True, non_finite="refused")
    if rules == "sol-execbench":
        record: Mapping[str, Any] = origin.records.get(shape.name, {}) if origin else {}
        return SolTolerance.model_validate(record.get("tolerance") or {}).as_applied()
    if rules == "gpumode":
        return stated or Tolerance(rtol=1e-5, atol=1e-8)
    return stated
