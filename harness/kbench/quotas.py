"""The cores and memory that this process may use: the machine's, within its cgroups' quotas."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

_MEMBERSHIPS = Path("/proc/self/cgroup")
_MOUNTS = Path("/sys/fs/cgroup")
_SPARED_SHARE = 0.2


def core_count() -> int:
    """How many cores it can keep busy."""
    found = [*_quotas("", "cpu.max"), *_quotas("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return min([len(os.sched_getaffinity(0)), *(math.ceil(us / period) for us, period in found)])


def compilers_cores() -> list[int]:
    """Compilers go on during a timing, so some cores are spared for that. A judge or a worker that
    has to share a core misses its signal by milliseconds."""
    cores = sorted(os.sched_getaffinity(0))
    return cores[int(_SPARED_SHARE * len(cores)) :]


def memory_bytes() -> int:
    found = [*_quotas("", "memory.max"), *_quotas("memory", "memory.limit_in_bytes")]
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([machine, *(limit for (limit,) in found)])


def _quotas(controller: str, *files: str) -> Iterator[list[int]]:
    """The numbers in these files, for its cgroup and each above. Version 2 names no controller."""
    for line in _MEMBERSHIPS.read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        if controller not in controllers.split(","):
            continue
        own = Path(name.lstrip("/"))
        for folder in (own, *own.parents):  # A container's mount begins at its own cgroup.
            with contextlib.suppress(OSError, ValueError):  # Without a quota: "max", or -1.
                texts = [(_MOUNTS / controller / folder / file).read_text() for file in files]
                numbers = [int(word) for text in texts for word in text.split()]
                if numbers[0] > 0:
                    yield numbers
