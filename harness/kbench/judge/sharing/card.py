"""One card as its evaluations share it: who may be on it, and with how much memory."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from kbench import quotas
from kbench.devices.base import Clock
from kbench.devices.cards import Card
from kbench.devices.registry import DEVICES
from kbench.errors import MachineError
from kbench.judge.sharing.turns import Gate, Turns
from kbench.numerics import compare
from kbench.storage.locks import Lock

_POLL_S, _FULL_POLL_S = 0.01, 0.2
_CONTEXTS_SHARE = 0.29  # Of the card's memory, for the workers of the evaluations on it.
_REHEARSALS = 4  # At once. Each may start a compiler on every core.
_ADMITTED_SHARE = 0.62  # The rest is for contexts, and for problems that stay prepared.
_SHORT_SHARE = _CACHED_SHARE = 0.05
_FREE_SHARE = 0.2  # With less, no evaluation joins others: what they need is only an estimate.
_ROOMY_SHARE = 0.3  # With less free, no evaluation gets a further worker.


@dataclass(eq=False)
class Visit:
    """One attempt at an evaluation, from its admission on."""

    had_company: bool = False


class SharedCard:
    clock: Clock
    total_bytes: int
    memory: Gate  # By the bytes that an evaluation is expected to need.

    def __init__(self, card: Card) -> None:
        self.card, self.device = card, DEVICES[card.device](card.id)
        self.turns = Turns(self.device.clock.spin_s)
        self.unanswered: set[object] = set()  # The jobs whose clients still wait.
        self._slots: Gate | None = None
        self._opening = Gate(self.turns)
        self.rehearsals = Gate(self.turns, _REHEARSALS)
        self._further = threading.Semaphore(max(quotas.core_count() // 2, 1))
        self._mutex = threading.Lock()
        self._visits: set[Visit] = set()
        self._lock, self._queue = (Lock(card.device, card.id, kind) for kind in ("use", "queue"))

    @property
    def is_open(self) -> bool:
        return self._slots is not None

    def is_short_of_memory(self) -> bool:
        return self.is_open and self.device.memory()[0] < _SHORT_SHARE * self.total_bytes

    def trim_cache(self) -> None:
        """What the judge has freed may be needed by a worker, or by another program."""
        if not self.unanswered or self.device.cached_bytes() > _CACHED_SHARE * self.total_bytes:
            self.device.empty_cache()

    @contextlib.contextmanager
    def admit(self, *, alone: bool, workers: Callable[[], int]) -> Iterator[Visit]:
        """`workers` counts those that the evaluation adds to the card, which a wait may change."""
        slots, visit = self._open(), Visit()
        with slots.hold(slots.capacity if alone else workers()):
            if not alone:
                slots.resize(workers())
            try:
                self._await_free_memory()
                self._join(visit)
                self.device.memory()
                yield visit
            finally:
                with self._mutex:
                    self._visits.discard(visit)
                    if not self._visits:
                        self._lock.release()

    @contextlib.contextmanager
    def further_worker(self) -> Iterator[bool]:
        """Whether there is room now for one that the caller was not admitted with."""
        has_memory = self.device.memory()[0] > _ROOMY_SHARE * self.total_bytes
        granted = has_memory and self._further.acquire(blocking=False)
        try:
            yield granted
        finally:
            if granted:
                self._further.release()

    def alone(self, *, own_solution_too: bool = False) -> contextlib.AbstractContextManager[bool]:
        return self.turns.alone(self.clock.device_is_idle, own_solution_too=own_solution_too)

    def lent(self) -> contextlib.AbstractContextManager[None]:
        return self.turns.lent(self.clock.device_is_idle)

    def _open(self) -> Gate:
        """Not before it is needed: compiling takes no memory of the card."""
        if self._slots:
            return self._slots
        with self._opening.hold():
            if self._slots is None:
                device = self.device
                if device.is_accelerator and not torch.version.cuda:
                    raise MachineError(
                        f"This torch ({torch.__version__}) was built without CUDA. "
                        "Install a CUDA build, or pass --device cpu."
                    )
                self.total_bytes = device.memory()[1]
                self.clock = device.clock()
                sample = torch.ones(2, 32, device=device.name)  # This loads the judge's kernels.
                compare.measure(sample, sample, compare.Limit(1, 1), device)
                self.memory = Gate(self.turns, int(_ADMITTED_SHARE * self.total_bytes))
                fit = int(_CONTEXTS_SHARE * self.total_bytes / device.worker_bytes)
                self._slots = Gate(self.turns, max(min(2 * device.max_problems, fit), 1))
            return self._slots

    def _await_free_memory(self) -> None:
        turns, least = self.turns, _FREE_SHARE * self.total_bytes
        while self.device.is_accelerator and self._visits and self.device.memory()[0] < least:
            with turns.seat.queueing(), turns.waiting():
                time.sleep(_FULL_POLL_S)
                turns.check()

    def _join(self, visit: Visit) -> None:
        """Other kbench processes get the card in turn. One that waits for it holds `_queue`."""
        if self._try_to_join(visit):
            return
        try:
            with self.turns.seat.queueing(), self.turns.waiting():
                while not self._try_to_join(visit):
                    time.sleep(_POLL_S)
                    self.turns.check()
        finally:
            self._queue.release()

    def _try_to_join(self, visit: Visit) -> bool:
        with self._mutex:
            if not self._queue.try_acquire() or not self._lock.try_acquire():
                return False
            self._queue.release()
            self._visits.add(visit)
            for present in self._visits:
                present.had_company |= len(self._visits) > 1
            return True
