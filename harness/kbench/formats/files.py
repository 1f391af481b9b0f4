"""Reading text files as people save them."""

import codecs
from pathlib import Path

from kbench.errors import UsageError
from kbench.schema.text import normalise

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def decode(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return data.decode(encoding, errors="replace")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")


def read(path: Path, what: str, limit: int = -1) -> str:
    """The text of a file, of at most `limit` bytes. `what` names the file in an error."""
    try:
        with path.open("rb") as file:
            return normalise(decode(file.read(limit)))
    except OSError as error:
        raise UsageError(f"Cannot read the {what} {path}: {error.strerror}.") from None
