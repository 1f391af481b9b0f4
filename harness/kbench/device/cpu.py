"""Shared host memory: a sealed anonymous file."""

import fcntl
import mmap
import os
from typing import Self

import torch

from kbench.device.region import Region, round_up


class HostRegion(Region):
    device = "cpu"

    @classmethod
    def create(cls, size: int) -> tuple[Self, int]:
        region = cls(round_up(max(size, 1), mmap.PAGESIZE))
        descriptor = os.memfd_create("kbench", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        os.ftruncate(descriptor, region.size)
        seals = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL
        fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, seals)
        region.map(descriptor, region.size)
        return region, descriptor

    def map(self, descriptor: int, size: int) -> None:
        # A file that shrinks under its reader kills that reader.
        sealed = fcntl.fcntl(descriptor, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK
        if not sealed or size != self.size or self.mapped:
            raise ValueError("host memory must come as one sealed file")
        self._memory = mmap.mmap(descriptor, size)
        self.mapped = size

    def close(self) -> None:
        self.mapped = 0
        self.__dict__.pop("_memory", None)  # It is unmapped when its last view goes.

    def bytes(self, offset: int, size: int) -> torch.Tensor:
        return torch.frombuffer(self._memory, dtype=torch.uint8, count=size, offset=offset)
