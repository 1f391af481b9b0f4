"""The machine's GPUs, and the lock that gives one evaluation a card to itself. No torch here."""

import fcntl
import functools
import json
import os
import platform
import re
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from kbench.errors import MachineError

_POLL_S = 0.01


@dataclass(frozen=True)
class Card:
    """A GPU or, without one, a processor core."""

    device: Literal["cpu", "cuda"]
    id: str
    name: str
    capability: str | None = None
    driver: str | None = None


@functools.cache
def gpus() -> list[Card]:
    """The visible GPUs. Another process asks, because one that has used CUDA cannot fork."""
    if not any(Path("/dev").glob("nvidia*")) and not Path("/dev/dxg").exists():
        return []
    script = Path(__file__).parents[1] / "device" / "driver.py"
    done = subprocess.run([sys.executable, "-I", script], capture_output=True, check=False)
    return [Card("cuda", **card) for card in json.loads(done.stdout or "[]")]


def cores() -> list[Card]:
    found = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M)
    name = found[1] if found else platform.machine()
    return [Card("cpu", str(core), name) for core in sorted(os.sched_getaffinity(0), reverse=True)]


def usable(device: str, *, compile_only: bool = False) -> list[Card]:
    """What `auto`, `cpu` or `cuda` stands for on this machine. Compiling needs no GPU."""
    found = gpus() if device != "cpu" else []
    if device == "cuda" and not found and not compile_only:
        raise MachineError("No CUDA card was found. Run `kbench doctor`, or pass --device cpu.")
    return found or cores()


def numbered(found: list[Card], number: int) -> Card:
    if number >= len(found):
        raise MachineError(f"There is no card {number}: {len(found)} can be used.")
    return found[number]


class Lock:
    """Shared by all kbench processes of the machine. The kernel frees it when its owner dies."""

    def __init__(self, card: Card, purpose: str = "use") -> None:
        self.card = card
        folder = Path(os.environ.get("KBENCH_LOCKS") or "/tmp")
        path = folder / f"kbench-{card.device}-{card.id}.{purpose}.lock"
        try:
            try:  # Linux refuses O_CREAT on another user's file in /tmp.
                self._file = os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
            except FileNotFoundError:
                self._file = os.open(path, os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW)
                os.fchmod(self._file, 0o444)
        except OSError as error:
            raise MachineError(f"Cannot open the card's lock {path}: {error.strerror}.") from None

    def try_acquire(self) -> bool:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def acquire(self) -> None:
        fcntl.flock(self._file, fcntl.LOCK_EX)

    def release(self) -> None:
        fcntl.flock(self._file, fcntl.LOCK_UN)


def first_free(locks: list[Lock]) -> Lock:
    """Wait for any one of the locks, and return it held."""
    if len(locks) == 1:
        locks[0].acquire()
        return locks[0]
    while True:
        for lock in locks:
            if lock.try_acquire():
                return lock
        time.sleep(_POLL_S)
