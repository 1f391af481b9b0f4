"""A time limit on the problem's own code, where the judge runs it."""

import contextlib
import signal
from collections.abc import Iterator

from kbench.errors import ProblemError

REFERENCE_LIMIT_S = 900


@contextlib.contextmanager
def limited(what: str) -> Iterator[None]:
    def expire(*_: object) -> None:
        raise ProblemError(f"{what} did not finish within {REFERENCE_LIMIT_S} s.")

    signal.signal(signal.SIGALRM, expire)
    signal.alarm(REFERENCE_LIMIT_S)
    try:
        yield
    finally:
        signal.alarm(0)
