"""The parts of a runner's memory that it has shown to the judge, to read its outputs from."""

import os
from typing import Any

import torch

from kbench.device import REGIONS, Layout, Region
from kbench.device.driver import DriverError
from kbench.judge.peer import BrokeProtocol, Peer
from kbench.wire import Message

ARENA = 0
_MOST_WINDOWS = 4096
_MOST_BYTES = 1 << 40
_TIDY_ABOVE = 64


class Windows:
    def __init__(self, peer: Peer, device: str) -> None:
        self._peer, self._kind = peer, REGIONS[device]
        self._regions: dict[int, Region] = {}

    @property
    def crowded(self) -> bool:
        return len(self._regions) > _TIDY_ABOVE

    def view(self, number: Any, layout: Layout, arena: Region) -> torch.Tensor:
        region = {ARENA: arena, **self._regions}.get(number) if type(number) is int else None
        try:
            if region is None:
                raise ValueError("an output in memory that it never shared")
            return region.view(layout)
        except (ValueError, RuntimeError) as error:
            raise BrokeProtocol(self._peer, str(error)) from None

    def close(self) -> None:
        while self._regions:
            self._regions.popitem()[1].close()

    def open(self, message: Message) -> None:
        descriptors = self._peer.channel.take_descriptors()
        try:
            match message:
                case {"window": int(number), "size": int(size), "blocks": list(blocks)} if (
                    number > ARENA
                    and len(self._regions) < _MOST_WINDOWS
                    and all(type(n) is int and 0 < n < _MOST_BYTES for n in (size, *blocks))
                ):
                    if number not in self._regions:
                        self._regions[number] = self._kind(size)
                    for descriptor, block in zip(descriptors, blocks, strict=True):
                        self._regions[number].map(descriptor, block)
                case _:
                    raise ValueError("no such window")
        except (ValueError, OSError, DriverError) as error:
            raise BrokeProtocol(self._peer, f"memory that cannot be mapped ({error})") from None
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
