"""Which guards this host offers, found by trying each."""

import contextlib
import functools
import os
import socket
import sys
import threading
from collections.abc import Callable

from kbench.sandbox import confine, landlock, linux, namespaces, seccomp
from kbench.sandbox.policy import Policy
from kbench.storage.paths import PACKAGE, cache_dir

_probing = threading.Lock()  # filelock forbids two threads to fork at once.


def available_guards() -> frozenset[str]:
    with _probing:
        return _probe()


@functools.cache
def _probe() -> frozenset[str]:
    guards = {"limits"}
    if landlock.version():
        guards.add("landlock")
    if linux.MACHINE in seccomp.ARCHITECTURES:
        if _works(_try_seccomp):
            guards.add("seccomp")
        if _works(_try_namespaces):
            guards.add("namespaces")
    if os.geteuid() == 0:
        if _works(lambda: _try_user(own_root="namespaces" in guards)):
            guards.add("user")
        # Root in namespaces needs the user guard, and that needs capabilities which containers
        # lack by default. Landlock with seccomp needs neither.
        if "landlock" in guards and not ("user" in guards and _works(_try_oversight)):
            guards -= {"namespaces", "user"}
    return frozenset(guards)


def sufficient(guards: frozenset[str]) -> bool:
    """Whether these guards keep a solution from the network, files and other processes."""
    if "seccomp" not in guards:
        return False
    if "namespaces" in guards:
        return "user" in guards or os.geteuid() != 0
    return "landlock" in guards


def _works(attempt: Callable[[], None]) -> bool:
    child = os.fork()
    if child == 0:
        try:
            attempt()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


def _try_seccomp() -> None:
    linux.prctl(linux.PR_SET_NO_NEW_PRIVS, 1)
    seccomp.restrict(own_namespaces=True)


def _try_namespaces() -> None:
    namespaces.enter()
    if not _works(lambda: namespaces.build_root(Policy(frozenset()))):
        raise OSError("mounts are refused")


def _try_user(*, own_root: bool) -> None:
    cache = cache_dir()
    confine.become(confine.user_for(os.getpid()))
    # Without a root of its own, an installation under a private home is out of this user's reach.
    if not own_root:
        for folder in (sys.prefix, sys.base_prefix, PACKAGE):
            os.listdir(folder)
        with contextlib.suppress(FileNotFoundError):
            cache.stat()


def _try_oversight() -> None:
    """Pin, inspect and signal a process of another user, as the keeper must."""
    ours, theirs = socket.socketpair()
    if (child := os.fork()) == 0:
        try:
            ours.close()
            confine.become(confine.user_for(os.getpid()))
            theirs.send(b".")
            theirs.recv(1)
        finally:
            os._exit(0)
    theirs.close()
    try:
        ours.recv(1)
        os.sched_setaffinity(child, os.sched_getaffinity(0))
        os.readlink(f"/proc/{child}/exe")
        os.kill(child, 0)
    finally:
        ours.close()
        os.waitpid(child, 0)
