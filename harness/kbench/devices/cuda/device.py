"""The card, and kbench's few kernels of its own."""

import functools
import os
from contextlib import AbstractContextManager
from ctypes import c_float, c_longlong, c_void_p
from pathlib import Path
from typing import Any

import torch
from cuda.bindings import nvrtc

from kbench.devices.base import Device
from kbench.devices.cuda.clock import CardClock
from kbench.devices.cuda.driver import api, call, why_contexts_do_not_take_turns
from kbench.devices.cuda.memory import CardRegion
from kbench.devices.cuda.runner import CardRunner
from kbench.errors import MachineError
from kbench.protocol.layout import raw

_THREADS, _TILE, MAX_BLOCKS = 256, 2048, 2048
_HUGE = 1e15  # Above this, squares summed in float32 could overflow.
_ARGUMENTS = (c_void_p, c_void_p, c_void_p, c_longlong, c_longlong, c_float, c_float, c_void_p)


class Cuda(Device):
    name = "cuda"
    region, clock, runner = CardRegion, CardClock, CardRunner
    is_accelerator = has_tf32 = True
    arena_places = 16
    worker_bytes = 1 << 30
    max_problems = 12

    def __init__(self, card: str) -> None:
        super().__init__(card)
        os.environ["CUDA_VISIBLE_DEVICES"] = card
        self._opened = False

    def memory(self) -> tuple[int, int]:
        if not self._opened and (why := why_contexts_do_not_take_turns()):
            raise MachineError(
                f"{why}, and run `kbench stop`. Or choose another card with CUDA_VISIBLE_DEVICES."
            )
        self._opened = True
        return torch.cuda.mem_get_info()  # It also binds the calling thread to the context.

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def empty_cache(self) -> None:
        torch.cuda.empty_cache()

    def cached_bytes(self) -> int:
        return torch.cuda.memory_reserved() - torch.cuda.memory_allocated()

    def isolate_allocations(self) -> None:
        graph, cache = torch.cuda.CUDAGraph, torch.cuda.memory.caching_allocator_enable
        begin, end = graph.capture_begin, graph.capture_end

        def capture_begin(*args: Any, **kwargs: Any) -> None:
            cache(True)  # Only the caching allocator can allocate during a capture.
            begin(*args, **kwargs)

        def capture_end(self: torch.cuda.CUDAGraph) -> None:
            end(self)
            cache(False)

        graph.capture_begin, graph.capture_end = capture_begin, capture_end  # type: ignore[method-assign]
        cache(False)

    def profiled(self) -> AbstractContextManager[object]:
        return torch.cuda.profiler.profile()

    def properties(self) -> dict[str, Any]:
        card = torch.cuda.get_device_properties(0)
        found = {name: getattr(card, name) for name in dir(card) if not name.startswith("_")}
        return {name: value for name, value in found.items() if isinstance(value, int | str)}

    def binary(self) -> bytes:
        return _binary()

    def snapshot(self, view: torch.Tensor) -> torch.Tensor:
        # A kernel, since a copy engine could run while the solution is still computing.
        return torch.add(raw(view), 0).view(view.dtype)

    def errors(
        self, actual: torch.Tensor, expected: torch.Tensor, scales: torch.Tensor, limit: float
    ) -> tuple[float, float, int] | None:
        kernel = _kernels().get(expected.dtype)
        if kernel is None or actual.dtype != expected.dtype:
            return None
        tensors = [tensor.contiguous() for tensor in (actual, expected, scales)]
        totals, count = torch.zeros(4, dtype=torch.float64, device="cuda"), expected.numel()
        huge = min(torch.finfo(expected.dtype).max / 2, _HUGE)
        pointers = [tensor.data_ptr() for tensor in tensors]
        values = (*pointers, count, count // scales.numel(), limit, huge, totals.data_ptr())
        grid = (min(-(-count // _TILE), MAX_BLOCKS), 1, 1)
        call(api.cuLaunchKernel, kernel, *grid, _THREADS, 1, 1, 0, 0, (values, _ARGUMENTS), 0)
        squares, largest, wrong, unusable = totals.tolist()
        return None if unusable else (squares, largest, int(wrong))


@functools.cache
def _binary() -> bytes:
    source = Path(__file__).with_name("kernels.cu")
    program = call(nvrtc.nvrtcCreateProgram, source.read_bytes(), b"kernels.cu", 0, [], [])
    target = b"--gpu-architecture=sm_%d%d" % torch.cuda.get_device_capability()
    if nvrtc.nvrtcCompileProgram(program, 1, [target])[0]:
        return b""  # This NVRTC is older than the card.
    binary = bytes(call(nvrtc.nvrtcGetCUBINSize, program))
    call(nvrtc.nvrtcGetCUBIN, program, binary)
    return binary


@functools.cache
def _kernels() -> dict[torch.dtype, Any]:
    if not _binary():
        return {}  # Torch's operators give the same, slowly.
    module = call(api.cuModuleLoadData, _binary())
    return {
        getattr(torch, name): call(api.cuModuleGetFunction, module, name.encode())
        for name in ("float32", "float16", "bfloat16")
    }
