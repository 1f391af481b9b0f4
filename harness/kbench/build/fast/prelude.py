"""What is prepared once for a machine, so that each build need not do it.

None of it is required: a build uses what is ready and never waits for the rest.
"""

import hashlib
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from kbench import sandbox
from kbench.build.fast.cxx.outline import included_files, outline
from kbench.build.fast.cxx.tokens import Unreadable
from kbench.build.flags import system_includes
from kbench.build.machine import TORCH_CUDA_LIBRARIES, TORCH_LIBRARIES, Machine, machine
from kbench.build.workspace import Stopped, Workspace, write_file
from kbench.errors import HarnessError
from kbench.storage import cache
from kbench.storage.paths import make_folder

NATIVE = Path(__file__).resolve().parent / "native"
# Without this, GCC at -O0 emits every constant and static function of the headers.
LIGHT_FLAGS = ["-ftoplevel-reorder"]
_LEVELS = ("-O0", "-O3", "-O2")
_TIME_LIMIT = 1800
_MAKERS = ("prelude.py", "cxx/outline.py", "cxx/declarations.py", "cxx/tokens.py")


@dataclass(frozen=True)
class Light:
    """native/kbench/light.h, with its inline functions compiled already."""

    folder: Path

    @property
    def runtime(self) -> Path:
        return self.folder / "runtime.o"

    @property
    def crash_handler(self) -> Path:
        return self.folder / "crash.o"

    @property
    def search_first(self) -> list[str]:
        """Empty files in place of the headers that it contains, as `#pragma once` is lost."""
        return ["-isystem", str(self.folder / "included")]

    @property
    def stand_ins(self) -> Path:
        """Empty libraries named as torch's: the linker needs only the names, and reads slowly."""
        return self.folder

    def header(self, level: str | None) -> str:
        precompiled = self.folder / f"light{level}.h"
        return str(precompiled if precompiled.exists() else self.folder / "outlined.h")


def light(host: Machine) -> Light | None:
    key = _key(host, "light")
    return Light(cache.entry(key)) if cache.used(key) else None


def full(host: Machine) -> Path | None:
    """All of torch/extension.h, precompiled for -O0."""
    key = _key(host, "full")
    return cache.entry(key) / "full.h" if cache.used(key) else None


def headers_ready() -> tuple[bool, bool]:
    """Whether the light and the full precompiled header are there."""
    host = machine()
    return light(host) is not None, full(host) is not None


def warm_up(arch: str | None, sandboxed: bool = True) -> None:
    """Prepare whatever is missing. The same headers serve every card."""
    host = machine()
    host.require(cuda=False)
    sandbox.available_guards()  # It forks, which must not happen while a thread takes a lock.
    if not host.is_gcc:
        return
    # With few cores, first finish what every build needs.
    workers = 2 if len(os.sched_getaffinity(0)) > 4 else 1
    with cache.disk_faults(), ThreadPoolExecutor(workers) as pool:
        makers = {"light": _make_light, "full": _make_full}
        for job in [pool.submit(_prepare, host, *maker, sandboxed) for maker in makers.items()]:
            job.result()


def _key(host: Machine, kind: str) -> str:
    digest = hashlib.sha256(host.fingerprint.encode())
    if kind == "light":
        for path in (*(NATIVE.parent / name for name in _MAKERS), *sorted(NATIVE.glob("kbench/*"))):
            digest.update(path.read_bytes() if path.name != "cuda_host.h" else b"")
    return f"{kind}-1-{digest.hexdigest()[:24]}"


def _prepare(
    host: Machine, kind: str, make: Callable[[Machine, Workspace], None], sandboxed: bool
) -> None:
    key, deadline = _key(host, kind), time.monotonic() + _TIME_LIMIT
    if cache.used(key):
        return
    try:
        with cache.claim(key, deadline) as scratch:
            if not cache.used(key):
                workspace = Workspace(scratch, deadline, sandboxed)
                make(host, workspace)
                cache.publish(workspace.files, key)
    except (Stopped, TimeoutError, Unreadable) as error:
        raise HarnessError(f"Precompiling torch's headers failed: {error}") from error


def _compile(host: Machine, workspace: Workspace, product: str, arguments: list[str]) -> None:
    assert host.cxx is not None
    common = ["-DTORCH_API_INCLUDE_EXTENSION_H", *system_includes(host, cuda=False), f"-I{NATIVE}"]
    ok, log = workspace.run([host.cxx, *common, "-fPIC", host.standard, *arguments], product)
    if not ok:
        raise HarnessError(f"Precompiling torch's headers failed:\n{log[:2000]}")


def _make_full(host: Machine, workspace: Workspace) -> None:
    header = workspace.write("full.h", "#include <torch/extension.h>\n")
    _compile(host, workspace, "full.h.gch", ["-x", "c++-header", header])


def _make_light(host: Machine, workspace: Workspace) -> None:
    def make(products: dict[str, list[str]]) -> None:
        with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 8)) as pool:
            list(pool.map(partial(_compile, host, workspace), products, products.values()))

    header, preprocess = str(NATIVE / "kbench/light.h"), ["-E", "-w", "-x", "c++"]
    readings = {"text": [header], "macros": ["-dM", header], "built-in": ["-dM", os.devnull]}
    make({name: preprocess + arguments for name, arguments in readings.items()})
    text, macros, built_in = (
        workspace.read(name).decode(errors="surrogateescape") for name in readings
    )
    outlined = outline(text, (str(host.torch / "include"), str(NATIVE)))
    own_macros = sorted(set(macros.splitlines()) - set(built_in.splitlines()))
    workspace.write("outlined.h", "\n".join([outlined.header, *own_macros, ""]))
    _write_stand_in_headers(workspace.files / "included", included_files(text), host)

    definitions = workspace.write("runtime.ii", outlined.definitions)
    products = {
        "runtime.o": ["-O1", "-w", "-ffunction-sections", "-fdata-sections", "-c", definitions],
        "crash.o": ["-O1", "-c", str(NATIVE / "kbench/crash.cpp")],
    }
    for level in _LEVELS:
        wrapper = workspace.write(f"light{level}.h", '#include "outlined.h"\n')
        products[f"light{level}.h.gch"] = [level, *LIGHT_FLAGS, "-w", "-x", "c++-header", wrapper]
    for name in (f"lib{name}.so" for name in TORCH_LIBRARIES + TORCH_CUDA_LIBRARIES):
        products[name] = ["-shared", f"-Wl,-soname,{name}", "-nostdlib", "-x", "c++", os.devnull]
    make(products)
    for name in (*readings, "runtime.ii"):
        os.unlink(workspace.path(name))


def _write_stand_in_headers(target: Path, included: set[str], host: Machine) -> None:
    make_folder(target)
    folders = host.include_folders(cuda=False)[:2]
    for path in map(Path, included):
        for folder in folders:
            if path.is_relative_to(folder):
                write_file(target / path.relative_to(folder), "")
