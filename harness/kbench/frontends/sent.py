"""A problem that came with a request: a name and a source text, and never a path.

Whoever sends a problem decides what is right and what is slow. So its name gets a prefix, which its
verdicts carry wherever they are stored, and which keeps them off every leaderboard.
"""

import hashlib
import threading

from kbench.errors import ProblemError
from kbench.schema import text
from kbench.schema.problem import SENT, Problem

MAX_CHARACTERS = 256 * 1024
_parsing = threading.Lock()  # Python 3.11's parser can fail when two threads run it at once.


def is_source(name_or_source: str) -> bool:
    return "\n" in text.normalise(name_or_source).strip()


def problem(name: str | None, source: str) -> Problem:
    """Without a name, it is named by its hash."""
    if len(source) > MAX_CHARACTERS:
        raise ProblemError(f"A problem's source can have at most {MAX_CHARACTERS} characters.")
    source = text.normalise(source)
    name = " ".join(text.printable(own_name(name or "")).split())[:150]
    name = name or hashlib.sha256(source.encode()).hexdigest()[:12]
    found = Problem(name=SENT + name, source=source)
    try:
        with _parsing:
            found.parse()
    except (RecursionError, MemoryError):
        raise ProblemError(f"The problem {name} is nested too deeply to parse.") from None
    return found


def own_name(name: str) -> str:
    return name.removeprefix(SENT)
