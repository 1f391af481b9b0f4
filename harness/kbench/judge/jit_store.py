"""Keeps, unopened, what Triton compiled for one source. Only that same source gets it back."""

import contextlib
import hashlib
import os
from collections.abc import Iterator

from kbench.judge.side import Side
from kbench.storage.paths import cache_dir

_LARGEST_BYTES = 64 << 20
_TOTAL_BYTES = 1 << 30


class JitStore:
    def __init__(self, *identity: str) -> None:
        name = hashlib.sha256("/".join(identity).encode()).hexdigest()
        self._path = cache_dir() / "jit" / f"{name}.v1.tar"

    @contextlib.contextmanager
    def lend(self) -> Iterator[list[int]]:
        """A copy: with a descriptor of the file itself, a solution could reach the cache."""
        with open(os.memfd_create("jit"), "r+b") as copy:
            with contextlib.suppress(OSError):
                copy.write(self._path.read_bytes())
                self._path.touch()
            copy.seek(0)
            yield [copy.fileno()]

    def keep(self, side: Side) -> None:
        if self._path.exists():
            return
        with open(os.memfd_create("jit"), "rb") as archive:
            side.ask("save_jit_cache", [archive.fileno()])
            content = os.pread(archive.fileno(), _LARGEST_BYTES + 1, 0)
        if 0 < len(content) <= _LARGEST_BYTES:
            with contextlib.suppress(OSError):  # It only saves time; a cut-off archive is ignored.
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._path.write_bytes(content)
                self._trim()

    def _trim(self) -> None:
        files = sorted(
            ((f.stat(), f) for f in self._path.parent.iterdir()), key=lambda e: -e[0].st_mtime
        )
        total = 0
        for found, file in files:
            total += found.st_size
            if total > _TOTAL_BYTES:
                file.unlink()
