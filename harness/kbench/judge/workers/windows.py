"""The parts of a worker's memory that it has shown to the judge, to read its outputs from."""

import os

import torch

from kbench.devices.base import Device, Region
from kbench.judge.workers.worker import BrokeProtocol, Worker
from kbench.protocol.messages import ARENA, Leaf, Window

MAX_WINDOWS = 4096
_TIDY_ABOVE = 256


class Windows:
    def __init__(self, worker: Worker, device: Device) -> None:
        self._worker, self._device = worker, device
        self._regions: dict[int, Region] = {}

    @property
    def crowded(self) -> bool:
        return len(self._regions) > _TIDY_ABOVE

    def view(self, leaf: Leaf, arena: Region | None) -> torch.Tensor:
        region = arena if leaf.window == ARENA else self._regions.get(leaf.window)
        try:
            if leaf.layout and not leaf.layout.span:
                return leaf.layout.empty(self._device.name)
            if region is None or leaf.layout is None:
                raise ValueError("a tensor in memory that it never shared")
            return region.view(leaf.layout)
        except (ValueError, RuntimeError) as error:
            raise BrokeProtocol(self._worker, str(error)) from None

    def close(self) -> None:
        while self._regions:
            self._regions.popitem()[1].close()

    def open(self, window: Window) -> None:
        descriptors = self._worker.channel.take_descriptors()
        try:
            if window.number not in self._regions:
                if len(self._regions) >= MAX_WINDOWS:
                    raise ValueError("too many windows")
                self._regions[window.number] = self._device.region(window.size)
            for descriptor, block in zip(descriptors, window.blocks, strict=True):
                self._regions[window.number].map(descriptor, block)
        except (ValueError, OSError, RuntimeError) as error:
            raise BrokeProtocol(self._worker, f"memory that cannot be mapped ({error})") from None
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
