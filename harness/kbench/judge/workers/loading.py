"""A worker that loads a problem in the background, since its imports may take seconds."""

import contextlib
import threading
from collections.abc import Callable

from kbench.judge.sharing.turns import POLL_S, Seat, Turns
from kbench.judge.workers.worker import Worker


class Loading:
    def __init__(self, load: Callable[[], Worker], turns: Turns) -> None:
        self._load, self._turns, self._dropped = load, turns, False
        self._outcome: Worker | BaseException | None = None
        self._thread = threading.Thread(target=self._run)
        self._thread.start()

    def take(self) -> Worker:
        with self._turns.waiting():
            while self._thread.is_alive():
                self._thread.join(POLL_S)
                self._turns.check()
        outcome, self._outcome = self._outcome, None
        if isinstance(outcome, BaseException):
            raise outcome
        assert outcome
        return outcome

    def drop(self) -> None:
        """Close the worker, unless it was taken."""
        self._dropped = True
        with self._turns.waiting():
            self._thread.join()
            if isinstance(self._outcome, Worker):
                self._outcome.close()

    def _run(self) -> None:
        # A problem's code may use the card, so it takes its turn like an evaluation.
        with self._turns.seated(Seat(lambda: self._dropped, contextlib.nullcontext)):
            try:
                self._outcome = self._load()
            except BaseException as fault:
                self._outcome = fault
