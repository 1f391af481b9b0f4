"""Landlock: file, TCP and signal rules that need no privilege and no namespace."""

import errno
import os
import shutil
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kbench.sandbox import linux

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR = 1, 2, 4, 8
_TRUNCATE, _IOCTL_DEV = 1 << 14, 1 << 15
_READ = _EXECUTE | _READ_FILE | _READ_DIR
_ON_FILES = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE | _IOCTL_DEV
_FILE_RIGHTS_BY_VERSION = {1: 13, 2: 14, 3: 15, 4: 15}  # 16 from version 5 on.
SCOPES_SIGNALS = 6
_replace = os.replace


def version() -> int:
    """The kernel's Landlock version, or 0 if it has none."""
    try:
        return linux.call("syscall", _CREATE_RULESET, None, 0, 1)
    except OSError:
        return 0


def restrict(read: list[Path], write: list[Path], hidden: list[Path]) -> None:
    abi = version()
    everything = (1 << _FILE_RIGHTS_BY_VERSION.get(abi, 16)) - 1
    tcp, scopes = 3 if abi >= 4 else 0, 3 if abi >= SCOPES_SIGNALS else 0
    attributes = struct.pack("QQQ", everything, tcp, scopes)
    ruleset = linux.call("syscall", _CREATE_RULESET, attributes, len(attributes), 0)
    rules = [rule for path in read for rule in _around(path.resolve(), hidden)]
    for path, rights in rules + [(path, everything) for path in write]:
        try:
            fd = os.open(path, os.O_PATH)
        except OSError:
            continue  # What cannot be opened needs no permission.
        allowed = rights if path.is_dir() else rights & _ON_FILES
        linux.call("syscall", _ADD_RULE, ruleset, 1, struct.pack("=Qi", allowed, fd), 0)
        os.close(fd)
    linux.call("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
    if abi == 1:
        os.rename = os.replace = _replace_by_copy


def _replace_by_copy(src: Any, dst: Any, **folders: int | None) -> None:
    """Before Linux 5.19, Landlock lets no file move to another folder. Triton's cache does that."""
    try:
        _replace(src, dst, **folders)
    except OSError as error:
        if error.errno != errno.EXDEV or folders or not os.path.isfile(src):
            raise
        draft = f"{os.fsdecode(dst)}.{os.urandom(4).hex()}"
        _replace(shutil.copy(src, draft), dst)
        os.unlink(src)


def _around(path: Path, hidden: list[Path]) -> Iterator[tuple[Path, int]]:
    """Rules can only allow. So a folder with a hidden part is allowed entry by entry."""
    if path in hidden:
        return
    if not any(secret.is_relative_to(path) for secret in hidden):
        yield path, _READ
        return
    yield path, _READ_DIR
    for entry in path.iterdir():
        if not entry.is_symlink():
            yield from _around(entry, hidden)
