"""The parts of the CUDA driver that torch does not expose. As a script, it lists the cards."""

import ctypes
import functools
import json
import uuid
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

_PINNED, _POSIX_DESCRIPTOR, _ON_DEVICE, _READ_WRITE = 1, 1, 1, 3
_OUT_OF_MEMORY, _NOT_INITIALISED = 2, 3
_EQUAL, _NON_BLOCKING, _MEMORY_BLOCK_ID = 1, 1, 20
_CLOCK_RATE, _CAPABILITY_MAJOR, _CAPABILITY_MINOR = 13, 75, 76
PAGE = 2 << 20  # The granularity of shareable memory.


class DriverError(RuntimeError):
    pass


class _Properties(ctypes.Structure):
    _fields_ = (
        ("type", c_int),
        ("handle_types", c_int),
        ("location", c_int * 2),
        ("windows", c_void_p),
        ("flags", c_uint64),
    )


@functools.cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def call(function: str, *args: object) -> None:
    if status := getattr(library(), function)(*args):
        name = ctypes.c_char_p()
        library().cuGetErrorName(status, byref(name))
        message = f"{function}: {(name.value or b'?').decode()}"
        raise MemoryError(message) if status == _OUT_OF_MEMORY else DriverError(message)


def create(size: int) -> int:
    """A handle on `size` bytes of the card's memory, which another process can map."""
    handle, properties = c_uint64(), _Properties(_PINNED, _POSIX_DESCRIPTOR, (_ON_DEVICE, 0))
    call("cuMemCreate", byref(handle), c_size_t(size), byref(properties), c_uint64(0))
    return handle.value


def retain(address: int) -> int:
    """A handle on the memory mapped at `address`."""
    handle = c_uint64()
    call("cuMemRetainAllocationHandle", byref(handle), c_void_p(address))
    return handle.value


def release(handle: int) -> None:
    call("cuMemRelease", c_uint64(handle))


def extent(address: int) -> tuple[int, int]:
    """The start and size of the mapping that holds `address`."""
    start, size = c_uint64(), c_size_t()
    call("cuMemGetAddressRange_v2", byref(start), byref(size), c_uint64(address))
    return start.value, size.value


def export(handle: int) -> int:
    descriptor = c_int()
    call(
        "cuMemExportToShareableHandle",
        *(byref(descriptor), c_uint64(handle), _POSIX_DESCRIPTOR, c_uint64(0)),
    )
    return descriptor.value


def reserve(size: int) -> int:
    address = c_uint64()
    call("cuMemAddressReserve", byref(address), c_size_t(size), *[c_uint64(0)] * 3)
    return address.value


def unreserve(address: int, size: int) -> None:
    call("cuMemAddressFree", c_uint64(address), c_size_t(size))


def receive(descriptor: int) -> int:
    """A handle on exported memory."""
    handle = c_uint64()
    call("cuMemImportFromShareableHandle", byref(handle), c_void_p(descriptor), _POSIX_DESCRIPTOR)
    return handle.value


def map_and_release(handle: int, address: int, size: int) -> None:
    """Map memory at a reserved address. It then lives until every process has unmapped it."""
    zero = c_uint64(0)
    try:
        call("cuMemMap", c_uint64(address), c_size_t(size), zero, c_uint64(handle), zero)
    finally:
        release(handle)
    access = (c_int * 3)(_ON_DEVICE, 0, _READ_WRITE)
    call("cuMemSetAccess", c_uint64(address), c_size_t(size), access, c_size_t(1))


def unmap(address: int, size: int) -> None:
    call("cuMemUnmap", c_uint64(address), c_size_t(size))


def block_id(address: int) -> int:
    """A number for the physical block at `address`, which no later block gets."""
    value = c_uint64()
    call("cuPointerGetAttribute", byref(value), _MEMORY_BLOCK_ID, c_uint64(address))
    return value.value


def fill(address: int, size: int, byte: int) -> None:
    call("cuMemsetD8_v2", c_uint64(address), ctypes.c_ubyte(byte), c_size_t(size))


def new_stream() -> int:
    """A stream that does not wait for the default one."""
    stream = c_void_p()
    call("cuStreamCreate", byref(stream), _NON_BLOCKING)
    return stream.value or 0


def write_flag(stream: int, address: int, value: int) -> None:
    """Write `value` once the stream's earlier work is done."""
    call("cuStreamWriteValue32_v2", c_void_p(stream), c_uint64(address), value, 0)


def await_flag(stream: int, address: int, value: int) -> None:
    """Hold the stream's later work back until `address` holds `value`."""
    call("cuStreamWaitValue32_v2", c_void_p(stream), c_uint64(address), value, _EQUAL)


def initialised() -> bool:
    """Whether this process has started the driver, after which its forks cannot."""
    return bool(library().cuDeviceGetCount(byref(c_int())) != _NOT_INITIALISED)


def clock_hz() -> float:
    kilohertz = c_int()
    call("cuDeviceGetAttribute", byref(kilohertz), _CLOCK_RATE, 0)
    return kilohertz.value * 1e3


def _describe(ordinal: int) -> dict[str, str]:
    device, major, minor, version = c_int(), c_int(), c_int(), c_int()
    name, identity = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
    call("cuDeviceGet", byref(device), ordinal)
    call("cuDeviceGetName", name, len(name), device)
    call("cuDeviceGetUuid_v2", identity, device)
    call("cuDeviceGetAttribute", byref(major), _CAPABILITY_MAJOR, device)
    call("cuDeviceGetAttribute", byref(minor), _CAPABILITY_MINOR, device)
    call("cuDriverGetVersion", byref(version))
    kind = "MIG" if b" MIG " in name.value else "GPU"
    return {
        "id": f"{kind}-{uuid.UUID(bytes=identity.raw)}",
        "name": name.value.decode(),
        "capability": f"{major.value}.{minor.value}",
        "driver": f"{version.value // 1000}.{version.value % 1000 // 10}",
    }


if __name__ == "__main__":
    count = c_int()
    call("cuInit", 0)
    call("cuDeviceGetCount", byref(count))
    print(json.dumps([_describe(ordinal) for ordinal in range(count.value)]))
