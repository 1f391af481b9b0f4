"""The line at which an extension's host code crashed.

Precompiled headers rule out debug information, so the extension is built once more with it. That
leaves the code as it is, and the addresses are trusted only if it has.
"""

import re
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from kbench import sandbox
from kbench.build.diagnosis import locate
from kbench.build.spec import BuildSpec

# From fast/native/kbench/crash.cpp. A library's folder is named after its spec.
REPORT = re.compile(r"^kbench-crash \S*/(\w{16})/extension\.so((?: 0x[0-9a-f]{1,12}){1,48})$", re.M)
_LINES = "-ggdb1"
_SCRIPT = """
objcopy -O binary -j .text "$1" crashed && objcopy -O binary -j .text "$2" rebuilt &&
cmp -s crashed rebuilt && library=$2 && shift 2 && addr2line -i -e "$library" "$@"
"""
_LIMIT_S = 10


def with_lines(spec: BuildSpec) -> BuildSpec:
    cuda_cflags = (*spec.cuda_cflags, "-Xcompiler", _LINES) if spec.with_cuda else spec.cuda_cflags
    return replace(spec, cflags=(*spec.cflags, _LINES), cuda_cflags=cuda_cflags)


def line(
    spec: BuildSpec,
    libraries: tuple[Path, Path],
    addresses: Sequence[str],
    source: str,
    *,
    sandboxed: bool,
) -> int | None:
    """In the solution's Python file. Of the `libraries`, the first crashed; the other has lines."""
    with tempfile.TemporaryDirectory(prefix="kbench-") as scratch:
        done = sandbox.run(
            ["sh", "-c", _SCRIPT, "sh", *map(str, libraries), *addresses],
            read=[library.parent for library in libraries],
            write=[Path(scratch)],
            cwd=Path(scratch),
            timeout=_LIMIT_S,
            enabled=sandboxed,
        )
    python = re.split(r"\r\n|\r|\n", source)
    files = {Path(file.name).name: file.text.split("\n") for file in spec.files}
    places = re.findall(r"([^/\s]+):(\d{1,7})\b", done.output)
    found = (
        locate(files[name], int(number) - 1, python) for name, number in places if name in files
    )
    return next(filter(None, found), None)
