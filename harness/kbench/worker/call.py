"""One call of a model: its forward pass, and perhaps its backward pass."""

import base64
import io
import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.autograd import Variable
from torch.utils._pytree import tree_map

from kbench.protocol.layout import Layout
from kbench.protocol.messages import Arguments, Arm
from kbench.worker.entry import Destination, Function
from kbench.worker.errors import whose
from kbench.worker.outputs import NoGradient, flatten
from kbench.worker.weights import named_tensors

# For each parameter of the reference: its name in this model, if it has one, and its shape.
Places = Mapping[str, tuple[str | None, tuple[int, ...]]]


@dataclass(frozen=True)
class Slot:
    """The place of a tensor in a template."""

    position: int


@dataclass(frozen=True)
class Holder:
    """An argument that may hold tensors, such as a dataclass or a module, without them."""

    pickled: bytes

    @classmethod
    def of(cls, value: object, slot: Callable[[Tensor], int]) -> Self:
        class Pickler(pickle.Pickler):
            def persistent_id(self, part: object) -> int | None:
                return slot(part) if isinstance(part, Tensor) else None

        Pickler(file := io.BytesIO()).dump(value)
        return cls(file.getvalue())

    def fill(self, tensors: Sequence[Tensor]) -> object:
        class Unpickler(pickle.Unpickler):
            def persistent_load(self, position: int) -> Tensor:
                return tensors[position]

        return Unpickler(io.BytesIO(self.pickled)).load()


@dataclass(frozen=True)
class Template:
    """A call's arguments but for their tensors."""

    args: list[Any]
    kwargs: dict[str, Any]
    names: list[str]  # Of the tensors, as the reference's forward calls them.
    destinations: list[Destination] = field(default_factory=list)
    device: str = "cpu"

    def dump(self) -> str:
        return base64.b64encode(pickle.dumps(self)).decode()

    @staticmethod
    def load(dumped: str) -> "Template":
        return pickle.loads(base64.b64decode(dumped))

    def fill(self, tensors: Sequence[Tensor]) -> tuple[list[Any], dict[str, Any]]:
        def filled(leaf: object) -> object:
            if isinstance(leaf, Slot):
                return tensors[leaf.position]
            return leaf.fill(tensors) if isinstance(leaf, Holder) else leaf

        return tree_map(filled, (self.args, self.kwargs))

    def allocate(self) -> dict[str, Any]:
        return {"kbench_outputs": [output.allocate(self.device) for output in self.destinations]}


@dataclass(frozen=True)
class Program:
    """What answers a call."""

    forward: Callable[..., object]
    parameters: dict[str, tuple[Tensor | None, tuple[int, ...]]]  # By the reference's names.
    gradients: Callable[[], list[tuple[str, Tensor]]] | None = None  # In place of autograd.
    model: nn.Module | None = None

    @classmethod
    def of(cls, forward: Callable[..., object], model: nn.Module, places: Places) -> Self:
        tensors = named_tensors(model)
        parameters = {k: (tensors.get(at or ""), shape) for k, (at, shape) in places.items()}
        return cls(forward, parameters, model=model)


class Call:
    def __init__(
        self, program: Program, arm: Arm, arguments: Arguments, view: Callable[[Layout], Tensor]
    ) -> None:
        self._program, self._differentiate, self._wanted = program, arm.differentiate, arm.gradients
        template = Template.load(arguments.template)
        self.inputs = list(map(view, arguments.tensors))
        self.incoming = [(name, at, view(place)) for name, at, place in arguments.output_gradients]
        self._sources: dict[str, tuple[Tensor | None, tuple[int, ...]]] = {}
        if arm.differentiate:
            for name, x in zip(template.names, self.inputs, strict=True):
                if x.is_floating_point() or x.is_complex():
                    self._sources[f"{name}.grad"] = (x.requires_grad_(), tuple(x.shape))
            self._sources |= {f"{name}.grad": p for name, p in program.parameters.items()}
        self._args, self._kwargs = template.fill(self.inputs)
        self.has_destinations, self._allocate = False, None
        if template.destinations and isinstance(program.forward, Function):
            with whose(user=True):
                self.has_destinations = program.forward.takes_destinations(len(self._args))
                if self.has_destinations and arm.timed:
                    self._kwargs |= template.allocate()
                elif self.has_destinations:  # Within the call, they get guard bands.
                    self._allocate = template.allocate
        self._result: object = None
        self._found: list[tuple[str, Any]] = []

    @property
    def passes(self) -> list[Callable[[], None]]:
        return [self.forward, self.backward] if self.incoming else [self.forward]

    def forward(self) -> None:
        if self._allocate:
            self._kwargs |= self._allocate()
        torch._C._set_grad_enabled(self._differentiate)
        try:
            self._result = self._program.forward(*self._args, **self._kwargs)
        finally:
            torch._C._set_grad_enabled(False)

    def outputs(self) -> list[tuple[str, object]]:
        return list(flatten(self._result))

    def backward(self) -> None:
        if self._program.gradients:
            self._found = self._program.gradients()
            return
        leaves = self.outputs()
        by_name, outputs, incoming = dict(leaves), [], []
        for name, position, values in self.incoming:
            y = by_name.get(name, leaves[position][1] if position < len(leaves) else None)
            if isinstance(y, Tensor) and y.requires_grad:
                outputs.append(y)
                incoming.append(_fitted(values, y))
        sources = {
            name: x
            for name, (x, _) in self._sources.items()
            if x is not None and x.requires_grad and (self._wanted is None or name in self._wanted)
        }
        if outputs and sources:
            # What `torch.autograd.grad` calls, without its checks, which import SymPy.
            found = Variable._execution_engine.run_backward(
                tuple(outputs), tuple(incoming), False, False, tuple(sources.values()), True, False
            )
            self._found = list(zip(sources, found, strict=True))

    def gradients(self) -> list[tuple[str, object]]:
        if self._program.gradients:
            return list(self._found)
        found = {name: grad for name, grad in self._found if grad is not None}
        return [
            (name, _dense(found[name]).reshape(self._sources[name][1]))
            if name in found
            else (name, NoGradient())
            for name in (found if self._wanted is None else self._wanted)
        ]


def _fitted(values: Tensor, output: Tensor) -> Tensor:
    """The values were drawn for an earlier output, and an output's size may follow the data."""
    if (count := output.numel()) != len(values):
        values = values.repeat(-(-count // len(values)))[:count]
    return values.view(output.shape).to(output.dtype)


def _dense(gradient: Tensor) -> Tensor:
    return gradient.to_dense() if gradient.is_sparse else gradient
