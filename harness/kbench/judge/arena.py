"""The shared memory in which a runner finds its inputs.

It has several places for them. So a kernel cannot rely on the address of an earlier input, and a
brief one is not timed on one set of pages alone, which would shift it by about 0.1 µs.
"""

import os
from collections.abc import Sequence
from dataclasses import replace

import torch

from kbench.device import REGIONS, Layout, Region
from kbench.device.driver import PAGE
from kbench.device.region import pack, round_up, write
from kbench.judge.peer import Peer

_POISON = -1  # All bits set. It lies between the inputs, so that reading past an end gives NaN.
_MOST_PLACES = {"cuda": 16, "cpu": 2}
_ROOM = 256 << 20  # For more than two places.
_MOVABLE_BYTES = 1 << 30


class Arena:
    def __init__(self, peer: Peer, device: str) -> None:
        self._peer, self._device = peer, device
        self._region: Region | None = None
        self._packed: list[Layout] | None = None
        self._stride, self._places = 0, 1
        self._views: dict[int, list[torch.Tensor]] = {}
        self.place = 0

    @property
    def region(self) -> Region:
        assert self._region
        return self._region

    @property
    def layouts(self) -> list[Layout]:
        """Where the inputs lie now."""
        shift = self.place * self._stride
        return [replace(layout, offset=layout.offset + shift) for layout in self._packed or ()]

    @property
    def views(self) -> list[torch.Tensor]:
        if self.place not in self._views:
            self._views[self.place] = list(map(self.region.view, self.layouts))
        return self._views[self.place]

    def fit(self, tensors: Sequence[torch.Tensor], *, lean: bool) -> bool:
        """Make room. True if the tensors are laid out otherwise than those before."""
        packed, size = pack(tensors)
        if packed == self._packed:
            return False
        self._stride, self.place, self._views = round_up(size, PAGE), 0, {}
        places = min(max(_ROOM // self._stride, 2), _MOST_PLACES[self._device])
        self._places = 1 if lean or size > _MOVABLE_BYTES else places
        size += (self._places - 1) * self._stride
        if self._region is None or self._region.size < size:
            self.close()
            self._region, descriptor = REGIONS[self._device].create(size)
            try:
                self._peer.ask("arena", [descriptor], size=self._region.size)
            finally:
                os.close(descriptor)
        self._region.bytes(0, size).view(torch.int32).fill_(_POISON)
        self._packed = packed
        return True

    def move(self, *, carry: bool) -> None:
        """Go on to the next place. With `carry`, it gets the inputs that lie at this one."""
        before = self.views
        self.place = (self.place + 1) % self._places
        if carry and self._places > 1:
            self.put(before)
            self.region.settle()

    def put(self, tensors: Sequence[torch.Tensor]) -> None:
        for view, tensor in zip(self.views, tensors, strict=True):
            write(view, tensor)

    def close(self) -> None:
        self._views = {}
        if self._region:
            self._region.close()
        self._region = self._packed = None
