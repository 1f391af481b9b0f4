"""Where kbench keeps things."""

import os
import stat
import sys
from collections.abc import Callable
from pathlib import Path

from kbench.errors import MachineError

PACKAGE = Path(__file__).resolve().parents[1]
# Variables that locate programs and libraries. No other variable of the user reaches a sandbox.
INHERITED = (
    *("PATH", "LD_LIBRARY_PATH", "CUDA_HOME", "CUDA_PATH", "CC", "CXX", "THUNDERKITTENS_ROOT"),
    *("PYTHONPATH", "PYTHONPYCACHEPREFIX"),
)


def bundled(folder: str) -> Path:
    """The bundled `problems` or `solutions`, in a wheel or in a checkout."""
    installed = PACKAGE / "_data" / folder
    return installed if installed.is_dir() else PACKAGE.parents[1] / folder


def cache_dir() -> Path:
    """Builds and compiled Triton kernels. Anything in it can be deleted at any time."""
    base = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("KBENCH_CACHE") or base / "kbench").expanduser().absolute()


def state_dir() -> Path:
    """What a workspace judges against, and the runs of the server behind `ssh://`."""
    return (
        Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state").absolute() / "kbench"
    )


def python_command(function: Callable[..., object] | str, *arguments: object) -> list[str]:
    """The command that calls a function of kbench, or its `module:name`, in a new interpreter."""
    target = function if isinstance(function, str) else f"{function.__module__}:{function.__name__}"
    module, name = target.split(":")
    # This very kbench, even if another is installed. An installed one keeps its place in the path.
    path = f"sys.path[:0] = {{{str(PACKAGE.parent)!r}}} - {{*map(os.path.realpath, sys.path)}}"
    program = f"import os, sys; {path}; from {module} import {name}"
    return [sys.executable, "-P", "-c", f"{program}; {name}(*{arguments!r})"]


def runtime_dir() -> Path:
    """Sockets and scratch folders. Not under `TMPDIR`, since a socket's path must be short."""
    path = Path(f"/tmp/kbench-{os.geteuid()}")
    path.mkdir(mode=0o700, exist_ok=True)
    found = path.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid() or found.st_mode & 0o066:
        raise MachineError(f"{path} is not a private folder of this user. Remove it and retry.")
    path.chmod(0o711)  # A sandbox's own user must pass through to its folder.
    return path


def make_folder(folder: Path) -> None:
    """Readable by the sandbox's user, whatever the umask."""
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        folder.chmod(0o755)
