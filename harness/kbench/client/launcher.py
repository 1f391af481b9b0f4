"""Reach the warm server of this user and this installation, and start it if there is none."""

import contextlib
import fcntl
import hashlib
import importlib.util
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

from kbench.errors import MachineError
from kbench.storage.paths import INHERITED, PACKAGE, cache_dir, runtime_dir

_SETTINGS = ("CUDA_VISIBLE_DEVICES", "KBENCH_LOCKS", "KBENCH_IDLE", "KBENCH_SANDBOX_READ")
# What the server runs. A change elsewhere in the package leaves it valid.
_CLIENT_SIDE = ("_data", "__pycache__", "frontends")
_BACKLOG = 1024


def environment() -> dict[str, str]:
    """The server's whole environment. Runners are forked from it, so it holds no key or token."""
    env = {name: os.environ[name] for name in (*INHERITED, *_SETTINGS) if name in os.environ}
    env |= {name: value for name, value in os.environ.items() if name.startswith("KBENCH_BUILD_")}
    env |= {"KBENCH_CACHE": str(cache_dir()), "HOME": str(Path.home()), "LANG": "C.UTF-8"}
    env["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    if not (torch_folder() / "__pycache__").exists():  # Else every import would compile torch anew.
        env.setdefault("PYTHONPYCACHEPREFIX", str(cache_dir() / "bytecode"))
    return env


def address() -> Path:
    """It changes with the interpreter, the environment, torch and kbench's own code."""
    stamps = [(torch_folder() / "version.py").stat().st_mtime_ns]
    for parent, folders, files in os.walk(PACKAGE):
        folders[:] = sorted(name for name in folders if name not in _CLIENT_SIDE)
        with contextlib.suppress(FileNotFoundError):
            stamps += [os.stat(f"{parent}/{name}").st_mtime_ns for name in sorted(files)]
    identity = repr((sys.executable, str(PACKAGE), sorted(environment().items()), stamps))
    return runtime_dir() / f"{hashlib.sha256(identity.encode()).hexdigest()[:24]}.sock"


def connect(*, warm: bool) -> tuple[socket.socket, Path]:
    """A connection to a new judge, and the file that holds the server's own output."""
    path = address()
    log = path.with_suffix(".log")
    try:
        if not warm:
            ours, theirs = socket.socketpair()
            _start(theirs, None, log)
            return ours, log
        if connection := _try(path):
            return connection, log
        with open(runtime_dir() / "start.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (connection := _try(path)):
                # Clients queue on the socket while the server imports torch.
                path.unlink(missing_ok=True)
                listener = socket.socket(socket.AF_UNIX)
                listener.bind(str(path))
                path.chmod(0o600)
                listener.listen(_BACKLOG)
                connection = _try(path)
                _start(listener, path, log)
        assert connection
        return connection, log
    except OSError as error:
        raise MachineError(f"Cannot start kbench's server in {path.parent}: {error}.") from None


def stop() -> bool:
    """Make the warm server leave once its judges are done. False if none is running."""
    connection = _try(address())
    address().unlink(missing_ok=True)
    if connection:
        connection.close()
    return connection is not None


def _try(path: Path) -> socket.socket | None:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(str(path))
    except (FileNotFoundError, ConnectionRefusedError):
        connection.close()
        return None
    return connection


def _start(endpoint: socket.socket, path: Path | None, log: Path) -> None:
    program = (
        f"import sys; sys.path.append({str(PACKAGE.parent)!r}); from kbench import warm; "
        f"warm.main({endpoint.fileno()}, {path and str(path)!r})"
    )
    with endpoint, open(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as output:
        server = subprocess.Popen(
            [sys.executable, "-P", "-c", program],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            cwd="/",
            env=environment(),
            pass_fds=[endpoint.fileno()],
            start_new_session=True,
        )
    threading.Thread(target=server.wait, daemon=True).start()


def torch_folder() -> Path:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise MachineError("torch is not installed. Install it with `pip install torch`.")
    return Path(spec.origin).parent
