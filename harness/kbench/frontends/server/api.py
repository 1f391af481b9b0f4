"""The bodies of the REST interface, shared by the server and its client."""

from datetime import datetime
from typing import Literal

from pydantic import ConfigDict, Field

from kbench import errors
from kbench.schema.verdict import Baseline, Mode, PrecisionName, Record, Rules, Status, Verdict

State = Literal["queued", "running", "done", "failed", "cancelled"]
MAX_BODY_BYTES = 4 << 20  # The largest source, with room for JSON's escapes.
MAX_BATCH = 1024


class Busy(errors.KbenchError):
    """The queue is full, or the server is leaving. Nothing was accepted."""

    retry_after_s = 2


class Submission(Record):
    """An option that is left out has the server's value."""

    model_config = ConfigDict(
        extra="forbid", defer_build=False
    )  # FastAPI warns of a deferred body.

    kernel_code: str
    """Python that defines ModelNew, a fenced block, or a whole chat reply."""
    problem: str | None = Field(default=None, max_length=200)
    """A registered name. By default the server's one problem, or found from the code."""
    problem_source: str | None = None
    """A KernelBench problem's Python, if the server accepts problems. `problem` then names it."""
    name: str = Field(default="solution", max_length=200)
    mode: Mode = "full"
    device: Literal["cpu", "cuda"] | None = None
    timeout: float | None = Field(default=None, gt=0)
    """Seconds for the solution's own code; at most the server's limit."""
    precision: PrecisionName | None = None
    rules: Rules | None = None
    baselines: tuple[Baseline, ...] = Field(default=(), max_length=2)
    stock_only: bool = False
    stock_build: bool = False
    backward: bool | None = None
    """Check the gradients too, and time both passes together."""
    sanitize: bool | None = None
    """Run compute-sanitizer. By default, only after a kernel's fault or outputs that vary."""
    ncu: bool | None = None
    """Read the kernels' counters with Nsight Compute."""
    shapes: tuple[str, ...] = Field(default=(), max_length=100)
    """Judge only these of the problem's shapes."""


class Batch(Record):
    model_config = ConfigDict(extra="forbid", defer_build=False)

    submissions: list[Submission] = Field(min_length=1, max_length=MAX_BATCH)


class Fault(Record):
    """Why there is no verdict. It says nothing about the solution."""

    error: str
    """The kind: `UsageError`, `ProblemError`, `MachineError`, `HarnessError` or `Busy`."""
    message: str
    cause: str | None = None
    """A narrower kind that a solution can bring about: `MissingBackEnd` or `WorkerError`."""

    @classmethod
    def of(cls, error: errors.KbenchError) -> "Fault":
        message = str(error).encode(errors="replace").decode()
        kind = type(error)
        if kind in (errors.MissingBackEnd, errors.WorkerError):
            return cls(error=kind.__bases__[0].__name__, message=message, cause=kind.__name__)
        return cls(error=kind.__name__, message=message)

    def exception(self) -> errors.KbenchError:
        kinds = [*errors.KbenchError.__subclasses__(), errors.MissingBackEnd, errors.WorkerError]
        named = {kind.__name__: kind for kind in kinds}
        return named.get(self.cause or self.error, errors.HarnessError)(self.message)


class Job(Record):
    id: str
    state: State
    created: datetime
    stage: str | None = None
    """What a running job is doing."""
    verdict: Verdict | None = None
    """Of a job that is `done`. Its seed is blank."""
    fault: Fault | None = None
    """Of a job that `failed`."""

    @property
    def open(self) -> bool:
        return self.state in ("queued", "running")

    def result(self) -> Verdict:
        """The verdict of a job that has ended, or the error that stands for it."""
        if self.verdict:
            return self.verdict
        raise self.fault.exception() if self.fault else errors.Cancelled("The job was cancelled.")


class JobSummary(Record):
    id: str
    state: State
    created: datetime
    problem: str | None
    """Null, as is `name`, for a job that failed or was cancelled."""
    name: str | None
    status: Status | None
    speedup: float | None


class Health(Record):
    status: Literal["ok"] = "ok"
    version: str
    queued: int
    running: int
    capacity: int
    """How many jobs may be queued or running."""
    workers: int
    """How many jobs run at once."""
    device: Literal["cpu", "cuda"]


class ProblemInfo(Record):
    name: str
    summary: str
