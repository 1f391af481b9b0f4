"""Random inputs, distributed as flashinfer-bench and SOL-ExecBench draw them."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

_FP4_STEPS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)  # Halfway between E2M1's magnitudes.
_RANGES = {torch.int8: (-128, 128), torch.uint8: (0, 256), torch.bool: (0, 2)}


def dtype_of(name: str) -> torch.dtype:
    return getattr(torch, "float4_e2m1fn_x2" if name == "float4_e2m1" else name)


def _uniform(low: float, high: float) -> Callable[[Sequence[int]], Tensor]:
    return lambda shape: torch.empty(shape).uniform_(low, high)


def _angles(shape: Sequence[int]) -> Tensor:
    return torch.randn(shape).clamp_(-math.pi, math.pi)


_KINDS: dict[str, Callable[[Sequence[int]], Tensor]] = {
    # Constants would hide a kernel that ignores them. Halving adds no rounding.
    "ones": lambda shape: torch.randint(1, 3, shape) / 2,
    "zeros": lambda shape: torch.randn(shape) / 10,
    "binary": lambda shape: torch.randint(0, 2, shape),
    "cos": lambda shape: _angles(shape).cos(),
    "sin": lambda shape: _angles(shape).sin(),
    "positive": lambda shape: torch.randn(shape).abs() + 0.1,
    "decay": _uniform(-1, -0.001),
    "log_decay": _uniform(-5, -1),
    "summed_decay": lambda shape: _uniform(-0.1, 0)(shape).cumsum(-1),
    "gate": _uniform(-5, 0),
    "softmax": lambda shape: torch.randn(shape).softmax(-1),
}


def draw(kind: str, shape: Sequence[int], dtype: torch.dtype, *, constants: bool) -> Tensor:
    """With `constants`, a norm's weight is 1 and its bias 0."""
    if constants and kind in ("ones", "zeros"):
        return torch.full(shape, float(kind == "ones"), dtype=dtype)
    if kind in _KINDS:
        return _KINDS[kind](shape).to(dtype)
    if kind == "causal":
        return torch.full(shape, torch.finfo(dtype).min, dtype=dtype).triu_(1)
    if kind == "weight":
        return torch.randn(shape, dtype=dtype).div_(math.sqrt(shape[-1] or 1))
    if not dtype.is_floating_point:
        return torch.randint(*_RANGES.get(dtype, (-1024, 1024)), shape, dtype=dtype)
    if dtype == torch.float4_e2m1fn_x2:  # Two neighbours share a byte.
        values = torch.randn(shape)
        codes = torch.bucketize(values.abs(), torch.tensor(_FP4_STEPS), out_int32=True)
        codes += 8 * (values < 0)
        return (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8).view(dtype)
    if dtype.itemsize == 1:
        return torch.randn(shape).clamp_(-2, 2).to(dtype)
    return torch.randn(shape, dtype=dtype)
