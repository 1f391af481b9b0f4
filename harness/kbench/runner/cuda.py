"""A runner on a card. Outputs stay where they are: the judge maps the memory that holds them."""

import gc
import os
from collections.abc import Callable
from typing import Any

import torch

from kbench.device import Layout, Region, cuda, driver
from kbench.runner import cupti
from kbench.runner.backend import Backend
from kbench.wire import MAX_DESCRIPTORS, Channel, Message

_POISON = 0xFF  # NaN in every floating-point type.
_ARENA = 0  # Its number as a window.
_SPACER_BYTES = 8 << 20


class CardBackend(Backend):
    device = "cuda"
    spin = 0.02

    def __init__(self, channel: Channel) -> None:
        super().__init__(channel)
        self._flush = cuda.flush_buffer().zero_()
        self._start, self._end = cuda.event(), cuda.event()
        self._windows: dict[tuple[int, ...], int] = {}
        self._count = _ARENA
        self._spacer = _spacer(0)
        self.tick()

    def arm(self, arena: Region, *, poison: bool, forget: bool, place: int) -> None:
        assert isinstance(arena, cuda.CardRegion)
        self._arena = arena
        if forget:
            self._windows.clear()
        if place * _SPACER_BYTES != len(self._spacer):  # What the model allocates moves with it.
            self._spacer = _spacer(0)  # First free the old one.
            self._spacer = _spacer(place)
        if poison:
            torch.cuda.reset_peak_memory_stats()
            for segment in torch.cuda.memory_snapshot():
                ordinary = tuple(segment["segment_pool_id"]) == (0, 0)  # Not a graph's pool.
                for block in segment["blocks"]:
                    if ordinary and block["state"] == "inactive":
                        driver.fill(block["address"], block["size"], _POISON)
            torch.cuda.synchronize()

    def call(self, forward: Callable[[], object], flag: int | None) -> tuple[object, Message]:
        if flag is None:
            self.tick()
            torch.cuda.synchronize()
            self._flush.zero_()
            cuda.pause(cuda.LAUNCH_CYCLES)
            self._start.record()
            result = forward()
            self._end.record()
            outputs, reply = self._share(result)
            torch.cuda.synchronize()
            return outputs, reply | {"stopwatch_us": self._start.elapsed_time(self._end) * 1e3}
        try:
            result = forward()
        finally:
            driver.write_flag(torch._C._cuda_getCurrentRawStream(0), self._arena.address, flag)
        outputs, reply = self._share(result)
        torch.cuda.synchronize()
        return outputs, reply

    def _share(self, result: object) -> tuple[list[torch.Tensor], Message]:
        places, copied = [], False
        with torch._C.DisableTorchFunction():
            described, tensors = self._leaves(result)
            for index, tensor in enumerate(tensors):
                try:
                    places.append(self._place(tensor))
                except driver.DriverError:  # Memory from a raw cudaMalloc cannot be shared.
                    tensors[index], copied = tensor.clone(), True
                    places.append(self._place(tensors[index]))
        return tensors, self._reply(described, places) | {"copied": copied}

    def _place(self, tensor: torch.Tensor) -> tuple[int, Layout]:
        address, span = tensor.data_ptr(), Layout.of(tensor).span
        if span == 0:
            return _ARENA, Layout.of(tensor)
        if 0 <= address - self._arena.address < self._arena.size:
            return _ARENA, Layout.of(tensor, address - self._arena.address)
        blocks = [driver.extent(address)]
        while sum(blocks[-1]) < address + span:
            blocks.append(driver.extent(sum(blocks[-1])))
        # The allocator may have put other memory at the same address since the last call.
        identity = tuple(driver.block_id(start) for start, _ in blocks)
        if identity not in self._windows:
            self._count += 1
            self._export(self._count, blocks)
            self._windows[identity] = self._count
        return self._windows[identity], Layout.of(tensor, address - blocks[0][0])

    def _export(self, window: int, blocks: list[tuple[int, int]]) -> None:
        total = sum(size for _, size in blocks)
        for first in range(0, len(blocks), MAX_DESCRIPTORS):
            batch, descriptors = blocks[first : first + MAX_DESCRIPTORS], []
            for start, _ in batch:
                handle = driver.retain(start)
                descriptors.append(driver.export(handle))
                driver.release(handle)
            sizes = [size for _, size in batch]
            self._channel.send({"window": window, "size": total, "blocks": sizes}, descriptors)
            for descriptor in descriptors:
                os.close(descriptor)

    def trace(self, forward: Callable[[], object], repeatable: bool) -> list[dict[str, Any]] | None:
        self._flush.zero_()
        torch.cuda.synchronize()
        return cupti.trace(forward)

    def release(self) -> None:
        self._windows.clear()
        self._spacer = _spacer(0)
        gc.collect()
        torch.cuda.empty_cache()

    def tick(self) -> None:
        cuda.tick()

    def peak_bytes(self) -> int:
        return torch.cuda.max_memory_allocated() - self._flush.nbytes


def _spacer(place: int) -> torch.Tensor:
    return torch.empty(place * _SPACER_BYTES, dtype=torch.uint8, device="cuda")
