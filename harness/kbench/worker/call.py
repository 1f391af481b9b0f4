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

from kbench.numerics.compare import identical
from kbench.protocol.layout import Layout
from kbench.protocol.messages import Arguments, Arm, TrainersUse
from kbench.worker import trainer
from kbench.worker.entry import Destination, Function
from kbench.worker.errors import whose
from kbench.worker.outputs import NoGradient, flatten
from kbench.worker.weights import named_tensors

# For each parameter of the reference: its name in this model, if it has one, and its shape.
Places = Mapping[str, tuple[str | None, tuple[int, ...]]]
# Likewise for each running statistic, with its value before any call.
Statistics = Mapping[str, tuple[str | None, Tensor]]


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
    use: TrainersUse | None = None
    second: "Template | None" = None  # Of a second forward pass, before either backward pass.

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
    statistics: Statistics = field(default_factory=dict)

    @classmethod
    def of(
        cls, forward: Callable[..., object], model: nn.Module, places: Places, running: Statistics
    ) -> Self:
        tensors = named_tensors(model)
        parameters = {k: (tensors.get(at or ""), shape) for k, (at, shape) in places.items()}
        return cls(forward, parameters, model=model, statistics=running)

    def restart_statistics(self) -> None:
        tensors = named_tensors(self.model) if self.model is not None and self.statistics else {}
        for place, start in self.statistics.values():
            if place in tensors:
                tensors[place].copy_(start.reshape(tensors[place].shape))
        for name, tensor in tensors.items():
            if name.endswith("num_batches_tracked"):
                tensor.zero_()

    def changed_statistics(self) -> dict[str, Tensor]:
        tensors = {} if self.model is None else named_tensors(self.model)
        now = {
            name: (tensors[place].detach().reshape(start.shape), start)
            for name, (place, start) in self.statistics.items()
            if place in tensors
        }
        return {name: x.clone() for name, (x, start) in now.items() if (x != start).any()}


class Call:
    def __init__(
        self, program: Program, arm: Arm, arguments: Arguments, view: Callable[[Layout], Tensor]
    ) -> None:
        self._program, self._differentiate, self._wanted = program, arm.differentiate, arm.gradients
        template = Template.load(arguments.template)
        self.inputs, self._use = list(map(view, arguments.tensors)), template.use
        self.incoming = [(name, at, view(place)) for name, at, place in arguments.output_gradients]
        self._sources: dict[str, tuple[Tensor | None, tuple[int, ...]]] = {}
        if arm.differentiate:
            for name, x in zip(template.names, self.inputs, strict=True):
                if x.is_floating_point() or x.is_complex():
                    self._sources[f"{name}.grad"] = (x.requires_grad_(), tuple(x.shape))
            self._sources |= {f"{name}.grad": p for name, p in program.parameters.items()}
            self._zero_grad()
        if self._use == "running statistics":
            program.restart_statistics()
        self._arguments = [t.fill(self.inputs) for t in (template, template.second) if t]
        self.has_destinations, self._allocate = False, None
        if template.destinations and isinstance(program.forward, Function):
            with whose(user=True):
                args, kwargs = self._arguments[0]
                self.has_destinations = program.forward.takes_destinations(len(args))
                if self.has_destinations and arm.timed:
                    kwargs |= template.allocate()
                elif self.has_destinations:  # Within the call, they get guard bands.
                    self._allocate = template.allocate
        self._results: list[object] = []
        self._ready: list[tuple[str, Tensor]] = []
        self.overwritten: list[str] = []  # Outputs, by the backward pass. Seen in one use alone.

    @property
    def passes(self) -> list[Callable[[], None]]:
        return [self.forward, self.backward] if self.incoming else [self.forward]

    def forward(self) -> None:
        if self._use == "changed weights":
            self._change_weights(2)
        torch._C._set_grad_enabled(self._differentiate)
        self._results = []
        try:
            for args, kwargs in self._arguments:
                if self._allocate:
                    kwargs |= self._allocate()
                self._results.append(self._program.forward(*args, **kwargs))
        finally:
            torch._C._set_grad_enabled(False)
            if self._use == "changed weights" and not (self.incoming and self._results):
                self._change_weights(0.5)

    def outputs(self) -> list[tuple[str, object]]:
        return list(flatten(self._results[0]))

    def backward(self) -> None:
        if self._program.gradients:
            self._ready = self._program.gradients()
            return
        watched = self.outputs() if self._use == "two forward passes" else []
        before = [(name, y.detach(), y.clone()) for name, y in watched if isinstance(y, Tensor)]
        try:
            for result in self._results:
                self._backward(list(flatten(result)))
        finally:
            if self._use == "changed weights":
                self._change_weights(0.5)
        self.overwritten = [name for name, y, copy in before if not identical(y, copy)]

    def gradients(self) -> list[tuple[str, object]]:
        """It takes them out of `.grad`. The running statistics follow, if they are checked."""
        if self._program.gradients:
            return list(self._ready)
        found: dict[str, object] = {
            name: _dense(x.grad).reshape(shape)
            for name, (x, shape) in self._sources.items()
            if x is not None and x.is_leaf and x.grad is not None
        }
        self._zero_grad()
        if self._use == "running statistics":
            found |= self._program.changed_statistics()
        wanted = found if self._wanted is None else self._wanted
        return [(name, found.get(name, NoGradient())) for name in wanted]

    def _backward(self, leaves: list[tuple[str, object]]) -> None:
        by_name, outputs, incoming = dict(leaves), [], []
        for name, position, values in self.incoming:
            y = by_name.get(name, leaves[position][1] if position < len(leaves) else None)
            if isinstance(y, Tensor) and y.requires_grad:
                outputs.append(y)
                incoming.append(trainer.laid_out(_fitted(values, y), self._use))
        if len(self._results) > 1:  # Else `.grad` may take over their memory, and then add to it.
            incoming = [gradient.clone() for gradient in incoming]
        if outputs:  # What `torch.autograd.backward` calls, without its checks, which import SymPy.
            Variable._execution_engine.run_backward(
                tuple(outputs), tuple(incoming), False, False, (), True, True
            )

    def _zero_grad(self) -> None:
        own = () if self._program.model is None else self._program.model.parameters()
        for x in (*own, *(x for x, _ in self._sources.values())):
            if x is not None:
                x.grad = None

    def _change_weights(self, factor: float) -> None:
        trainer.step((x for x, _ in self._program.parameters.values()), factor)


def _fitted(values: Tensor, output: Tensor) -> Tensor:
    """The values were drawn for an earlier output, and an output's size may follow the data."""
    if (count := output.numel()) != len(values):
        values = values.repeat(-(-count // len(values)))[:count]
    return values.view(output.shape).to(output.dtype)


def _dense(gradient: Tensor) -> Tensor:
    return gradient.to_dense() if gradient.is_sparse else gradient
