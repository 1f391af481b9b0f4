"""Inputs beyond the problem's own distribution, which keep what their derivation guarantees.

The raw random draws are widened, and `get_inputs` derives its inputs from them as ever. So a
softmax still sums to one, `m @ m.T` stays positive definite, and strides stay as they are.

A normal draw can take any value, so it is always widened. A uniform draw has bounds on which a
derivation may rely, as a probability or an index does. It is widened only if it is merely
scaled, shifted, cast and rearranged, and not so as to keep it on one side of zero.
"""

import random
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from kbench.protocol.layout import strided_copy, write
from kbench.protocol.messages import Rescaling, Stretch
from kbench.worker import setup, stretches
from kbench.worker.random_functions import NORMAL, REAL, UNIFORM, is_random

_OUTLIER_SHARE, _OUTLIER_SIZE = 1 / 1024, 128  # Large enough for exp to overflow in float32.
_ENOUGH_OUTLIERS = 256
_SHIFTS = re.compile(r"(__[ri]?)?(add|sub|rsub)(_|__)?")
_PLAIN = re.compile(
    r"(__[ri]?)?(add|sub|rsub|mul|div|truediv|neg|get|set|len|getitem|setitem|to|type|type_as"
    r"|float|half|bfloat16|double|cuda|cpu|clone|copy|detach|contiguous|requires_grad|view"
    r"|view_as|reshape|flatten|unflatten|(un)?squeeze|expand|expand_as|repeat|permute|transpose|t"
    r"|movedim|flip|cat|stack|split|chunk|unbind|narrow|tri[ul]|diag|diag_embed|masked_fill"
    r"|as_strided|size|dim|numel|stride|is_\w+)(_|__)?"
)


def _signs(x: torch.Tensor) -> torch.Tensor:
    return x.mul_(torch.empty_like(x, dtype=torch.int8).bernoulli_(0.5).mul_(2).sub_(1))


def _row_scales(x: torch.Tensor) -> torch.Tensor:
    rows = torch.rand((*x.shape[:-1], 1) if x.dim() else (), device=x.device)
    return x.mul_((2.0 ** (10 * rows - 6)).to(x.dtype))


def _outliers(x: torch.Tensor) -> torch.Tensor:
    share = max(_OUTLIER_SHARE, min(2 / max(x.numel(), 1), 0.5))
    chosen = torch.empty_like(x, dtype=torch.uint8).bernoulli_(share)
    if 0 < share * x.numel() < _ENOUGH_OUTLIERS and not x.is_complex():
        chosen.masked_fill_(x == x.max(), 1)  # A few random ones might all be small or negative.
    return x.mul_(chosen.mul_(_OUTLIER_SIZE - 1).add_(1))


# Each works in place, and multiplies: zeros stay zero.
CHANGES: dict[Rescaling, Callable[[torch.Tensor], torch.Tensor]] = {
    "mixed signs": _signs,
    "large values": lambda x: x.mul_(16),
    "small values": lambda x: x.div_(256),
    "a scale per row": _row_scales,
    "outliers": _outliers,
}


class Draws(TorchFunctionMode):
    """Numbers the random draws, and applies `changes` to them by their numbers.

    The problem's own seeds and generators are ignored: they would make every input public.
    """

    def __init__(
        self,
        seed: int,
        changes: Mapping[int, Sequence[Rescaling]],
        stretch: Stretch | None = None,
        unbounded: Collection[int] = (),
    ) -> None:
        """`stretch` reaches every draw. The uniform ones in `unbounded` may leave their range."""
        super().__init__()
        self.seed, self._seeds, self._changes = seed, random.Random(seed), changes
        self._stretch, self._unbounded, self.stretched = stretch, unbounded, False
        self.kinds: list[str] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = {key: value for key, value in (kwargs or {}).items() if key != "generator"}
        name = getattr(func, "__name__", "")
        if not is_random(name):
            self._derived(name, (args, kwargs), result := func(*args, **kwargs))
            return result
        setup.seed_torch(seed := self._seeds.getrandbits(63))
        result = func(*args, **kwargs)
        for change in self._changes.get(len(self.kinds), ()):
            CHANGES[change](result)
        if self._stretch and name not in REAL:
            call = (name, args, kwargs)
            self.stretched |= stretches.of_discrete_values(result, self._stretch, seed, *call)
        elif self._stretch:
            bounded = name not in NORMAL and len(self.kinds) not in self._unbounded
            self.stretched |= stretches.of_real_numbers(
                result, self._stretch, seed, bounded=bounded
            )
        self.kinds.append(name)
        self._drawn(result, (args, kwargs))
        return result

    def _drawn(self, tensor: torch.Tensor, arguments: Any) -> None:
        pass

    def _derived(self, name: str, arguments: Any, result: Any) -> None:
        pass


class TracedDraws(Draws):
    """Finds out which draws each tensor comes from, and which of them may be widened."""

    def __init__(self, seed: int) -> None:
        super().__init__(seed, {})
        self._origins: dict[int, set[int]] = {}
        self._bounded: set[int] = set()
        self._shifted: set[int] = set()
        self._storages: list[object] = []  # Weak references, which keep their keys taken.

    def origins(self, tensor: torch.Tensor) -> set[int]:
        if tensor.layout != torch.strided:
            return set()
        storage = tensor.untyped_storage()
        if storage._cdata not in self._origins:
            self._storages.append(StorageWeakRef(storage))
        return self._origins.setdefault(storage._cdata, set())

    def widenable(self, tensor: torch.Tensor) -> set[int]:
        bounded = self._bounded
        if uniform := {n for n in self.origins(tensor) if self.kinds[n] in UNIFORM}:
            low, high = tensor.aminmax()
            bounded = bounded | (uniform if high <= 0 else self._shifted if low >= 0 else set())
        return {
            number
            for number in self.origins(tensor)
            if self.kinds[number] in NORMAL
            or (self.kinds[number] in UNIFORM and number not in bounded)
        }

    def _drawn(self, tensor: torch.Tensor, arguments: Any) -> None:
        self.origins(tensor).add(number := len(self.kinds) - 1)
        low = next(iter(arguments[0][1:]), arguments[1].get("a", 0))
        if self.kinds[number] == "uniform_" and low:
            self._shifted.add(number)

    def _derived(self, name: str, arguments: Any, result: Any) -> None:
        if name.endswith("_like") or name.startswith("new_"):
            return
        operands = _tensors(arguments)
        sources = operands[1:] if name == "__setitem__" else operands
        origins = {number for tensor in sources for number in self.origins(tensor)}
        targets = operands[:1] if name == "__setitem__" else _tensors(result)
        whole = any(not (x.is_floating_point() or x.is_complex()) for x in targets)
        if whole or not _PLAIN.fullmatch(name):
            self._bounded |= origins
        if _SHIFTS.fullmatch(name) and sum(bool(self.origins(x)) for x in operands) == 1:
            self._shifted |= origins
        for tensor in targets:
            self.origins(tensor).update(origins)


def directly(x: torch.Tensor, changes: Sequence[Rescaling]) -> torch.Tensor:
    """For an input whose derivation cannot be seen, as from NumPy. Only symmetry is kept."""
    changed = x.clone(memory_format=torch.contiguous_format)
    for change in changes:
        CHANGES[change](changed)
    if x.dim() >= 2 and x.shape[-1] == x.shape[-2] > 1 and torch.equal(x, x.mT):
        changed = changed.triu() + changed.triu(1).mT
    write(result := strided_copy(x, x.device.type), changed)
    return result


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
