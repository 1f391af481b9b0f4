"""What came of a build, and its record in the cache."""

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Literal

from kbench.build.resources import KernelResources
from kbench.storage import cache
from kbench.storage.paths import make_folder

_SCHEMA = 2
_RECORD, _LIBRARY = "result.json", "extension.so"


@dataclass(frozen=True)
class BuildResult:
    ok: bool
    timed_out: bool
    library: Path | None  # in the cache; None if the build failed or was not to be linked
    path: Literal["fast", "stock"]
    cached: bool
    reason: str  # the route that each file took, and why
    seconds: float
    log: str
    kernels: tuple[KernelResources, ...] = ()  # empty if the build failed


def recall(key: str) -> BuildResult | None:
    """None if the entry is missing or damaged."""
    folder = cache.entry(key)
    try:
        record = json.loads((folder / _RECORD).read_bytes())
        library = folder / _LIBRARY if record["library_size"] else None
        if record["schema"] != _SCHEMA or not cache.used(key):
            return None
        if library and library.stat().st_size != record["library_size"]:
            return None
        ok, path, reason, log = (record[name] for name in ("ok", "path", "reason", "log"))
        kernels = tuple(KernelResources(**kernel) for kernel in record["kernels"])
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return BuildResult(ok, False, library, path, True, reason, 0.0, log, kernels)


def remember(key: str, scratch: Path, result: BuildResult, library: bytes) -> BuildResult:
    folder = scratch / "entry"
    make_folder(folder)
    record = asdict(result) | {"schema": _SCHEMA, "library_size": len(library)}
    (folder / _RECORD).write_text(json.dumps(record))
    if library:
        (folder / _LIBRARY).write_bytes(library)
    cache.publish(folder, key)
    return replace(result, library=cache.entry(key) / _LIBRARY if library else None)
