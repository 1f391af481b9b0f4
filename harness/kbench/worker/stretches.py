"""Set rows and runs of a random draw to its low end, its high end or zero.

Scaling never gives a row of padding, a row of negatives, a masked tile, a length of 0, a repeated
index, or gates that stay near 1. A bounded draw stays within its bounds, so that whatever
`get_inputs` derives from it stays valid.
"""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from kbench.protocol.messages import Stretch

_FAR = 3  # Standard deviations. Behind a sigmoid, a tenth of a state then outlives 64 steps.
_SQUEEZE = 64  # A uniform draw never reaches an end itself, where a logarithm would not be finite.
_LEAST = 4  # Elements or slices. With fewer, a stretch would leave nothing else to check.
_LINES = 8  # At most, and one in as many. In a single line a fault is often too small by chance.

Move = Callable[[Tensor], Tensor | int]
Place = tuple[int | slice, ...]


def of_real_numbers(x: Tensor, stretch: Stretch, seed: int, *, bounded: bool) -> bool:
    """In place. False if there is nothing to change. The values stay distinct, apart from zeros."""
    if not x.is_floating_point() or x.numel() < _LEAST or (bounded and "zero" in stretch):
        return False
    if "zero" in stretch:
        return _apply(x, stretch, seed, lambda part: 0)
    if bounded:
        end = x.min() if "low" in stretch else x.max()
        return _apply(x, stretch, seed, lambda part: end + (part - end) / _SQUEEZE)
    size = torch.linalg.vector_norm(x, dtype=torch.float64 if x.itemsize > 4 else torch.float32)
    unit, sign = size.item() / math.sqrt(x.numel()) or 1, -1 if "low" in stretch else 1
    # Nothing lies beyond the ends, so a shortcut for inputs of a usual size meets them too.
    x.fmod_((_FAR + 1) * unit)
    return _apply(x, stretch, seed, lambda part: sign * (_FAR * unit + part.abs() % unit))


def of_discrete_values(
    x: Tensor, stretch: Stretch, seed: int, name: str, args: Sequence[Any], kwargs: dict[str, Any]
) -> bool:
    """As `of_real_numbers`, for a call of the function `name`. No impossible value is set."""
    if name.startswith("randint") or name == "random_":
        return _of_a_range(x, stretch, seed, args, kwargs)
    if "zero" in stretch or not x.numel():
        return False
    if name.startswith("bernoulli"):
        chance = kwargs.get("p", args[-1] if len(args) > 1 or name == "bernoulli" else 0.5)
        is_open = torch.as_tensor((chance > 0) & (chance < 1), device=x.device)
        _apply(moved := x.clone(), stretch, seed, lambda part: int("high" in stretch))
        x.copy_(moved.where(is_open, x))
        return True
    if name == "multinomial" and kwargs.get("replacement", any(args[2:3])) and x.shape[-1] > 1:
        x[..., : x.shape[-1] // 2 + 1] = x[..., :1].clone()
        return True
    return False


def _of_a_range(
    x: Tensor, stretch: Stretch, seed: int, args: Sequence[Any], kwargs: dict[str, Any]
) -> bool:
    ends = [int(n) for n in args if isinstance(n, int)]
    high = kwargs.get("high", kwargs.get("to"))
    high = int(high) if high is not None else ends.pop() if ends else None
    low = int(kwargs.get("low", kwargs.get("from", ends[0] if ends else 0)))
    if high is None or not x.numel() or ("zero" in stretch and not low < 0 < high):
        return False
    value = 0 if "zero" in stretch else low if "low" in stretch else high - 1
    return _apply(x, stretch, seed, lambda part: value)


def _apply(x: Tensor, stretch: Stretch, seed: int, move: Move) -> bool:
    for place in _places(x.shape, random.Random(seed), whole=stretch.endswith("stretches")):
        x[place] = move(x[place])
    return True


def _places(shape: Sequence[int], chance: random.Random, *, whole: bool) -> Iterator[Place]:
    """Along each axis, the first half of a line. With `whole`, a few entire lines too; and a
    quarter of the longest axis but the last, such as the tokens, and one member of the batch."""
    count = math.prod(shape)

    def line(axis: int, part: slice) -> Place:
        return tuple(part if n == axis else chance.randrange(size) for n, size in enumerate(shape))

    if count == 1:
        yield ()
    for axis, size in enumerate(shape):
        if size > 1:
            yield line(axis, slice(size // 2))
        if whole and 1 < size < count:
            lines = min(max(count // size // _LINES, 1), _LINES)
            yield from (line(axis, slice(None)) for _ in range(lines))
    if whole and (longest := max(shape[:-1], default=0)) >= _LEAST:
        start = chance.randrange(longest - longest // _LEAST + 1)
        yield (*[slice(None)] * shape.index(longest), slice(start, start + longest // _LEAST))
    if whole and len(shape) > 2 and shape[0] > 1:
        yield (chance.randrange(shape[0]),)
