"""Where a batch is judged. This machine's pool is here, and a cluster's is in `cluster`."""

import os
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Literal, Protocol

from kbench import client
from kbench.devices import cards
from kbench.schema.request import Options, Request
from kbench.schema.verdict import Verdict


class Pool(Protocol):
    device: Literal["cpu", "cuda"]

    def has_room(self) -> bool:
        """Whether an evaluation could start now. Raises a `KbenchError` if none ever will."""

    def submit(self, request: Request) -> Future[Verdict]:
        """The future gives a verdict or raises a `KbenchError`."""

    def close(self) -> None:
        """End the evaluations in flight."""


def default_jobs(cores: int, gpus: int) -> int:
    """A build takes two cores; and each card has one evaluation on it and one ready for it."""
    return max(cores // 2, 1) + 2 * gpus if gpus else max(cores, 1)


class LocalPool:
    def __init__(self, options: Options, jobs: int | None = None) -> None:
        found = cards.usable(options.device, compile_only=options.mode == "compile")
        self.device = found[0].device
        gpus = len(found) if self.device == "cuda" else 0
        self._jobs = jobs or default_jobs(len(os.sched_getaffinity(0)), gpus)
        self._threads, self._cancel = ThreadPoolExecutor(self._jobs), threading.Event()
        self._running: list[Future[Verdict]] = []

    def has_room(self) -> bool:
        self._running = [future for future in self._running if not future.done()]
        return len(self._running) < self._jobs

    def submit(self, request: Request) -> Future[Verdict]:
        self._running.append(self._threads.submit(client.evaluate, request, cancel=self._cancel))
        return self._running[-1]

    def close(self) -> None:
        self._cancel.set()
        self._threads.shutdown(cancel_futures=True)
