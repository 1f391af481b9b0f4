"""One core of the CPU as a device. Outputs are copied into a window that the judge has mapped."""

import ctypes
import fcntl
import mmap
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from time import perf_counter_ns
from typing import Any, Self

import torch
from torch._C import _autograd, _profiler
from torch.autograd.profiler import record_function

from kbench import quotas
from kbench.devices.base import Clock, Device, Patience, Reading, Region, Runner, Slack
from kbench.protocol.channel import Channel
from kbench.protocol.layout import Layout, pack, round_up
from kbench.protocol.messages import Arm, Go, Launch, Window

_TRIM_THRESHOLD, _MMAP_MAX, _PERTURB = -1, -4, -6
_POISON = 0x80  # malloc fills with its complement: NaN in float16, 3e38 in float32.
_EXTENSION = "extension::"
_TORCHS_OPERATORS = ("aten", "prim", "prims", "quantized", "mkldnn", "mkl", "inductor", "autograd")


class HostRegion(Region):
    """A sealed anonymous file."""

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
        self.mapped, self._views = 0, {}
        self.__dict__.pop("_memory", None)  # It is unmapped when its last view goes.

    def bytes(self, offset: int, size: int) -> torch.Tensor:
        return torch.frombuffer(self._memory, dtype=torch.uint8, count=size, offset=offset)


class HostClock(Clock):
    """Wall time."""

    own_rounds = False
    spin_s = 0.0
    slack = Slack(30.0, 0.05)
    offset_us = 0.0
    drift = 0.5
    patience = Patience(1.0, 1.0)

    def start(self, copies: Sequence[int]) -> None:
        self._start = perf_counter_ns()

    def stop(self) -> Reading:
        return Reading((perf_counter_ns() - self._start) / 1e3)


class HostRunner(Runner):
    spin_s = 0.0

    def __init__(self, channel: Channel) -> None:
        super().__init__(channel)
        self._window: HostRegion | None = None
        self._number = 0
        self._mallopt = getattr(ctypes.CDLL(None), "mallopt", lambda option, value: 0)
        # Keep freed memory, as torch does on a card. Else page faults would be timed.
        self._mallopt(_MMAP_MAX, 0)
        self._mallopt(_TRIM_THRESHOLD, 2**31 - 1)

    def arm(self, arena: Region, command: Arm) -> None:
        self._mallopt(_PERTURB, 0 if command.timed else _POISON)
        if command.forget:
            self._window = None

    def run(self, work: Callable[[], object], command: Go) -> Callable[[], float]:
        start = perf_counter_ns()
        work()
        elapsed = perf_counter_ns() - start
        return lambda: elapsed / 1e3

    def share(self, tensors: Sequence[torch.Tensor]) -> tuple[list[tuple[int, Layout]], bool]:
        layouts, size = pack(tensors)
        if self._window is None or self._window.size < size:
            self._window, descriptor = HostRegion.create(size)
            self._number += 1
            size = self._window.size
            self._channel.post(Window(number=self._number, size=size, blocks=[size]), [descriptor])
            os.close(descriptor)
        for layout, tensor in zip(layouts, tensors, strict=True):
            self._window.put(layout, tensor)
        return [(self._number, layout) for layout in layouts], False

    def trace(
        self, passes: Sequence[Callable[[], object]], repeatable: bool, extensions: Sequence[Any]
    ) -> list[Launch]:
        """The quickest of three calls, since one can be interrupted anywhere."""
        traces = [
            [one for n, work in enumerate(passes) for one in _trace(work, bool(n), extensions)]
            for _ in range(3 if repeatable else 1)
        ]
        return min(traces, key=lambda launches: sum(launch.time_us for launch in launches))

    def release(self) -> None:
        self._window = None


def _trace(work: Callable[[], object], backward: bool, extensions: Sequence[Any]) -> list[Launch]:
    """Time in each operator and each function of an extension, less what that calls."""
    functions = {id(v) for module in extensions for v in getattr(module, "__dict__", {}).values()}
    scopes = []

    def mark(frame: object, event: str, function: Any) -> None:
        if event == "c_call" and id(function) in functions:
            name = _EXTENSION + function.__name__
            scopes.append(_autograd._record_function_with_args_enter(name))
        elif event in ("c_return", "c_exception") and id(function) in functions:
            _autograd._record_function_with_args_exit(scopes.pop())

    config = _profiler.ProfilerConfig(
        _profiler.ProfilerState.CPU, *(False,) * 5, _profiler._ExperimentalConfig()
    )
    _autograd._enable_profiler_legacy(config)
    by_address = any(isinstance(extension, os.PathLike) for extension in extensions)
    sys.setprofile(mark)
    try:  # A call through ctypes shows only as time that no operator takes.
        with record_function(f"{_EXTENSION}ctypes") if by_address else nullcontext():
            work()
    finally:
        sys.setprofile(None)
        threads = _autograd._disable_profiler_legacy()
    launches = []
    stack: list[list[Any]] = []
    if threads:
        for event in threads[0]:
            if event.kind() == "push":
                stack.append([event, 0.0])
            elif event.kind() == "pop" and stack:
                begin, inner = stack.pop()
                spent, name = begin.cpu_elapsed_us(event), begin.name()
                # Operators and C++ autograd functions have a namespace; Python's scopes have none.
                namespace, colons, _ = name.partition("::")
                own = bool(extensions and colons) and namespace not in _TORCHS_OPERATORS
                launches.append(
                    Launch(
                        name=name,
                        time_us=max(spent - inner, 0),
                        origin="solution" if own else "library",
                        backward=backward,
                    )
                )
                if stack:
                    stack[-1][1] += spent
    return launches


class Cpu(Device):
    name = "cpu"
    region, clock, runner = HostRegion, HostClock, HostRunner
    is_accelerator = has_tf32 = False
    arena_places = 2
    worker_bytes = 100 << 20
    max_problems = 4

    def __init__(self, card: str) -> None:
        super().__init__(card)
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        torch.set_num_threads(1)

    def memory(self) -> tuple[int, int]:
        total = quotas.memory_bytes()
        return total, total  # What is free says nothing, since the page cache takes the rest.

    def cores(self) -> set[int]:
        return {int(self.card)}  # The judge and both sides take turns, so one serves all alike.
