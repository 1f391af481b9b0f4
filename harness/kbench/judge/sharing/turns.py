"""Evaluations share a card, except while one of them is timed.

Each evaluation is a thread. It is *busy* while it runs the judge's code, and it stops being busy
wherever it waits. One that wants the card alone waits until no other is busy, stops the workers
that they wait for, and keeps them from becoming busy until it is done.
"""

import contextlib
import functools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from kbench.errors import Cancelled
from kbench.sandbox import Confined

POLL_S = 0.2  # Every thread that waits takes Python from a timing so often.
_DRAIN_S = 10  # For the kernels of a stopped worker to end.
_KILLED_S = 3  # For those of a killed one.
_SLOW_DRAIN_S = 0.5  # Where a sanitizer's kernel may be running.
_MOMENT_S = 0.1  # For a busy host, where nothing should be running.
# Once another program is known to use the card, waiting is brief and evicts nobody for a while.
_FOREIGN_S, _FOREIGN_DRAIN_S = 60, 1
_HOLD_UP_S = 8  # For which one that waits at a gate first keeps later ones out.


class Evicted(Exception):
    """This evaluation kept the card from another's timing. It must start again, alone."""


@dataclass(eq=False)
class Seat:
    """One evaluation's place at the card."""

    is_cancelled: Callable[[], bool]
    queueing: Callable[[], contextlib.AbstractContextManager[None]]
    running: set[Confined] = field(default_factory=set)  # Workers that owe it a reply.
    compiling: set[Confined] = field(default_factory=set)  # Those without a card, which stop too.
    solution: Confined | None = None  # Once that has loaded a solution.
    evicted: bool = False
    has_slow_kernels: bool = False


class Turns:
    def __init__(self, spin_s: float = 0) -> None:
        self._spin_s = spin_s
        self._changed = threading.Condition()
        self._local = threading.local()
        self._seats: set[Seat] = set()
        self._busy: set[Seat] = set()
        self._queue: deque[Seat] = deque()  # Its first has the card, or is about to.
        self._owned_s, self._owned_since = 0.0, 0.0
        self._stopped: set[Confined] = set()
        self._foreign_until = 0.0

    @property
    def seat(self) -> Seat:
        """The calling thread's."""
        return self._local.seat

    @property
    def has_card(self) -> bool:
        """Whether the calling thread has it to itself."""
        with self._changed:
            return bool(self._owned_since) and self._queue[0] is self.seat

    @property
    def spin_s(self) -> float:
        """For how long the caller polls for a reply before it sleeps. A core that has slept takes
        twice as long over the next steps, but polling would keep Python from other evaluations."""
        return self._spin_s if len(self._seats) == 1 or self.has_card else 0

    def seconds_with_card(self) -> float:
        """For a caller that has it."""
        return time.monotonic() - self._owned_since

    @contextlib.contextmanager
    def seated(self, seat: Seat) -> Iterator[None]:
        self._local.seat, self._local.owned_s = seat, 0.0
        with self._changed:
            self._seats.add(seat)
        self._become_busy()
        try:
            yield
        finally:
            with self._changed:
                self._seats.remove(seat)
                self._busy.discard(seat)
                self._changed.notify_all()

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Around anything that blocks. Others may be timed meanwhile."""
        # If it is not busy, it has the card to itself, or waits already.
        if self.seat not in self._busy:
            yield
            return
        self._stop_being_busy()
        try:
            yield
        finally:
            self._become_busy()

    @contextlib.contextmanager
    def compiling(self, process: Confined) -> Iterator[None]:
        """Wait for a worker that takes many cores. It stops during a timing, whose launches would
        come late, but is never suspected of using the card."""
        process.resume()
        self.seat.compiling.add(process)
        try:
            with self.waiting():
                yield
        finally:
            self.seat.compiling.remove(process)

    @contextlib.contextmanager
    def slow_kernels(self) -> Iterator[None]:
        """Around kernels that may be too long to drain. A timing that meets one evicts nobody, but
        waits until this ends. In here, never wait for what another evaluation holds."""
        self.seat.has_slow_kernels = True
        try:
            yield
        finally:
            with self._changed:
                self.seat.has_slow_kernels = False
                self._changed.notify_all()

    def check(self) -> None:
        """To be called now and then while waiting."""
        if self.seat.evicted:
            raise Evicted
        if self.seat.is_cancelled():
            raise Cancelled("The evaluation was cancelled.")

    def clock(self) -> float:
        """Seconds, which stand still while another evaluation has the card."""
        with self._changed:
            now = time.monotonic()
            if self._owned_since and self._queue[0] is not self.seat:
                now = self._owned_since
            return now - self._owned_s + self._local.owned_s

    @contextlib.contextmanager
    def alone(self, is_idle: Callable[[], bool], *, own_solution_too: bool) -> Iterator[bool]:
        """Have the card, once the work of the others has drained. Gives whether it is idle then."""
        with self.waiting():
            try:
                yield self._take(is_idle, own_solution_too)
            finally:
                self._give_back(self.seat)

    @contextlib.contextmanager
    def lent(self, is_idle: Callable[[], bool]) -> Iterator[None]:
        """A caller that has the card shares it meanwhile. After an exception it stays shared."""
        if not self.has_card:
            yield
            return
        self._give_back(self.seat)
        self._become_busy()
        yield
        self._stop_being_busy()
        self._take(is_idle, own_solution_too=False)

    def _take(self, is_idle: Callable[[], bool], own_solution_too: bool) -> bool:
        while True:
            others = self._stop_the_others()
            slow = [other for other in others if other.has_slow_kernels]
            if not slow or self._drains(is_idle, _SLOW_DRAIN_S):
                own_solution = own_solution_too and self.seat.solution is not None
                return self._drain(others, is_idle, own_solution)
            self._give_back(self.seat)
            with self.seat.queueing(), self._changed:
                while any(other.has_slow_kernels for other in slow):
                    self._changed.wait(POLL_S)
                    self.check()

    def _stop_the_others(self) -> set[Seat]:
        seat = self.seat
        with self._changed:
            self._queue.append(seat)
            while self._queue[0] is not seat or self._busy:
                self._changed.wait(POLL_S)
                self.check()
            self.check()
            self._owned_since = time.monotonic()
            others = self._seats - {seat}
        at_work = {process for other in others for process in other.running | other.compiling}
        for process in at_work - self._stopped:
            process.pause()
            self._stopped.add(process)
        return others

    def _drains(self, is_idle: Callable[[], bool], patience: float) -> bool:
        deadline = time.monotonic() + patience
        while not (idle := is_idle()) and time.monotonic() < deadline:
            self.check()
        return idle

    def _drain(self, others: set[Seat], is_idle: Callable[[], bool], own_solution: bool) -> bool:
        drains = functools.partial(self._drains, is_idle)
        # Whoever waits for a reply is likelier to be the cause than one that is between calls.
        groups = [[o for o in others if o.running], [o for o in others if o.solution]]
        if time.monotonic() < self._foreign_until:
            return drains(_FOREIGN_DRAIN_S)
        if drains(_DRAIN_S if any(groups) or own_solution else _MOMENT_S):
            return True
        for group in filter(None, groups):
            for other in group:
                other.evicted = True
                for process in filter(None, (*other.running, other.solution)):
                    process.kill()
            if drains(_KILLED_S):
                return True
        if self.seat.solution is None:  # No solution is left to be the cause.
            self._foreign_until = time.monotonic() + _FOREIGN_S
        elif own_solution:
            raise Evicted
        return False

    def _give_back(self, seat: Seat) -> None:
        with self._changed:
            if seat not in self._queue:  # It has lent the card, and not taken it back.
                self._stop_being_busy()
                return
            if self._queue[0] is seat and self._owned_since:
                held, self._owned_since = time.monotonic() - self._owned_since, 0.0
                self._owned_s += held
                self._local.owned_s += held
            self._queue.remove(seat)
            while self._stopped and not self._queue:
                self._stopped.pop().resume()
            self._changed.notify_all()

    def _become_busy(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._queue)
            self._busy.add(self.seat)

    def _stop_being_busy(self) -> None:
        with self._changed:
            self._busy.discard(self.seat)
            self._changed.notify_all()


class Gate:
    """Admits amounts up to a capacity, in the order of asking. A holder may enter again.

    One that fits may pass one that waits, for as long as those who asked before the latter keep it
    out anyway. Then the small ones that are inside get some time to leave. If one stays, as when it
    compiles for minutes, it counts as having asked first. That time doubles, so nobody starves.
    """

    def __init__(self, turns: Turns, capacity: int = 1) -> None:
        self.capacity, self._turns = capacity, turns
        self._changed = threading.Condition()
        self._queue: dict[Seat, int] = {}
        self._held: dict[Seat, int] = {}
        self._order: list[Seat] = []  # Of both, by when they asked.

    def is_held(self) -> bool:
        """By the caller."""
        return self._turns.seat in self._held

    def has_room(self, amount: int) -> bool:
        """For the caller to hold `amount` in place of what it holds."""
        with self._changed:
            return not self._queue and self._fits(self._turns.seat, amount)

    def resize(self, amount: int) -> None:
        """Change what the caller holds, without waiting."""
        with self._changed:
            self._held[self._turns.seat] = amount
            self._changed.notify_all()

    def try_resize(self, amount: int) -> bool:
        """Likewise, unless it is more than there is room for."""
        with self._changed:
            if possible := amount <= self._held[self._turns.seat] or self.has_room(amount):
                self.resize(amount)
            return possible

    @contextlib.contextmanager
    def hold(self, amount: int = 1) -> Iterator[None]:
        """An amount above the capacity is admitted alone."""
        seat = self._turns.seat
        if self.is_held():
            yield
            return
        try:
            self._enter(seat, amount)
            yield
        finally:
            with self._changed:
                self._held.pop(seat, None)
                self._order = [other for other in self._order if other is not seat]
                self._changed.notify_all()

    def _enter(self, seat: Seat, amount: int) -> None:
        queueing = contextlib.nullcontext() if self.has_room(amount) else seat.queueing()
        with queueing, self._turns.waiting(), self._changed:
            self._queue[seat] = amount
            self._order.append(seat)
            since, patience = self._turns.clock(), _HOLD_UP_S
            try:
                while not self._fits(seat, amount) or any(map(self._is_due, self._before(seat))):
                    self._changed.wait(POLL_S)
                    self._turns.check()
                    if not self._is_due(seat):
                        since = self._turns.clock()
                    elif self._turns.clock() - since > patience:
                        self._order.sort(key=lambda other: other not in self._held)
                        since, patience = self._turns.clock(), 2 * patience
                self._held[seat] = amount
            finally:
                del self._queue[seat]
                self._changed.notify_all()

    def _before(self, seat: Seat) -> list[Seat]:
        return self._order[: self._order.index(seat)]

    def _is_due(self, seat: Seat) -> bool:
        """Whether it waits, although those who asked before it leave it room."""
        if seat not in self._queue:
            return False
        ahead = [self._held[other] for other in self._before(seat) if other in self._held]
        return self._has_room_beside(ahead, self._queue[seat])

    def _has_room_beside(self, others: list[int], amount: int) -> bool:
        return not others or sum(others) + amount <= self.capacity

    def _fits(self, seat: Seat, amount: int) -> bool:
        others = [held for holder, held in self._held.items() if holder is not seat]
        return self._has_room_beside(others, amount)
