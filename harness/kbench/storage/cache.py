"""The cache on disk: folders that appear whole, locks that die with their owners, a size limit."""

import errno
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from kbench.errors import MachineError
from kbench.storage.paths import cache_dir, make_folder

_DEFAULT_LIMIT_MB = 4096
_GRACE = 900  # seconds; an entry used this lately may be in a caller's hands
_SWEEP_INTERVAL = 60
_POLL = 0.01
_CONTENT = "content"
_UNUSABLE = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES, errno.ENOTDIR, errno.EEXIST)


def root() -> Path:
    return cache_dir() / "builds"


def entry(key: str) -> Path:
    return root() / "entries" / key


def used(key: str) -> bool:
    """Mark an entry as just used. False if there is none."""
    try:
        os.utime(entry(key))
    except FileNotFoundError:
        return False
    return True


@contextmanager
def claim(key: str, deadline: float) -> Iterator[Path]:
    """Be the only one to work on `key`, in an empty scratch folder. Raises TimeoutError."""
    scratch = root() / "scratch" / key
    make_folder(scratch.parent)
    with _lock(scratch.with_suffix(".lock"), deadline):
        _remove(scratch)
        try:
            make_folder(scratch)
            yield scratch
        finally:
            _remove(scratch)


def publish(folder: Path, key: str) -> None:
    """Make a finished folder the entry of a claimed key."""
    make_folder(entry(key).parent)
    _remove(entry(key))
    folder.rename(entry(key))


def read(key: str) -> bytes | None:
    """What `write` stored under `key`, if it is still there."""
    try:
        return (entry(key) / _CONTENT).read_bytes() if used(key) else None
    except OSError:
        return None


def write(key: str, content: bytes) -> None:
    """Store `content` whole or not at all. A full disk is no error, since it only saves time."""
    with suppress(OSError):
        with claim(key, deadline=0) as scratch:
            make_folder(draft := scratch / "entry")
            (draft / _CONTENT).write_bytes(content)
            publish(draft, key)
        sweep()


def sweep() -> None:
    """Now and then, remove what killed builds left, and the entries unused for longest."""
    stamp = root() / "swept"
    if stamp.exists() and abs(time.time() - stamp.stat().st_mtime) < _SWEEP_INTERVAL:
        return
    stamp.touch()
    for key in {path.stem for path in (root() / "scratch").iterdir()}:
        with suppress(TimeoutError), claim(key, deadline=0):
            pass
    entries = []
    for folder in (root() / "entries").glob("*"):
        with suppress(FileNotFoundError):
            size = sum(file.stat().st_blocks * 512 for file in (folder, *folder.iterdir()))
            entries.append((folder.stat().st_mtime, size, folder))
    excess = sum(size for _, size, _ in entries) - _limit()
    for last_used, size, folder in sorted(entries):
        if excess <= 0 or time.time() - last_used < _GRACE:
            break
        with suppress(TimeoutError, FileNotFoundError), claim(folder.name, deadline=0) as scratch:
            folder.rename(scratch / "evicted")  # gone at once, never by halves
            excess -= size


@contextmanager
def disk_faults() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _UNUSABLE:
            raise
        raise MachineError(
            f"The build cache {root()} cannot be written: {error.strerror}. "
            "Free some space, or set KBENCH_CACHE to another folder."
        ) from error


def _limit() -> int:
    text = os.environ.get("KBENCH_BUILD_CACHE_MB", "")
    return (int(text) if text.isdecimal() else _DEFAULT_LIMIT_MB) << 20


@contextmanager
def _lock(path: Path, deadline: float) -> Iterator[None]:
    with FileLock(path).acquire(max(deadline - time.monotonic(), 0), _POLL):
        try:
            yield
        finally:
            path.unlink(missing_ok=True)  # filelock retries if the file it locked was unlinked.


def _remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    if folder.exists():  # a build took the permissions off something it made
        for parent, names, _ in os.walk(folder):
            for path in (Path(parent, name) for name in names):
                if not path.is_symlink():
                    path.chmod(0o700)
        shutil.rmtree(folder, ignore_errors=True)
