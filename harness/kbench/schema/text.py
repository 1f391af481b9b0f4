"""Cleaning and showing text that a user or a solution wrote."""

import re

# Control codes, text direction overrides, and halves of surrogate pairs.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def normalise(text: str) -> str:
    """Unix line ends, no byte order mark or DOS end mark, and nothing UTF-8 cannot hold."""
    text = text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")
    return text.encode(errors="replace").decode()


def printable(text: str) -> str:
    """`text` with all that could steer a terminal spelled out."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def inert(cell: str) -> str:
    """A spreadsheet runs a cell that starts like a formula, even in quotes."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def shorten(text: str, limit: int) -> str:
    """At most `limit` characters, cut in the middle."""
    if len(text) <= limit:
        return text
    half = (limit - 3) // 2
    return f"{text[:half]} … {text[len(text) - half :]}"


def size(count: int | None) -> str:
    """Of memory."""
    if count is None or not 0 <= count < 1 << 60:
        return "-"
    power = min(max(count.bit_length() - 1, 0) // 10, 3)
    return f"{count / 1024**power:.1f} {' KMG'[power]}iB" if power else f"{count} B"


def duration(microseconds: float | None) -> str:
    if microseconds is None:
        return "-"
    return f"{microseconds:.1f} µs" if microseconds < 1000 else f"{microseconds / 1000:.2f} ms"
