"""The cases: how the inputs of each are drawn, and what to call it."""

from dataclasses import dataclass
from typing import Literal

from kbench.judge.workers.calls import Call, Inputs
from kbench.protocol.messages import Widening
from kbench.schema.problem import Shape

SIGNS: Widening = "mixed signs"
RESCALINGS: dict[Widening, str] = {
    "large values": "multiplied its random draws by 16",
    "small values": "divided its random draws by 256",
    "a scale per row": "scaled each row of its random draws by 1/64 to 16",
    "outliers": "multiplied a few of its random values by 128",
}


@dataclass(frozen=True)
class Plan:
    name: str
    kind: Literal["stock", "wider", "listed", "timed"]
    shape: Shape
    changes: tuple[tuple[Widening, tuple[int, ...]], ...] = ()  # With the inputs that each reaches.

    @property
    def rescaled(self) -> bool:
        return any(change != SIGNS for change, _ in self.changes)

    @property
    def uneven(self) -> bool:
        """Whether some places, chosen at random, have larger values than the others."""
        return any(change in ("a scale per row", "outliers") for change, _ in self.changes)

    @property
    def key(self) -> str:
        """Cases with one key have one distribution, and so one limit."""
        return f"{self.shape.name}/{self.changes}"

    def __str__(self) -> str:
        done = " and ".join(
            RESCALINGS.get(c, "gave its draws random signs") for c, _ in self.changes
        )
        return {
            "stock": f"the problem's own inputs ({self.name})",
            "wider": f"the problem's inputs with {self.name} (kbench {done})",
            "listed": f"the case '{self.name}'",
            "timed": f"a timed call ({self.name}), after passing the earlier checks",
        }[self.kind]


@dataclass
class Trial:
    """One input, and what both sides made of it."""

    plan: Plan
    inputs: Inputs
    earlier: list[Inputs]  # For a model with state: those since it was constructed.
    expected: Call
    actual: Call
