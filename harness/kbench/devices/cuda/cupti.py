"""List a call's kernels through CUPTI, which starts far more quickly than `torch.profiler`."""

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from ctypes import POINTER, byref, c_size_t, c_uint8, c_uint32, c_void_p
from pathlib import Path
from typing import Any

import torch

from kbench.devices.cuda import memory
from kbench.protocol.messages import Launch

_COPY, _FILL, _KERNEL = 1, 2, 10
_BUFFER_PER_THREAD = 9
_BUFFER_BYTES = 8 << 20
# The start of a kernel's record, which has not changed since CUDA 9.
_KERNEL_RECORD = struct.Struct("=I2xH8xQQ8x12x3i3iiiI8x8xQ")
_TRANSFER_RECORD = struct.Struct("=16xQQ")
_Requested = ctypes.CFUNCTYPE(None, POINTER(c_void_p), POINTER(c_size_t), POINTER(c_size_t))
_Completed = ctypes.CFUNCTYPE(None, c_void_p, c_uint32, c_void_p, c_size_t, c_size_t)

_buffers: list[Any] = []
_free: list[int] = []  # The addresses of those that CUPTI has handed back.
_records: list[tuple[int, dict[str, Any]]] = []  # Each with the time of its start.


def trace(passes: Sequence[Callable[[], object]]) -> list[Launch] | None:
    """One record for each launch, or None if CUPTI is not to be had."""
    cupti = _library()
    if cupti is None:
        return None
    # The callback that hands out buffers needs Python's lock, which a solution may hold while it
    # waits for a thread that launches. So all threads share a buffer, which a first launch fetches.
    cupti.cuptiActivitySetAttribute(_BUFFER_PER_THREAD, byref(c_size_t(1)), byref(c_uint8(0)))
    if cupti.cuptiActivityRegisterCallbacks(_requested, _completed):
        return None
    if any(cupti.cuptiActivityEnable(kind) for kind in (_COPY, _FILL, _KERNEL)):
        return None
    launches = []
    for number, work in enumerate(passes):
        cupti.cuptiActivityFlushAll(1)  # It has gone on recording since the last trace.
        _records.clear()
        memory.tick()
        torch.cuda.synchronize()
        work()
        torch.cuda.synchronize()
        cupti.cuptiActivityFlushAll(1)
        ordered = sorted(_records, key=lambda record: record[0])[1:]
        launches += [Launch(**fields, backward=number > 0) for _, fields in ordered]
    return launches


@functools.cache
def _library() -> ctypes.CDLL | None:
    """The copy that torch has loaded, which matches its CUDA version."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        if "/libcupti" in line:
            return ctypes.CDLL(line[line.index("/") :])
    return None


@_Requested
def _requested(buffer: Any, size: Any, most_records: Any) -> None:
    if not _free:
        _buffers.append((ctypes.c_uint64 * (_BUFFER_BYTES // 8))())
        _free.append(ctypes.addressof(_buffers[-1]))
    buffer[0], size[0], most_records[0] = _free.pop(), _BUFFER_BYTES, 0


@_Completed
def _completed(context: int, stream: int, buffer: int, size: int, used: int) -> None:
    cupti, record = _library(), c_void_p()
    assert cupti
    while not cupti.cuptiActivityGetNextRecord(c_void_p(buffer), c_size_t(used), byref(record)):
        _records.append(_read(record))
    if buffer:
        ctypes.memset(buffer, 0, used)
        _free.append(buffer)


def _read(record: c_void_p) -> tuple[int, dict[str, Any]]:
    kind = ctypes.cast(record, POINTER(c_uint32))[0]
    if kind != _KERNEL:
        start, end = _TRANSFER_RECORD.unpack(ctypes.string_at(record, _TRANSFER_RECORD.size))
        label = "[memcpy]" if kind == _COPY else "[memset]"
        return start, {"name": label, "time_us": (end - start) / 1e3, "origin": "library"}
    _, registers, start, end, *shape, static, dynamic, local, name = _KERNEL_RECORD.unpack(
        ctypes.string_at(record, _KERNEL_RECORD.size)
    )
    symbol = ctypes.string_at(name).decode(errors="replace") if name else "?"
    return start, {
        "name": torch._C._demangle(symbol) if symbol.startswith("_Z") else symbol,
        "symbol": symbol,
        "time_us": (end - start) / 1e3,
        "grid": shape[:3],
        "block": shape[3:],
        "registers": registers,
        "shared_bytes": static + dynamic,
        "local_bytes": local,
    }
