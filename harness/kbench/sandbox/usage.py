"""What a sandbox's processes use together, against their limits."""

import contextlib
import os
from pathlib import Path

from kbench.sandbox.policy import Limits

_PAGE = os.sysconf("SC_PAGE_SIZE")

ThreadTicks = dict[tuple[int, int], int]  # Processor time, by the ids of process and thread.


def members(group: int) -> list[int]:
    found = []
    for name in os.listdir("/proc"):
        if name.isdigit():
            with contextlib.suppress(OSError):
                if os.getpgid(int(name)) == group:
                    found.append(int(name))
    return found


def threads(processes: list[int]) -> list[tuple[int, int]]:
    """The ids of each one's process, and its own."""
    found: list[tuple[int, int]] = []
    for pid in processes:
        with contextlib.suppress(OSError):
            found += [(pid, int(thread)) for thread in os.listdir(f"/proc/{pid}/task")]
    return found


def thread_ticks(group: int) -> ThreadTicks:
    found = {}
    for pid, thread in threads(members(group)):
        with contextlib.suppress(OSError, ValueError):
            stat = Path(f"/proc/{pid}/task/{thread}/stat").read_bytes()
            user, system = map(int, stat.rpartition(b")")[2].split()[11:13])
            found[pid, thread] = user + system
    return found


def broken_limit(group: int, folders: list[Path], limits: Limits) -> str | None:
    """The limit that the process group has passed, in words, if there is one."""
    processes = members(group)
    if len(processes) > limits.processes:
        return f"more than {limits.processes} processes"
    if len(threads(processes)) > limits.threads:  # RLIMIT_NPROC needs a user or namespaces.
        return f"more than {limits.threads} threads"
    # Resident sizes count pages shared after a fork many times, but are far quicker to read.
    if all(_memory(processes, exact=exact) > limits.memory for exact in (False, True)):
        return f"more than {limits.memory >> 20} MiB of host memory"
    if sum(map(_size, folders)) > limits.disk:
        return f"more than {limits.disk >> 20} MiB of files"
    return None


def _memory(processes: list[int], *, exact: bool) -> int:
    total, anonymous_files = 0, {}
    for pid in processes:
        with contextlib.suppress(OSError, IndexError):
            total += _proportional_size(pid) if exact else _resident_size(pid)
            for entry in os.scandir(f"/proc/{pid}/fd"):
                with contextlib.suppress(OSError):
                    if os.readlink(entry.path).startswith("/memfd:"):
                        found = os.stat(entry.path)
                        anonymous_files[found.st_ino] = found.st_blocks * 512
    return total + sum(anonymous_files.values())


def _resident_size(pid: int) -> int:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * _PAGE


def _proportional_size(pid: int) -> int:
    try:
        return int(Path(f"/proc/{pid}/smaps_rollup").read_text().split("Pss:")[1].split()[0]) << 10
    except PermissionError:  # A process can close this file to others.
        return _resident_size(pid)


def _size(folder: Path) -> int:
    total = 0
    for parent, folders, files in os.walk(folder):
        for name in folders + files:
            with contextlib.suppress(OSError):
                total += max(os.lstat(os.path.join(parent, name)).st_blocks * 512, _PAGE)
    return total
