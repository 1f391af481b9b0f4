"""Follow the tensors that a model's constructor creates, and step in as they are initialised."""

import contextlib
import math
import re
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as modules
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from kbench.worker.errors import whose
from kbench.worker.setup import TYPED

# In-place operations that overwrite a tensor, as opposed to transforming it.
_INITIALISERS = {"uniform_", "normal_", "fill_", "zero_", "constant_", "kaiming_uniform_", "copy_"}
_IN_PLACE = re.compile(r"[a-z].*_|__(i(add|sub|mul|truediv|pow)|setitem)__")
_SAMPLED = 16
_FACTORIES = (torch.empty, torch.randn, torch.rand, torch.zeros, torch.ones)
_CONVERSIONS = ("float", "half", "bfloat16", "double", "type")
_LARGE = 1 << 20  # Elements.

Sample = tuple[float, ...]


def sample(tensor: torch.Tensor) -> Sample:
    """A few values from all over a tensor, by which it can be recognised."""
    packed = tensor.dtype == torch.float4_e2m1fn_x2  # Torch cannot convert it.
    flat = (tensor.view(torch.uint8) if packed else tensor.detach()).reshape(-1)
    return tuple(flat[:: max(len(flat) // _SAMPLED, 1) | 1][: 2 * _SAMPLED].float().tolist())


@dataclass(eq=False)
class Slot:
    """A floating-point tensor that was put on a module."""

    tensor: torch.Tensor
    derived: bool  # Computed from other slots, as a packed copy is.
    history: list[Sample] = field(default_factory=list)  # At first, and after each change.
    initialised: int = 0  # The place in `history` of the last initialiser.


def holds_weights(tensor: object) -> bool:
    return (
        isinstance(tensor, torch.Tensor)
        and not nn.parameter.is_lazy(tensor)
        and tensor.layout == torch.strided
        and tensor.is_floating_point()
        and not tensor.is_meta
        and tensor.numel() > 0
        and torch._C._has_storage(tensor)
    )


class Watch(TorchFunctionMode):
    """Calls `on_change(index, slot)` when a slot appears, and after each in-place change to it.

    Large tensors are made on `device` at once: a host takes seconds to initialise one GiB.
    """

    def __init__(self, on_change: Callable[[int, Slot], None], device: str | None = None) -> None:
        super().__init__()
        self._device = device
        self.moved: list[weakref.ref[torch.Tensor]] = []  # Those made on `device` unasked.
        self.slots: list[Slot] = []
        self._on_change = on_change
        self._by_storage: dict[int, int] = {}
        self._known: set[int] = set()
        self._origins: dict[int, set[int]] = {}  # The slots that a storage was computed from.
        self._storages: list[object] = []  # Kept, so that their keys stay taken.

    @contextlib.contextmanager
    def constructing(self) -> Iterator[None]:
        set_attribute = nn.Module.__setattr__

        def watching(module: nn.Module, name: str, value: Any) -> None:
            set_attribute(module, name, value)
            self._register(module, name, value)

        with (
            modules.register_module_parameter_registration_hook(self._register),
            modules.register_module_buffer_registration_hook(self._register),
            self,
        ):
            nn.Module.__setattr__ = watching  # type: ignore[method-assign, assignment]
            try:
                yield
            finally:
                nn.Module.__setattr__ = set_attribute  # type: ignore[method-assign]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._device and func in _FACTORIES and _is_large_for_the_host(args, kwargs):
            result = func(*args, **kwargs | {"device": self._device})
            self.moved.append(weakref.ref(result))
        else:
            result = func(*args, **kwargs)
        with whose(user=False):
            self._follow(getattr(func, "__name__", ""), tree_leaves((args, kwargs)), result)
        return result

    def _follow(self, name: str, arguments: list[Any], result: Any) -> None:
        operands = list(filter(holds_weights, arguments))
        if name in ("to", "cuda"):
            self.moved = [moved for moved in self.moved if moved() is not result]
        typed = any(isinstance(a, torch.dtype) or hasattr(a, TYPED) for a in arguments)
        if type(result) is torch.Tensor and (typed or name in _CONVERSIONS):
            setattr(result, TYPED, True)
        if not operands or _capturing() or name.endswith("_like") or name.startswith("new_"):
            return
        in_place = _IN_PLACE.fullmatch(name)
        sources = operands[1:] if in_place else operands
        origins = {slot for tensor in sources for slot in self._origins.get(_key(tensor), ())}
        if origins:
            for tensor in operands[:1] if in_place else filter(holds_weights, tree_leaves(result)):
                self._trace(tensor, origins)
        index = self._by_storage.get(_key(operands[0])) if in_place else None
        if index is not None and name != "requires_grad_":
            slot = self.slots[index]
            if name in _INITIALISERS:
                slot.initialised, slot.derived = len(slot.history), bool(origins - {index})
            self._changed(index)

    def _register(self, module: nn.Module, name: str, tensor: Any) -> None:
        with torch._C.DisableTorchFunction(), whose(user=False):
            if not holds_weights(tensor) or id(tensor) in self._known or _capturing():
                return
            self._known.add(id(tensor))
            self.slots.append(Slot(tensor, derived=_key(tensor) in self._origins))
            self._by_storage.setdefault(_key(tensor), len(self.slots) - 1)
            self._trace(tensor, {len(self.slots) - 1})
            self._changed(len(self.slots) - 1)

    def _trace(self, tensor: torch.Tensor, origins: set[int]) -> None:
        self._origins.setdefault(_key(tensor), set()).update(origins)
        self._storages.append(tensor.untyped_storage())

    def _changed(self, index: int) -> None:
        slot = self.slots[index]
        slot.history.append(sample(slot.tensor))
        self._on_change(index, slot)


def _is_large_for_the_host(args: Any, kwargs: dict[str, Any]) -> bool:
    size = args[0] if len(args) == 1 and isinstance(args[0], tuple | list) else args
    placed = any(
        kwargs.get(key) is not None for key in ("device", "generator", "out", "pin_memory")
    )
    return not placed and all(type(n) is int for n in size) and math.prod(size) >= _LARGE


def _capturing() -> bool:
    """No value can be read while a CUDA graph is being captured."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _key(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata
