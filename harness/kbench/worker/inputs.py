"""Draw a problem's inputs."""

import functools
import inspect
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any, get_args

import torch
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_unflatten

from kbench.protocol.layout import homes_of, strided_copy, write
from kbench.protocol.messages import Draw, Drawn, Rescaling, Stretch, TrainersUse
from kbench.worker import setup, wider
from kbench.worker.call import Holder, Slot, Template
from kbench.worker.random_functions import UNIFORM
from kbench.worker.watch import sample

_VARIATION = 0.05
_HOST = "cpu"


@dataclass(frozen=True)
class Study:
    """What two draws with the same arguments show about a problem's inputs."""

    draws: dict[int, set[int]]  # For an input's position, the random draws that may be widened.
    foreign: list[int]  # Inputs of real numbers that come from no draw of torch's.
    fixed: bool  # All inputs are the same each time.
    has_range: bool  # One of those draws is uniform, and would leave its range.

    @property
    def widenable(self) -> list[int]:
        return sorted({*self.draws, *self.foreign})

    def changed_draws(self, command: Draw) -> wider.Draws:
        changes = defaultdict[int, list[Rescaling]](list)
        for change, positions in _among(command, Rescaling):
            for number in self._behind(positions):
                changes[number].append(change)
        stretch, positions = next(iter(_among(command, Stretch)), (None, ()))
        return wider.Draws(command.seed, changes, stretch, self._behind(positions))

    def _behind(self, positions: Sequence[int]) -> set[int]:
        return {number for position in positions for number in self.draws.get(position, ())}


class Source:
    def __init__(self, problem: ModuleType, device: str, precision: str) -> None:
        self._problem, self._device = problem, device
        self._cast = setup.CASTS.get(precision)
        self._drawn_on = device
        self._studies: dict[str, Study] = {}

    def draw(self, command: Draw) -> tuple[Drawn, list[torch.Tensor]]:
        """The reply still lacks its tensors."""
        key = json.dumps(command.arguments, sort_keys=True)
        if key not in self._studies:
            self._studies[key] = self._study(command.arguments)
        study = self._studies[key]
        draws = study.changed_draws(command)
        template, tensors = self._split(self._run(command.arguments, draws))
        for position in (n for n in study.foreign if n < len(tensors)):
            if study.fixed:
                tensors[position] = _varied(tensors[position])
            if own := [c for c, positions in _among(command, Rescaling) if position in positions]:
                tensors[position] = wider.directly(tensors[position], own)
        for use, _ in _among(command, TrainersUse):
            template = replace(template, use=use)
        if template.use == "two forward passes":
            again = self._run(command.arguments, wider.Draws(command.seed + 1, {}))
            second, more = self._split(again, first=len(tensors))
            names = [*template.names, *(f"{name} of the second pass" for name in second.names)]
            template, tensors = replace(template, names=names, second=second), tensors + more
        if describe := getattr(self._problem, "get_destinations", None):
            destinations = describe(**command.arguments)
            template = replace(template, destinations=destinations, device=self._device)
        placed = list(map(self._placed, tensors))
        reply = Drawn(
            template=template.dump(),
            tensors=[],
            homes=homes_of(tensors, [x.itemsize for x in placed]),
            widenable=study.widenable,
            stretched=draws.stretched,
            fixed=study.fixed,
            has_range=study.has_range,
        )
        return reply, placed

    def _study(self, arguments: dict[str, Any]) -> Study:
        samples = [sample(x) for x in self._split(self._run(arguments, wider.Draws(0, {})))[1]]
        traced = wider.TracedDraws(1)
        tensors = self._split(self._run(arguments, traced))[1]
        varies = [sample(x) != earlier for x, earlier in zip(tensors, samples, strict=False)]
        fixed = bool(tensors) and not any(varies) and not traced.kinds
        real = [n for n, x in enumerate(tensors[: len(varies)]) if _holds_real_numbers(x)]
        widenable = {n: draws for n in real if (draws := traced.widenable(tensors[n]))}
        return Study(
            widenable,
            [n for n in real if not traced.origins(tensors[n]) and (fixed or varies[n])],
            fixed,
            any(traced.kinds[n] in UNIFORM for draws in widenable.values() for n in draws),
        )

    def _run(self, arguments: dict[str, Any], draws: wider.Draws) -> Any:
        setup.seed(draws.seed)
        try:
            with torch.device(self._drawn_on), draws:
                drawn = self._problem.get_inputs(**arguments)
                return drawn if isinstance(drawn, Mapping | torch.Tensor) else list(drawn)
        except Exception as error:
            if isinstance(error, torch.OutOfMemoryError) or self._drawn_on == _HOST:
                raise
        self._drawn_on = _HOST  # It needs the host, as for NumPy.
        draws.kinds.clear()
        return self._run(arguments, draws)

    def _split(self, drawn: Any, first: int = 0) -> tuple[Template, list[torch.Tensor]]:
        """A mapping holds keyword arguments. The tensors' positions count from `first`."""
        drawn = [drawn] if isinstance(drawn, torch.Tensor) else drawn
        keywords = isinstance(drawn, Mapping)
        leaves, structure = tree_flatten_with_path(dict(drawn) if keywords else drawn)
        tensors, names, filled = list[torch.Tensor](), list[str](), []

        def slot(name: str, tensor: torch.Tensor) -> int:
            if tensor.layout != torch.strided:
                raise TypeError("an input is sparse: pass its parts as dense tensors")
            names.append(f"{name}<{len(names)}>" if name in names else name)
            tensors.append(tensor)
            return first + len(tensors) - 1

        for (key, *rest), leaf in leaves:
            at = getattr(key, "key" if keywords else "idx")
            name = at if keywords else self._known[at] if at < len(self._known) else f"input {at}"
            place = functools.partial(slot, f"{name}{keystr(tuple(rest))}")
            if isinstance(leaf, torch.Tensor):
                leaf = Slot(place(leaf))
            elif not isinstance(leaf, int | float | str | None):
                leaf = Holder.of(leaf, place)
            filled.append(leaf)
        tree = tree_unflatten(filled, structure)
        return Template([] if keywords else tree, tree if keywords else {}, names), tensors

    @functools.cached_property
    def _known(self) -> list[str]:
        """The names of the arguments of the reference's forward."""
        parameters = list(inspect.signature(self._problem.Model.forward).parameters.values())[1:]
        return [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]

    def _placed(self, tensor: torch.Tensor) -> torch.Tensor:
        dtype = (self._cast if tensor.is_floating_point() else None) or tensor.dtype
        if (tensor.device.type, tensor.dtype) == (self._device, dtype):
            return tensor.detach()
        return strided_copy(tensor, self._device, dtype)


def _among(command: Draw, kind: Any) -> list[tuple[Any, tuple[int, ...]]]:
    return [
        (change, positions) for change, positions in command.changes if change in get_args(kind)
    ]


def _holds_real_numbers(x: torch.Tensor) -> bool:
    """Whole numbers are labels, masks or indices, also where they are stored as floats."""
    if not x.is_floating_point() or x.element_size() == 1:
        return False
    probe = x.reshape(-1)[:: max(x.numel() // 4096, 1) | 1]
    return bool((probe != probe.round()).any())


def _varied(x: torch.Tensor) -> torch.Tensor:
    write(varied := strided_copy(x, x.device.type), x * (1 - _VARIATION * torch.rand_like(x)))
    return varied
