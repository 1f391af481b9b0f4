"""The system calls that Python does not wrap."""

import contextlib
import ctypes
import os
import platform

_libc = ctypes.CDLL(None, use_errno=True)
_libc.syscall.restype = ctypes.c_long

MACHINE = platform.machine()
PR_SET_PDEATHSIG, PR_SET_DUMPABLE, PR_SET_SECCOMP, PR_SET_NO_NEW_PRIVS = 1, 4, 22, 38


def call(function: str, *args: object) -> int:
    """Call into libc, and raise `OSError` on failure. Integers are passed at full width."""
    wide = [ctypes.c_long(arg) if isinstance(arg, int) else arg for arg in args]
    result: int = getattr(_libc, function)(*wide)
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, f"{function}{args[:2]}: {os.strerror(code)}")
    return result


def prctl(option: int, first: int, second: object = 0) -> None:
    call("prctl", option, first, second, 0, 0)


def signal_on_parent_death(signal: int) -> None:
    prctl(PR_SET_PDEATHSIG, signal)


def drop_capabilities() -> None:
    version_3 = (ctypes.c_uint32 * 2)(0x20080522, 0)
    call("capset", version_3, (ctypes.c_uint32 * 6)())


def close_all_but(keep: list[int]) -> None:
    """Close every file descriptor above stderr that is not in `keep`."""
    for fd in map(int, os.listdir("/proc/self/fd")):
        if fd > 2 and fd not in keep:
            with contextlib.suppress(OSError):  # The listing's own descriptor is already closed.
                os.close(fd)
