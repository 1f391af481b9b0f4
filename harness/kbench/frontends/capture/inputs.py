"""What is kept of a call's tensors, and the `get_inputs` that draws others like them."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kbench.frontends.capture.code import indented, literal
from kbench.frontends.capture.constructors import joined

FILE = "recorded.safetensors"
_POSITIONAL = re.compile(r"mask|position|freq|rotary|rope|^(cos|sin)$")
_SAMPLED = 1 << 16
_SOURCE = '''def get_inputs(shape={first}, recorded=False):
    """With `recorded`, the tensors of a real call. Else new values with the same statistics."""
    from pathlib import Path

    from safetensors import safe_open

    def kept(name, size, dtype):
        with safe_open(Path(__file__).with_name("{file}"), "pt") as file:
            return file.get_tensor(f"{{shape}}/{{name}}").to(torch.get_default_device())
{helpers}
    shapes = {{
{shapes}
    }}
    return shapes[shape]()'''
_HELPERS = {
    "normal": """def normal(name, size, dtype, mean, std):
    return kept(name, size, dtype) if recorded else (torch.randn(size) * std + mean).to(dtype)""",
    "resampled": """def resampled(name, size, dtype):  # Its values have one sign, which may matter.
    x = kept(name, size, dtype)
    return x if recorded else x.flatten()[torch.randint(x.numel(), size)]""",
    "shuffled": """def shuffled(name, size, dtype):  # Indices stay valid in another order.
    x = kept(name, size, dtype)
    return x if recorded else x[..., torch.randperm(size[-1])]""",
    "indices": """def indices(name, size, dtype, high):
    return kept(name, size, dtype) if recorded else torch.randint(high, size, dtype=dtype)""",
    "strided": """def strided(x, strides):
    view = torch.empty_strided(x.shape, strides, dtype=x.dtype)
    once = tuple(slice(None if stride else 1) for stride in strides)
    view[once] = x[once]
    return view""",
}


@dataclass
class Statistics:
    """Of one argument, over all calls of one shape."""

    calls: int = 0
    sum_of_means: float = 0.0
    sum_of_squares: float = 0.0
    low: float = math.inf
    high: float = -math.inf

    def add(self, x: Tensor) -> float:
        """Returns the largest magnitude, or 0 for what is no activation."""
        if not x.is_floating_point() or not x.numel():
            return 0.0
        x = x.detach().float() if x.itemsize == 1 else x.detach()
        some = x.reshape(-1)[:: max(x.numel() // _SAMPLED, 1) | 1].double()
        figures = [*(end.double() for end in x.aminmax()), some.mean(), some.square().mean()]
        low, high, mean, square = torch.stack(figures).tolist()
        if not max(-low, high) < torch.finfo(x.dtype).max / 2:  # A mask.
            self.low = -math.inf
            return 0.0
        self.calls += 1
        self.sum_of_means += mean
        self.sum_of_squares += square
        self.low, self.high = min(self.low, low), max(self.high, high)
        return max(-low, high)


def named(arguments: Any, names: list[str]) -> Iterator[tuple[str, Any]]:
    """Each argument of a call with its name."""
    if isinstance(arguments, dict):
        yield from arguments.items()
    else:
        yield from (
            (names[n] if n < len(names) else f"input{n}", x) for n, x in enumerate(arguments)
        )


class Inputs:
    """The source of `get_inputs`, and the tensors that it reads."""

    def __init__(self, names: list[str], table_rows: Mapping[str, int]) -> None:
        """`table_rows` has, for the shapes of an embedding, the number of its rows."""
        self._names, self._table_rows = names, table_rows
        self._shapes: dict[str, str] = {}
        self.tensors: dict[str, Tensor] = {}

    def add(self, shape: str, arguments: Any, statistics: list[Statistics]) -> None:
        self._shape, self._statistics = shape, iter(statistics)
        parts = [(name, self._value(name, x)) for name, x in named(arguments, self._names)]
        if isinstance(arguments, dict):
            text = joined("{", [f"{literal(name)}: {part}" for name, part in parts], "}")
        else:
            text = joined("[", [part for _, part in parts], "]")
        self._shapes[shape] = f"{literal(shape)}: lambda: {text},"

    def source(self) -> str:
        shapes = "\n".join(self._shapes.values())
        used = [f"\n{text}\n" for name, text in _HELPERS.items() if f"{name}(" in shapes]
        return _SOURCE.format(
            first=literal(next(iter(self._shapes))),
            file=FILE,
            helpers=indented("".join(used)),
            shapes=indented(shapes, 2),
        )

    def _value(self, name: str, value: Any) -> str:
        if isinstance(value, Tensor):
            self.tensors[f"{self._shape}/{name}"] = value.contiguous()
            how, *more = self._distribution(name, value, next(self._statistics))
            given = [str(literal(part)) for part in (name, tuple(value.shape), value.dtype)]
            text = f"{how}({', '.join([*given, *more])})"
            return text if value.is_contiguous() else f"strided({text}, {value.stride()})"
        if (plain := literal(value)) is not None:
            return plain
        if isinstance(value, dict):
            parts = [f"{literal(k)}: {self._value(f'{name}.{k}', x)}" for k, x in value.items()]
            return joined("{", parts, "}")
        parts = [self._value(f"{name}.{n}", x) for n, x in enumerate(value)]
        if isinstance(value, list):
            return joined("[", parts, "]")
        return f"({parts[0]},)" if len(parts) == 1 else joined("(", parts, ")")

    def _distribution(self, name: str, x: Tensor, seen: Statistics) -> list[str]:
        if not x.numel() or x.is_complex() or _POSITIONAL.search(name):
            return ["kept"]
        if not x.is_floating_point():
            if rows := self._table_rows.get(self._shape):
                return ["indices", f"high={rows}"]
            ordered = not x.dim() or x.dtype == torch.bool or bool((x.diff() >= 0).all())
            return ["kept" if ordered or 0 <= x.min() <= x.max() <= 1 else "shuffled"]
        if not seen.calls or seen.low == -math.inf or torch.equal(x.double(), x.double().round()):
            return ["kept"]
        if seen.low >= 0 or seen.high <= 0:
            return ["resampled"]
        mean = seen.sum_of_means / seen.calls
        std = math.sqrt(max(seen.sum_of_squares / seen.calls - mean**2, 0))
        return ["normal", f"mean={mean:.3g}", f"std={std:.3g}"]
