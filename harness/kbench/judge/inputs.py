"""Draw a problem's inputs from a secret seed."""

import contextlib
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

import torch
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

from kbench.errors import ProblemError
from kbench.judge.compare import identical
from kbench.model import setup
from kbench.schema.problem import Shape

_VARIATION = 0.05


@dataclass(frozen=True)
class Inputs:
    """The arguments of one call."""

    leaves: list[Any]
    structure: TreeSpec

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [leaf for leaf in self.leaves if isinstance(leaf, torch.Tensor)]

    @property
    def bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    def with_tensors(self, tensors: Sequence[object]) -> "Inputs":
        others = iter(tensors)
        leaves = [next(others) if isinstance(x, torch.Tensor) else x for x in self.leaves]
        return replace(self, leaves=leaves)

    def rebuild(self, tensors: Sequence[object]) -> list[Any]:
        """The argument list, with these in the places of its tensors."""
        return tree_unflatten(self.with_tensors(tensors).leaves, self.structure)


class Source:
    def __init__(self, problem: ModuleType, secret: str, device: str, precision: str) -> None:
        self._problem, self._secret, self._device = problem, secret, device
        self._cast = setup.CASTS.get(precision)
        self._drawn_on = device
        self._fixed: bool | None = None

    def derive(self, label: str) -> int:
        """Each draw has a seed of its own, and none can be worked out from another."""
        return int.from_bytes(hashlib.sha256(f"{self._secret}/{label}".encode()).digest()[:8]) >> 1

    def seed(self, label: str) -> None:
        setup.seed(self.derive(label))

    def draw(self, shape: Shape, label: str, home: str) -> Inputs:
        inputs = self._draw(shape, label, home)
        if self._fixed is None:
            first, second = inputs.tensors, self._draw(shape, f"{label}/again", home).tensors
            self._fixed = bool(first) and all(
                a.shape == b.shape and identical(a, b) for a, b in zip(first, second, strict=False)
            )
        if not self._fixed:
            return inputs
        self.seed(f"{label}/variation")
        return inputs.with_tensors([_varied(tensor) for tensor in inputs.tensors])

    @property
    def fixed(self) -> bool:
        """Whether `get_inputs` gives the same values each time, so that they had to be varied."""
        return bool(self._fixed)

    def _draw(self, shape: Shape, label: str, home: str) -> Inputs:
        self.seed(f"{shape.name}/{label}")
        try:
            with torch.device(self._drawn_on), _own_seeds_ignored():
                arguments = self._problem.get_inputs(**shape.arguments(self._device))
            arguments = [arguments] if isinstance(arguments, torch.Tensor) else list(arguments)
        except Exception as error:
            short = isinstance(error, torch.OutOfMemoryError) and home == "cuda"
            if short or isinstance(error, ProblemError):
                raise
            if self._drawn_on == "cpu":
                raise ProblemError(f"The problem's get_inputs fails: {error!r}.") from error
            self._drawn_on = "cpu"  # It needs the host, for NumPy or a generator of its own.
            return self._draw(shape, label, home)
        inputs = Inputs(*tree_flatten(arguments))
        return inputs.with_tensors([self._placed(tensor, home) for tensor in inputs.tensors])

    def _placed(self, tensor: torch.Tensor, home: str) -> torch.Tensor:
        if tensor.layout != torch.strided:
            raise ProblemError("The problem has a sparse input. Pass its parts as dense tensors.")
        return tensor.detach().to(home, self._cast if tensor.is_floating_point() else None)


@contextlib.contextmanager
def _own_seeds_ignored() -> Iterator[None]:
    """A problem that seeds itself would give every call the same, public inputs."""
    real = torch.manual_seed
    torch.manual_seed = lambda seed: torch.default_generator
    try:
        yield
    finally:
        torch.manual_seed = real


def _varied(tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_floating_point():
        return tensor
    return tensor * (1 - _VARIATION * torch.rand_like(tensor))
