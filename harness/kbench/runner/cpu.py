"""A runner on the CPU. Outputs are copied into a window that the judge has mapped."""

import ctypes
import os
import sys
from collections.abc import Callable
from time import perf_counter_ns
from typing import Any

import torch
from torch._C import _autograd, _profiler

from kbench.device import Region
from kbench.device.cpu import HostRegion
from kbench.device.region import pack
from kbench.runner import extensions
from kbench.runner.backend import Backend
from kbench.wire import Channel, Message

_TRIM_THRESHOLD, _MMAP_MAX, _PERTURB = -1, -4, -6
_POISON = 0x80  # malloc fills with its complement: NaN in float16, 3e38 in float32.
_OWN = "extension::"


class HostBackend(Backend):
    device = "cpu"

    def __init__(self, channel: Channel) -> None:
        super().__init__(channel)
        self._window: HostRegion | None = None
        self._number = 0
        self._mallopt = getattr(ctypes.CDLL(None), "mallopt", lambda option, value: 0)
        # Keep freed memory, as torch does on a card. Else page faults would be timed.
        self._mallopt(_MMAP_MAX, 0)
        self._mallopt(_TRIM_THRESHOLD, 2**31 - 1)
        torch.set_num_threads(1)

    def arm(self, arena: Region, *, poison: bool, forget: bool, place: int) -> None:
        self._mallopt(_PERTURB, _POISON if poison else 0)
        if forget:
            self._window = None

    def call(self, forward: Callable[[], object], flag: int | None) -> tuple[object, Message]:
        start = perf_counter_ns()
        result = forward()
        elapsed = perf_counter_ns() - start
        with torch._C.DisableTorchFunction():
            described, tensors = self._leaves(result)
            layouts, size = pack(tensors)
            if self._window is None or self._window.size < size:
                self._window, descriptor = HostRegion.create(size)
                self._number += 1
                size = self._window.size
                self._channel.send(
                    {"window": self._number, "size": size, "blocks": [size]}, [descriptor]
                )
                os.close(descriptor)
            for layout, tensor in zip(layouts, tensors, strict=True):
                self._window.put(layout, tensor)
        reply = self._reply(described, [(self._number, layout) for layout in layouts])
        return result, reply | {"stopwatch_us": elapsed / 1e3}

    def trace(self, forward: Callable[[], object], repeatable: bool) -> list[dict[str, Any]] | None:
        """The quickest of three calls, since one can be interrupted anywhere."""
        traces = [self._trace(forward) for _ in range(3 if repeatable else 1)]
        return min(traces, key=lambda launches: sum(launch["time_us"] for launch in launches))

    def _trace(self, forward: Callable[[], object]) -> list[dict[str, Any]]:
        """Time in each ATen operator and each extension function, less what that calls."""
        functions = {id(value) for module in extensions.loaded for value in vars(module).values()}
        scopes = []

        def mark(frame: object, event: str, function: Any) -> None:
            if event == "c_call" and id(function) in functions:
                scopes.append(_autograd._record_function_with_args_enter(_OWN + function.__name__))
            elif event in ("c_return", "c_exception") and id(function) in functions:
                _autograd._record_function_with_args_exit(scopes.pop())

        settings = (False,) * 5
        config = _profiler.ProfilerConfig(
            _profiler.ProfilerState.CPU, *settings, _profiler._ExperimentalConfig()
        )
        _autograd._enable_profiler_legacy(config)
        sys.setprofile(mark)
        try:
            forward()
        finally:
            sys.setprofile(None)
            threads = _autograd._disable_profiler_legacy()
        launches = []
        stack: list[list[Any]] = []
        for event in threads[0] if threads else []:
            if event.kind() == "push":
                stack.append([event, 0.0])
            elif event.kind() == "pop" and stack:
                begin, inner = stack.pop()
                spent = begin.cpu_elapsed_us(event)
                launches.append({"name": begin.name(), "time_us": max(spent - inner, 0)})
                if stack:
                    stack[-1][1] += spent
        return launches

    def release(self) -> None:
        self._window = None

    def tick(self) -> None:
        pass

    def peak_bytes(self) -> None:
        return None
