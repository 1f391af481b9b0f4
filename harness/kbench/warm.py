"""The warm server: torch imported, CUDA untouched. It forks a judge for each client.

It never reads a request, so no fork can find an earlier solution or seed in its memory.
"""

import contextlib
import gc
import importlib
import os
import select
import shutil
import signal
import socket
import struct
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from unittest import mock

from kbench import build, sandbox
from kbench.client import launcher
from kbench.devices import cards
from kbench.storage.paths import runtime_dir

IDLE_S = 600
_POLL_S = 1.0


def main(descriptor: int, address: str | None) -> None:
    """Serve the listening socket bound to `address`, or without one, the one connected client."""
    endpoint = socket.socket(fileno=descriptor)
    ours = _identity(address)
    sandbox.available_guards()
    asking = threading.Thread(target=lambda: (cards.gpus(), build.toolchain()))
    asking.start()
    importlib.import_module("torch")
    asking.join()
    _preload()
    gc.freeze()  # Else each fork's first collection would copy most of the heap.

    judges: dict[int, Path] = {}
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        if address is None:
            _fork_judge(endpoint, judges)
        else:
            _listen(endpoint, judges, lambda: _identity(str(launcher.address())) == ours)
    finally:
        if address and _identity(address) == ours:
            Path(address).unlink(missing_ok=True)
            Path(address).with_suffix(".log").unlink(missing_ok=True)
        endpoint.close()
        _reap(judges, 0)


def _listen(listener: socket.socket, judges: dict[int, Path], current: Callable[[], bool]) -> None:
    """Until it has been idle for long, or clients would no longer come here."""
    patience, idle_since = float(os.environ.get("KBENCH_IDLE") or IDLE_S), time.monotonic()
    while time.monotonic() - idle_since < patience:
        if select.select([listener], [], [], _POLL_S)[0]:
            # If no judge can be forked, the client reports the closed line.
            with listener.accept()[0] as connection, contextlib.suppress(OSError):
                if _same_user(connection):
                    _fork_judge(connection, judges, listener)
        elif not current():
            return
        idle_since = time.monotonic() if judges else idle_since
        _reap(judges, os.WNOHANG)


def _fork_judge(connection: socket.socket, judges: dict[int, Path], *others: socket.socket) -> None:
    from kbench.judge.process import serve_client
    from kbench.runner.main import serve

    scratch = Path(tempfile.mkdtemp(prefix="judge-", dir=runtime_dir()))
    scratch.chmod(0o711)
    if (pid := os.fork()) == 0:
        try:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            for other in others:
                other.close()
            serve_client(connection, serve, scratch)
            shutil.rmtree(scratch, ignore_errors=True)
        finally:
            os._exit(0)
    judges[pid] = scratch


def _identity(address: str | None) -> tuple[int, int] | None:
    """Tells one socket file from a later one at the same path."""
    try:
        found = os.stat(address or "")
    except OSError:
        return None
    return found.st_ino, found.st_mtime_ns


def _preload() -> None:
    """Import all that a judge needs and most that a runner would, and leave CUDA alone."""
    import torch

    # torch's extension module asks this at import, and the real answer would start the driver.
    with mock.patch.object(torch.cuda, "is_available", lambda: True):
        importlib.import_module("torch.utils.cpp_extension")
    from kbench.device import driver
    from kbench.judge import session
    from kbench.schema.request import Request
    from kbench.schema.verdict import Verdict

    session.versions()
    Request.model_rebuild()
    Verdict.model_rebuild()
    for name in ("numpy.random", "kbench.judge.process", "kbench.runner.main"):
        importlib.import_module(name)
    if cards.gpus():
        with contextlib.suppress(ImportError, AttributeError):
            importlib.import_module("triton.language")
            importlib.import_module("triton.runtime.cache").triton_key()  # Hashes all of Triton.
        if driver.initialised():
            raise SystemExit("An import started CUDA in the warm server, so it cannot fork.")


def _same_user(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return bool(struct.unpack("3i", credentials)[1] == os.geteuid())


def _reap(judges: dict[int, Path], flags: int) -> None:
    for pid in list(judges):
        if os.waitpid(pid, flags)[0]:
            shutil.rmtree(judges.pop(pid), ignore_errors=True)
