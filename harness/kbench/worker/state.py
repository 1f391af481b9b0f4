"""What a model holds from one call to the next."""

from collections import deque
from collections.abc import Iterator, Mapping
from numbers import Number

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from kbench.protocol.layout import strided_copy

MAX_DEPTH = 4
_CONTAINERS = (list, tuple, deque, Mapping)
_OF_EVERY_MODULE = frozenset(vars(nn.Module())) - {"_parameters", "_buffers"}


class State:
    def __init__(self, model: nn.Module) -> None:
        self._model, self._parts = model, _parts(model)

    def has_changed(self) -> bool:
        now = _parts(self._model)
        return len(now) != len(self._parts) or not all(map(_same, now, self._parts))


def move_out(model: nn.Module, addresses: range) -> None:
    """Give each tensor that lies at these addresses memory of its own."""
    for x in _parts(model):
        if type(x) is torch.Tensor and x.layout == torch.strided and x.data_ptr() in addresses:
            x.data = strided_copy(x.detach(), x.device.type)


def _parts(model: nn.Module) -> list[object]:
    """A norm's running statistics are left out: in training mode, no output depends on them."""
    return [
        part
        for module in model.modules()
        if not isinstance(module, _NormBase)
        for name, value in vars(module).items()
        if name not in _OF_EVERY_MODULE
        for part in _walk(value, MAX_DEPTH)
    ]


def _walk(value: object, depth: int) -> Iterator[object]:
    if isinstance(value, torch.Tensor):
        yield from (value, 0 if value.is_inference() else value._version)
    elif value is None or isinstance(value, Number | str):
        yield value
    elif depth and not callable(value):
        inner = value if isinstance(value, _CONTAINERS) else getattr(value, "__dict__", ())
        for part in inner.values() if isinstance(inner, Mapping) else inner:
            yield from _walk(part, depth - 1)


def _same(a: object, b: object) -> bool:
    return a is b or (not isinstance(a, torch.Tensor) and type(a) is type(b) and a == b)
