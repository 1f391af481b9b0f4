"""The scratch folder of one build, and the confined programs that run in it.

A solution's flags can make a compiler run anything. So each program writes to an empty folder of
its own, and only its one product, if that is a plain file, joins the files that all may read.
"""

import os
import shutil
import stat
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from kbench import sandbox
from kbench.errors import MachineError
from kbench.storage.paths import make_folder

_LARGEST_READ = 512 << 20
_LEAST_FREE_SPACE = 256 << 20


class Stopped(Exception):
    """A program ran out of time or broke a limit, so no other route is tried."""

    def __init__(self, message: str, timed_out: bool) -> None:
        super().__init__(message)
        self.timed_out = timed_out


class Workspace:
    def __init__(self, scratch: Path, deadline: float, sandboxed: bool) -> None:
        self.files = scratch / "files"
        self._scratch, self._deadline, self._sandboxed = scratch, deadline, sandboxed
        make_folder(self.files)

    def path(self, name: str) -> str:
        return str(self.files / name)

    def write(self, name: str, text: str) -> str:
        write_file(self.files / name, text)
        return self.path(name)

    def read(self, name: str) -> bytes:
        """Empty if no program made such a file."""
        path = self.files / name
        return path.read_bytes() if path.exists() and path.stat().st_size < _LARGEST_READ else b""

    def run(self, argv: Sequence[str], product: str, read: Sequence[Path] = ()) -> tuple[bool, str]:
        """Run `argv -o product`. Returns whether it succeeded, and what it printed."""
        remaining = self._deadline - time.monotonic()
        if remaining <= 0:
            raise Stopped("The build ran out of time.", timed_out=True)
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        done = sandbox.run(
            [*argv, "-o", product],
            read=[self.files, *read],
            write=[folder],
            cwd=folder,
            env={"LC_ALL": "C"},
            timeout=remaining,
            enabled=self._sandboxed,
        )
        if done.timed_out:
            raise Stopped("The build ran out of time.", timed_out=True)
        if done.limit:
            raise Stopped(f"error: the build broke a limit: {done.limit}", timed_out=False)
        if done.returncode and shutil.disk_usage(self.files).free < _LEAST_FREE_SPACE:
            raise MachineError(f"The disk that holds {self.files} is full. Free some space.")
        if done.returncode == 0:
            self._collect(folder / product)
        return done.returncode == 0, done.output.replace(f"{self.files}/src/", "")

    def _collect(self, product: Path) -> None:
        # No process outlives its sandbox, so what is checked here cannot change.
        try:
            found = product.lstat()
        except (FileNotFoundError, PermissionError):
            return
        if stat.S_ISREG(found.st_mode) and found.st_nlink == 1:
            os.chown(product, os.geteuid(), -1)
            product.chmod(0o644)
            product.rename(self.files / product.name)


def write_file(path: Path, text: str) -> None:
    make_folder(path.parent)
    path.write_text(text, encoding="utf-8", errors="surrogateescape")
    path.chmod(0o644)
