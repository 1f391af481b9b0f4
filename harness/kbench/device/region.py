"""Memory that two processes share, and where tensors lie in it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch

DTYPES = {
    str(value).removeprefix("torch."): value
    for value in vars(torch).values()
    if isinstance(value, torch.dtype)
}
_ALIGNMENT = 512  # As torch's own allocator gives.
_MAX_RANK = 64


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

    @classmethod
    def from_json(cls, data: Any) -> Self:
        """Raises `ValueError` for anything but a well-formed layout."""
        match data:
            case [str(dtype), list(shape), list(strides), offset] if (
                dtype in DTYPES
                and len(shape) == len(strides) <= _MAX_RANK
                and all(type(n) is int and 0 <= n < 1 << 48 for n in (*shape, *strides, offset))
                and offset % DTYPES[dtype].itemsize == 0
            ):
                return cls(dtype, tuple(shape), tuple(strides), offset)
        raise ValueError("not a tensor's layout")

    def to_json(self) -> list[Any]:
        return [self.dtype, list(self.shape), list(self.strides), self.offset]

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize

    @property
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
    layouts, offset = [], 2 * _ALIGNMENT
    for tensor in tensors:
        layouts.append(Layout.of(tensor, offset))
        offset += round_up(layouts[-1].span, _ALIGNMENT) + _ALIGNMENT
    return layouts, offset


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


class Region(ABC):
    """A range of addresses, filled from the start with blocks that arrive as descriptors."""

    device: str

    def __init__(self, size: int) -> None:
        self.size = size
        self.mapped = 0

    @classmethod
    @abstractmethod
    def create(cls, size: int) -> tuple[Self, int]:
        """New memory of at least `size` bytes, and the descriptor that shares it."""

    @abstractmethod
    def map(self, descriptor: int, size: int) -> None:
        """Append a block. The caller still owns the descriptor."""

    @abstractmethod
    def close(self) -> None:
        """No view of the region may be used afterwards."""

    @abstractmethod
    def bytes(self, offset: int, size: int) -> torch.Tensor:
        """A `uint8` tensor over a part of the region, with a storage of its own."""

    def settle(self) -> None:
        """Wait for all work that this process has queued on the region's device."""
        if self.device == "cuda":
            torch.cuda.synchronize()

    def view(self, layout: Layout) -> torch.Tensor:
        dtype = DTYPES[layout.dtype]
        if layout.span == 0:
            return torch.empty(layout.shape, dtype=dtype, device=self.device)
        if layout.offset + layout.span > self.mapped:
            raise ValueError("a tensor that lies outside the shared memory")
        flat = self.bytes(layout.offset, layout.span).view(dtype)
        return flat.as_strided(layout.shape, layout.strides)

    def put(self, layout: Layout, tensor: torch.Tensor) -> None:
        write(self.view(layout), tensor)


def write(target: torch.Tensor, tensor: torch.Tensor) -> None:
    for axis, stride in enumerate(target.stride()):
        if stride == 0 and target.shape[axis]:  # Torch refuses to write to a broadcast view.
            target, tensor = target.narrow(axis, 0, 1), tensor.narrow(axis, 0, 1)
    target.copy_(tensor.detach())
