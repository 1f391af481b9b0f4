"""What this machine offers a judge, and the remedy for what it lacks."""

import ast
import importlib.metadata
import importlib.util
import re
import shutil
import sysconfig
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from kbench import build, sandbox
from kbench.client import launcher
from kbench.devices import cards
from kbench.storage.paths import cache_dir

_ROOM_BYTES = 2 << 30  # A precompiled header and a few builds.


@dataclass(frozen=True)
class Finding:
    part: str
    state: Literal["ok", "limited", "broken"]
    found: str
    remedy: str = ""


def examine() -> list[Finding]:
    tools, cuda = build.toolchain(), _torch_cuda()
    return [
        _card(),
        _torch(cuda),
        _host_compiler(tools),
        _nvcc(tools, cuda),
        _triton(),
        _sandbox(),
        _disk(),
    ]


def _card() -> Finding:
    if found := cards.gpus():
        names = ", ".join(f"{card.name} (sm {card.capability})" for card in found)
        return Finding("card", "ok", f"{names}; the driver runs CUDA {found[0].driver}")
    remedy = "Check nvidia-smi and CUDA_VISIBLE_DEVICES, or use a remote card with --server URL."
    return Finding("card", "limited", "none, so solutions run on the CPU", remedy)


def _torch_cuda() -> str | None:
    """Read from its version file, since importing torch takes seconds."""
    found = re.search(
        r"^cuda\b.*= *(.+)$", (launcher.torch_folder() / "version.py").read_text(), re.M
    )
    return ast.literal_eval(found[1]) if found else None


def _torch(cuda: str | None) -> Finding:
    version = importlib.metadata.version("torch")
    if cards.gpus() and not cuda:
        return Finding(
            "torch", "broken", f"{version}, without CUDA", "Install a CUDA build of torch."
        )
    return Finding("torch", "ok", f"{version}, for CUDA {cuda}" if cuda else version)


def _host_compiler(tools: dict[str, str]) -> Finding:
    versions = [version for name, version in tools.items() if name != "nvcc"]
    if not versions:
        return Finding("C++", "limited", "no compiler", "Install g++, or set CXX.")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return Finding("C++", "limited", "no Python.h", "Install Python's headers (python3-dev).")
    return Finding("C++", "ok", ", ".join(versions))


def _nvcc(tools: dict[str, str], cuda: str | None) -> Finding:
    remedy = f"Install the CUDA toolkit {cuda or ''}".strip() + ", and set CUDA_HOME."
    if "nvcc" not in tools:
        return Finding("nvcc", "limited", "none, so CUDA sources cannot be built", remedy)
    release = re.search(r"(\d+)\.\d", tools["nvcc"])
    if cuda and release and release[1] != cuda.split(".")[0]:
        return Finding("nvcc", "limited", f"{tools['nvcc']}, but torch is for CUDA {cuda}", remedy)
    return Finding("nvcc", "ok", tools["nvcc"])


def _triton() -> Finding:
    if importlib.util.find_spec("triton"):
        return Finding("Triton", "ok", "installed")
    return Finding("Triton", "limited", "not installed", "It comes with a CUDA build of torch.")


def _sandbox() -> Finding:
    guards = sandbox.available_guards()
    found = ", ".join(sorted(guards))
    if sandbox.sufficient(guards):
        return Finding("sandbox", "ok", found)
    remedy = (
        "Allow user namespaces (sysctl kernel.apparmor_restrict_unprivileged_userns=0; in Docker, "
        "--cap-add SYS_ADMIN), or use Linux 6.12 or later with Landlock. "
        "For code that you trust, pass --no-sandbox."
    )
    return Finding("sandbox", "broken", f"only {found}", remedy)


def _disk() -> Finding:
    existing = next(path for path in (cache_dir(), *cache_dir().parents) if path.exists())
    free = shutil.disk_usage(existing).free
    found = f"{cache_dir()}, {free / 2**30:.1f} GiB free"
    if free < _ROOM_BYTES:
        return Finding("cache", "limited", found, "Free some space, or set KBENCH_CACHE.")
    return Finding("cache", "ok", found)
