"""What goes into one call of a model, and what comes out. All tensors are the judge's own."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from kbench.devices.base import Reading
from kbench.protocol.layout import Home, Layout
from kbench.protocol.messages import (
    WEIGHT_SEED,
    Arguments,
    Construct,
    Described,
    Drawn,
    Leaf,
    Overrun,
)
from kbench.schema.verdict import Dropout


@dataclass(frozen=True, eq=False)
class Weights:
    """The reference's, for one set of the constructor's arguments."""

    init: dict[str, Any]
    described: Described
    values: list[Tensor]
    dropout: Dropout = "off"

    @property
    def bytes(self) -> int:
        return sum(value.nbytes for value in self.values)

    def command(self, places: list[Layout]) -> Construct:
        """`places` are where the worker finds the values."""
        described = self.described
        return Construct(
            init=self.init,
            weights=described.weights,
            values=places,
            training=described.training,
            dropout=self.dropout,
            attributes=described.attributes,
        )


@dataclass(frozen=True)
class Inputs:
    weights: Weights
    template: str
    tensors: list[Tensor]
    widenable: tuple[int, ...] = ()
    fixed: bool = False
    homes: tuple[Home, ...] = ()
    stretched: bool = False
    has_range: bool = False
    seed: int = WEIGHT_SEED  # Of the random numbers that the call itself draws.
    label: str = ""  # From which its seed was derived.
    differentiate: bool = False
    # For a backward pass: flat random values under the name and position of each output.
    output_gradients: list[tuple[str, int, Tensor]] = field(default_factory=list)
    spare: "Inputs | None" = None  # With little memory, for a call that only allocates.

    @classmethod
    def of(cls, weights: Weights, drawn: Drawn, tensors: list[Tensor]) -> "Inputs":
        facts = (tuple(drawn.widenable), drawn.fixed, tuple(drawn.homes), drawn.stretched)
        return cls(weights, drawn.template, tensors, *facts, drawn.has_range)

    def arguments(self, places: list[Layout]) -> Arguments:
        """`places` are where the worker finds `all_tensors`, or `tensors` alone."""
        count = len(self.tensors)
        late = zip(self.output_gradients, places[count:], strict=False)
        return Arguments(
            template=self.template,
            tensors=places[:count],
            output_gradients=[(name, at, place) for (name, at, _), place in late],
            seed=self.seed,
        )

    @property
    def all_tensors(self) -> list[Tensor]:
        return self.tensors + [values for _, _, values in self.output_gradients]

    @property
    def bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.all_tensors)


@dataclass
class Call:
    outputs: dict[str, Tensor] = field(default_factory=dict)
    gradients: dict[str, Tensor] = field(default_factory=dict)
    changed: dict[int, Tensor] = field(default_factory=dict)  # Inputs, by position.
    spoiled: list[str] = field(default_factory=list)  # Outputs whose incoming gradient changed.
    damaged_gap: int | None = None  # The input nearest to memory that was written between them.
    place: int = 0  # Of its inputs in the arena.
    reading: Reading | None = None
    any_type: bool = False  # An answer may have other types than these outputs.
    # The rest are claims, with one entry for each pass.
    leaves: dict[str, Leaf] = field(default_factory=dict)
    stopwatch_us: list[float] = field(default_factory=list)
    host_us: list[float | None] = field(default_factory=list)
    loop_us: float | None = None  # For all passes together.
    peak_bytes: list[int | None] = field(default_factory=list)
    saved_bytes: int | None = None
    copied: bool = False
    overrun: Overrun | None = None
    overwritten: list[str] = field(default_factory=list)  # Outputs, by the backward pass.
    changed_state: bool = False
    drew: bool = False
    flops: int = 0

    @property
    def bytes(self) -> int:
        return sum(tensor.nbytes for tensor in (self.outputs | self.gradients).values())

    def results(self, expected: "Call", inputs: Inputs) -> dict[str, Tensor]:
        """Outputs, gradients and the inputs that `expected` changed, under `expected`'s names."""
        found = dict(zip(expected.outputs, self.outputs.values(), strict=False))
        found |= {name: y for name, y in self.gradients.items() if name in expected.gradients}
        for position in expected.changed:
            found[after_the_call(position)] = self.changed.get(position, inputs.tensors[position])
        return found

    def results_like(self, expected: "Call", inputs: Inputs) -> dict[str, Tensor]:
        """Those of `results` that have the shapes of `expected`'s."""
        if len(self.outputs) != len(expected.outputs):
            return {}
        own, wanted = self.results(expected, inputs), expected.results(expected, inputs)
        return {name: y for name, y in own.items() if y.shape == wanted[name].shape}


def after_the_call(position: int) -> str:
    return f"input {position} after the call"
