"""What a compiler must read, so that it notices when a module is no longer the one judged."""

import copy
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from kbench.runtime import guards
from kbench.runtime.binding import Binding
from kbench.runtime.code import literal
from kbench.runtime.kernel import LOADED
from kbench.runtime.manifest import Call
from kbench.runtime.structure import Structure


class View:
    """Of a module, when it was last found to be as it was judged.

    A compiled model checks all that `holds` has read before each call. So the parts are named by
    their paths, in tuples of constants: such a tuple costs one check, and a reference many.
    """

    def __init__(
        self, module: nn.Module, variant: str, structure: Structure, binding: Binding
    ) -> None:
        self.variant, self.names = variant, " ".join(binding.tensors)
        self.trainable, self.has_copies = binding.instance.trainable, binding.has_copies
        parts = dict(module.named_modules(remove_duplicate=False))
        self._parts = tuple((path, tuple(part._modules)) for path, part in parts.items())
        self._classes = [(type(part), type(part).forward) for part in parts.values()]
        self._tensors = tuple((path, _spelled(x)) for path, x in binding.tensors.items())
        plain: list[tuple[str, Any]] = []
        self._objects: list[tuple[str, Any]] = []
        for path, part in parts.items():
            members = (*part._parameters.items(), *part._buffers.items(), *part._modules.items())
            plain += [(f"{path}.{name}", None) for name, x in members if x is None]
            for name in (name for owner, name in structure.reads if owner is part):
                if literal(value := getattr(part, name)) is not None:
                    plain.append((f"{path}.{name}", copy.deepcopy(value)))
                elif _is_object(value):
                    self._objects.append((f"{path}.{name}", value))
        self._plain = tuple(plain)
        self._settings = [
            (config, name, copy.deepcopy(getattr(config, name)))
            for config, name in structure.reads
            if not isinstance(config, nn.Module)
        ]

    def weights(self, module: nn.Module) -> list[Tensor]:
        return [_at(module, path) for path, _ in self._tensors]

    def holds(self, module: nn.Module) -> bool:
        for (path, children), (cls, forward) in zip(self._parts, self._classes, strict=True):
            part = _at(module, path)
            if type(part) is not cls or tuple(part._modules) != children:
                return False
            if path and _is_intercepted(part, forward):
                return False
        return (
            all([_equals(_at(module, path), value) for path, value in self._plain])
            and all([_at(module, path) is value for path, value in self._objects])
            and all([_spelled(_at(module, path)) == spelled for path, spelled in self._tensors])
            and all([_equals(getattr(x, name, None), value) for x, name, value in self._settings])
        )


def _at(found: Any, path: str) -> Any:
    for name in path.split("."):
        found = getattr(found, name, None) if name else found
    return found


def _equals(now: Any, plain: Any) -> bool:
    return not isinstance(now, Tensor) and now == plain


def _is_object(value: Any) -> bool:
    return not isinstance(value, Tensor) and not hasattr(value, "__self__")


def _spelled(x: Tensor | None) -> str:
    return "" if x is None else f"{x.dtype} {x.device} {list(x.shape)} {x.is_contiguous()}"


def _is_intercepted(part: nn.Module, forward: Any) -> bool:
    hooked = len(part._forward_hooks) or len(part._forward_pre_hooks) or len(part._backward_hooks)
    if isinstance(now := part.forward, MethodType):
        return bool(hooked) or now.__func__ is not forward
    return bool(hooked) or not guards.is_stand_in(now)


def judged(solution: str) -> tuple[Call, ...]:
    """Through a global, whose numbers a compiler takes as constants and not as symbols."""
    return LOADED[solution].manifest.calls


@torch.compiler.assume_constant_result
def note_fallback(solution: str, reason: str, arguments: str) -> None:
    """It runs while the call is traced, and never in the compiled code."""
    LOADED[solution].note_fallback(reason, arguments)
