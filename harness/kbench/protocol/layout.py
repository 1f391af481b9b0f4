"""Where tensors lie in memory that two processes share."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch

DTYPES = {
    str(value).removeprefix("torch."): value
    for value in vars(torch).values()
    if isinstance(value, torch.dtype)
}
ALIGNMENT = 512  # As torch's own allocator gives.
MAX_RANK = 64
_RAW = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class Layout:
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0  # In bytes.

    @classmethod
    def of(cls, tensor: torch.Tensor, offset: int = 0) -> Self:
        dtype = str(tensor.dtype).removeprefix("torch.")
        return cls(dtype, tuple(tensor.shape), tensor.stride(), offset)

    def __post_init__(self) -> None:
        if not (
            self.dtype in DTYPES
            and len(self.shape) == len(self.strides) <= MAX_RANK
            and all(0 <= n < 1 << 48 for n in (*self.shape, *self.strides, self.offset))
            and self.offset % DTYPES[self.dtype].itemsize == 0
        ):
            raise ValueError("not a tensor's layout")

    def empty(self, device: str) -> torch.Tensor:
        return torch.empty(self.shape, dtype=DTYPES[self.dtype], device=device)

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize

    @functools.cached_property
    def span(self) -> int:
        """Bytes from the first element to the end of the last."""
        if 0 in self.shape:
            return 0
        last = sum(
            (size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)
        )
        return (last + 1) * DTYPES[self.dtype].itemsize


def pack(tensors: Sequence[torch.Tensor]) -> tuple[list[Layout], int]:
    """Places for the tensors with a gap before, between and after them, and the size in all."""
    layouts, offset = [], 2 * ALIGNMENT
    for tensor in tensors:
        layouts.append(Layout.of(tensor, offset))
        offset += round_up(layouts[-1].span, ALIGNMENT) + ALIGNMENT
    return layouts, offset


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def write(target: torch.Tensor, tensor: torch.Tensor) -> None:
    for axis, stride in enumerate(target.stride()):
        if stride == 0 and target.shape[axis]:  # Torch refuses to write to a broadcast view.
            target, tensor = target.narrow(axis, 0, 1), tensor.narrow(axis, 0, 1)
    if target.dtype == tensor.dtype == torch.float4_e2m1fn_x2:  # Not every torch can copy it.
        target, tensor = raw(target), raw(tensor)
    target.copy_(tensor.detach())


def strided_copy(
    tensor: torch.Tensor, device: str, dtype: torch.dtype | None = None
) -> torch.Tensor:
    """Unlike `Tensor.to`, it keeps the strides of a view with gaps or with broadcast axes."""
    copy = torch.empty_strided(
        tensor.shape, tensor.stride(), dtype=dtype or tensor.dtype, device=device
    )
    write(copy, tensor)
    return copy


def raw(tensor: torch.Tensor) -> torch.Tensor:
    """The same bits as integers."""
    return tensor.view(_RAW.get(tensor.element_size(), tensor.dtype))
