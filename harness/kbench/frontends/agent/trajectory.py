"""A stored trajectory: all that one model said and was told while it worked on one problem.

<run>/trajectories/<problem>/trajectory.json
<run>/verdicts/<id>/    its one stored run: the best, or else the last
"""

from datetime import datetime
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from kbench.schema.verdict import Identity, Mode, PrecisionName, Record, Rules, Status, Verdict
from kbench.storage import store

TRAJECTORY = "trajectory.json"

Stop = Literal[
    "target",  # A ranked solution reached the speedup that was asked for.
    "done",  # The model had nothing more to submit.
    "turns",
    "tokens",
    "time",
    "context",  # The conversation no longer fits the model.
]


class Seconds(Record):
    total: float = 0
    model: float = 0
    """Waiting for the endpoint, retries included."""
    tool: float = 0


class Tokens(Record):
    input: int = 0
    output: int = 0
    total: int = 0
    estimated: bool = False
    """The endpoint gave no count, so this one is from the length of the text."""


class Outcome(Record):
    """The gist of one verdict."""

    id: str
    mode: Mode = "full"
    status: Status
    speedup: float | None = None
    ranked: bool = False

    @classmethod
    def of(cls, verdict: Verdict) -> "Outcome":
        return cls.model_validate(verdict, from_attributes=True)

    @property
    def merit(self) -> tuple[bool, bool, bool, float]:
        """Orders verdicts: ranked, then right, then submitted in full, then by speed."""
        return self.ranked, self.status == "passed", self.mode == "full", self.speedup or 0


class Call(Record):
    """One use of a tool. Its texts come from a model or a solution: treat them as data."""

    id: str | None = None
    """The id of the tool call. Null for a code block that was submitted for the model."""
    tool: str
    arguments: str
    """As the model wrote them, which may not be JSON."""
    reply: str | None = None
    """What the model was told. Null until the tool has answered."""
    verdict: Outcome | None = None
    extra: dict[str, Any] = Field(default_factory=dict)
    """Fields of the endpoint's own, which it expects back."""


class Turn(Record):
    """One reply of the model, and the answers to it."""

    number: int
    """From 1."""
    status: Status | None = None
    """Of the turn's best verdict. Null if nothing was judged."""
    speedup: float | None = None
    ranked: bool = False
    seconds: Seconds = Field(default_factory=Seconds)
    tokens: Tokens = Field(default_factory=Tokens)
    content: str = ""
    finish_reason: str | None = None
    """As the endpoint gave it. `length` marks a reply that was cut off."""
    calls: list[Call] = Field(default_factory=list)
    notice: str = ""
    """What the model was told besides the tools' replies."""
    extra: dict[str, Any] = Field(default_factory=dict)
    """Fields of the endpoint's own, such as the model's reasoning, which it expects back."""


class Trajectory(Record):
    schema_version: Literal[1] = 1
    created: datetime
    problem: Identity
    model: str
    rules: Rules = "kbench"
    precision: PrecisionName = "native"
    tools: bool = True
    """Whether the model is offered tools. Without them it answers with a code block."""
    system: str = ""
    prompt: str = ""
    turns: list[Turn] = Field(default_factory=list)
    kept: Outcome | None = None
    """The run under `verdicts/`: the best, or the last if none was right."""
    stop: Stop | None = None
    """Why the loop ended. Null if it is running or was interrupted."""

    @property
    def seconds(self) -> float:
        return sum(turn.seconds.total for turn in self.turns)

    @property
    def tokens(self) -> int:
        return sum(turn.tokens.total for turn in self.turns)


def load(path: Path) -> Trajectory:
    """Read a trajectory from its file or its folder."""
    return store.read(path / TRAJECTORY if path.is_dir() else path, Trajectory)
