"""Random values for whole-number weights, within the range that the reference's use allows."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kbench.numerics import compare
from kbench.worker.weights import named_tensors

Call = tuple[nn.Module, Callable[[], object]]
"""A model, and its forward pass."""

_TAKES_BITS = re.compile(
    r"bitwise_\w+|__i?(and|[lr]shift)__|remainder|fmod|floor_divide|.*int[48].*"
)
_UNPACKED = 8  # Any type of codes has at least so many.
_KEEPS_VALUES = ("_to_copy", "clone")


def draw(
    wanted: Mapping[str, Tensor],
    scales: dict[str, Tensor],
    call: Callable[[dict[str, Tensor]], Call],
) -> tuple[dict[str, Tensor], set[str]]:
    """Values for some of `wanted` and `scales`: none, unless the results stay finite with them.
    And the names of those that the call changes."""
    if not (wanted or scales):
        return {}, set()
    model, forward = call(dict(wanted))
    before = named_tensors(model)
    starts = {name: before[name].clone() for name in (*wanted, *scales)}
    with _Uses({name: before[name] for name in starts}) as watch:
        usual = _not_finite(forward())
    kept = {name for name, x in named_tensors(model).items() if x is before.get(name)}
    # Batch norm's schema does not say that it writes its statistics, so the values are compared.
    changed = {n for n, x in starts.items() if n not in kept or not compare.identical(x, before[n])}
    changed |= {name for name, uses in watch.uses.items() if "write" in uses}
    read = {n: uses for n, uses in watch.uses.items() if "item" not in uses and n not in changed}
    if not read:
        return {}, changed
    for whole_range in (True, False) if wanted else (True,):  # Only codes have a narrower one.
        values = {name: x for name, x in scales.items() if name in read}
        for name in filter(read.get, wanted):
            values[name] = _drawn(wanted[name], read[name], watch.ends.get(name), whole_range)
        with contextlib.suppress(IndexError, ValueError, AssertionError):
            if _not_finite(call(values)[1]()) <= usual:
                return values, changed
    return {}, changed


def _drawn(x: Tensor, uses: set[str], end: int | None, whole_range: bool) -> Tensor:
    """`end` is that of an index."""
    if x.is_floating_point() and x.dtype != torch.float4_e2m1fn_x2:
        return torch.randn(x.shape, device=x.device).to(x.dtype)
    if x.dtype == torch.bool or end:
        most = 2 if x.dtype == torch.bool else torch.iinfo(x.dtype).max + 1
        return torch.randint(min(end or most, most), x.shape, device=x.device).to(x.dtype)
    if x.is_floating_point() or (whole_range and (x.itemsize == 1 or "bits" in uses)):
        bits = torch.randint(256, (x.nbytes,), dtype=torch.uint8, device=x.device)
        return bits.view(x.dtype).view(x.shape)
    return torch.randint(int(x.numel() == 1), _UNPACKED, x.shape, device=x.device).to(x.dtype)


def _not_finite(result: object) -> int:
    return sum(compare.survey(y)[1] for y in _tensors(result))


class _Uses(TorchDispatchMode):
    """Follows each tensor until its bits are taken, or it serves as an index or as a number."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.uses = defaultdict[str, set[str]](set)
        self.ends: dict[str, int] = {}  # Of those that serve as an index.
        self._own = {x.untyped_storage(): name for name, x in tensors.items()}
        self._carried = {storage: {name} for storage, name in self._own.items()}
        self._unchanged = set(self._own)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for position, argument in enumerate(func._schema.arguments):
            value = args[position] if position < len(args) else (kwargs or {}).get(argument.name)
            for storage in (x.untyped_storage() for x in _tensors(value)):
                if argument.is_write and storage in self._own:
                    self.uses[self._own[storage]].add("write")
                end = self._end(func, args, argument.name, storage)
                for name in list(self._carried.get(storage, ())):
                    self._follow(name, func, end, result)
                if storage in self._unchanged and func._opname in _KEEPS_VALUES:
                    self._unchanged.add(result.untyped_storage())
                elif argument.is_write:
                    self._unchanged.discard(storage)
        return result

    def _end(self, func: Any, args: Any, role: str, storage: torch.UntypedStorage) -> int | None:
        """Of the values that an argument may have. None unless it serves as an index."""
        if role in ("index", "indices") and storage in self._unchanged:
            return _length(func, args, storage)
        return 2 if role in ("index", "indices", "repeats", "offsets") else None

    def _follow(self, name: str, func: Any, end: int | None, result: object) -> None:
        if end is not None:
            self.ends[name] = min(self.ends.get(name, end), end)
            self.uses[name].add("index")
        elif func is torch.ops.aten._local_scalar_dense.default:
            self.uses[name].add("item")
        elif func is torch.ops.aten.view.dtype or _TAKES_BITS.fullmatch(func._opname):
            self.uses[name].add("bits")
        else:
            for y in _tensors(result):
                if y.is_floating_point():
                    self.uses[name].add("number")
                elif y.dtype != torch.bool:
                    self._carried.setdefault(y.untyped_storage(), set()).add(name)


def _length(func: Any, args: Any, index: torch.UntypedStorage) -> int:
    """Of the axis that an operator indexes. Where that is not plain, 2 is the usual least."""
    match func._opname:
        case "embedding":
            return len(args[0])
        case "index_select" | "gather":
            return int(args[0].shape[args[1]])
        case "index" if all(x is None or x.dtype != torch.bool for x in args[1]):
            axes = zip(args[0].shape, args[1], strict=False)
            return int(min(n for n, x in axes if x is not None and x.untyped_storage() is index))
    return 2


def _tensors(tree: object) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor) and x.layout == torch.strided]
