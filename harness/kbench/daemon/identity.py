"""Which daemon serves a client: one that would behave just as a daemon started now."""

import contextlib
import hashlib
import importlib.util
import os
import sys
from pathlib import Path

from kbench.devices import cards
from kbench.errors import MachineError
from kbench.storage.paths import INHERITED, PACKAGE, cache_dir, runtime_dir

_SETTINGS = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "KBENCH_IDLE")
_PATHS = ("KBENCH_LOCKS", "KBENCH_SANDBOX_READ")
_CLIENT_SIDE = ("_data", "__pycache__", "frontends")  # A change there leaves a daemon valid.


def environment() -> dict[str, str]:
    """The daemon's whole environment. Workers are forked from it, so it holds no key or token.

    Paths are made absolute, since the daemon runs in another folder.
    """
    env = {name: os.environ[name] for name in (*INHERITED, *_SETTINGS) if name in os.environ}
    env |= {name: value for name, value in os.environ.items() if name.startswith("KBENCH_BUILD_")}
    for name in filter(os.environ.get, _PATHS):
        env[name] = ":".join(os.path.abspath(path) for path in os.environ[name].split(":") if path)
    env |= {"KBENCH_CACHE": str(cache_dir()), "HOME": str(Path.home()), "LANG": "C.UTF-8"}
    if not (torch_folder() / "__pycache__").exists():  # Else every import would compile torch anew.
        env.setdefault("PYTHONPYCACHEPREFIX", str(cache_dir() / "bytecode"))
    return env


def address() -> Path:
    """It changes with the interpreter, the environment, torch, kbench's own code, and the part of
    the machine that a job was given."""
    stamps = [(torch_folder() / "version.py").stat().st_mtime_ns]
    for parent, folders, files in os.walk(PACKAGE):
        folders[:] = sorted(name for name in folders if name not in _CLIENT_SIDE)
        with contextlib.suppress(FileNotFoundError):
            stamps += [os.stat(f"{parent}/{name}").st_mtime_ns for name in sorted(files)]
    python = sys.prefix, os.path.realpath(sys.executable)  # Also where it is called `python3`.
    identity = repr((python, str(PACKAGE), sorted(environment().items()), stamps, _share()))
    return runtime_dir() / f"{hashlib.sha256(identity.encode()).hexdigest()[:24]}.sock"


def of_file(path: str | None) -> tuple[int, int] | None:
    """Tells one socket file from a later one at the same path."""
    try:
        found = os.stat(path or "")
    except OSError:
        return None
    return found.st_ino, found.st_mtime_ns


def torch_folder() -> Path:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise MachineError("torch is not installed. Install it with `pip install torch`.")
    return Path(spec.origin).parent


def _share() -> object:
    """Its cgroup, cores and cards. With the variables above, these decide which cards' UUIDs it
    sees; asking the driver for those would take a client half a second."""
    buses = sorted(path.name for path in Path("/proc/driver/nvidia/gpus").glob("*"))
    return (
        Path("/proc/self/cgroup").read_text(),
        sorted(os.sched_getaffinity(0)),
        cards.nodes(),
        buses,
    )
