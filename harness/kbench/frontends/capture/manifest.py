"""`capture.json`: which modules and calls a captured problem stands for."""

from pathlib import Path
from typing import Any, Literal

from kbench.schema.verdict import Record
from kbench.storage import cache

FILE = "capture.json"


class Call(Record):
    variant: str
    signature: str
    """Of its arguments, as `calls.spell` gives it."""
    output: Any
    """As `calls.skeleton` gives it."""
    cases: list[str]
    """The problem's shapes that stand for it."""


class Manifest(Record):
    schema_version: Literal[1] = 1
    module: str
    """The name of the class."""
    variants: dict[str, str]
    """The argument of `get_init_inputs`, by the fingerprint of the instances that it builds."""
    cache: str | None = None
    """The argument of `forward` that is a cache of keys and values."""
    autocast: tuple[str, str] | None = None
    """The device and the type of the autocast that the calls ran under."""
    calls: list[Call]


def remember(sha256: str, folder: Path) -> None:
    """A verdict names its problem by a hash alone, so note where that problem lies."""
    cache.write(f"captured-{sha256[:40]}", bytes(folder.absolute()))


def recall(sha256: str) -> Path | None:
    noted = cache.read(f"captured-{sha256[:40]}")
    return Path(noted.decode(errors="surrogateescape")) if noted else None
