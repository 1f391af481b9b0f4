"""The judge's clock. It runs from the release of an input until the judge holds the output."""

import contextlib
import time
from dataclasses import dataclass

import torch

from kbench.device import Region, cuda, driver
from kbench.schema import stats

_GO_CYCLES = 400_000  # About 200 µs, for the word to reach the runner.
_COPY_CYCLES = 150_000  # For the judge to queue the copy of one input.
_MOST_COPIES = 8
_BANDWIDTH_SAMPLES = 8


@dataclass(frozen=True)
class Reading:
    core: float  # Microseconds that include the call.
    edges: float = 0.0  # Microseconds of the judge's own work before and after.
    early_edges: float | None = None  # The same up to the early copies, if those were the outputs.


class HostClock:
    """Wall time. One round gives both this and the runner's stopwatch."""

    spin = 0.0
    own_rounds = False
    # The stopwatch may read this many microseconds, and this share, below the judge's clock.
    slack_us, slack_share = 30.0, 0.05
    offset_us = 0.0  # How far a time may be off in one process, for every sample alike.
    drift = 0.5  # How much slower the reference may get through the machine's load alone.
    bytes_per_us: float | None = None

    def start(self, copies: int) -> None:
        """`copies` of inputs follow, in a round that this clock times alone."""
        self._start = time.perf_counter_ns()

    def release(self, arena: Region, flag: int | None) -> None:
        """The inputs have been put into the arena. The runner is told next."""

    def mark(self) -> None:
        """The early copies of the outputs have been queued."""

    def hold(self, patience: float) -> bool:
        """Wait for the work that the runner has queued. False if it did not end in time."""
        return True

    def stop(self) -> Reading | None:
        return Reading((time.perf_counter_ns() - self._start) / 1e3)

    def abandon(self) -> None:
        """The round failed."""


class CardClock(HostClock):
    """Events of the judge's own context, on either side of the runner's turn on the card.

    The judge queues: `begun`, input copies, a pause, an L2 flush, `released`, a wait for the
    runner's flag, a tiny kernel, `returned`. The card runs one context at a time, so the tiny
    kernel cannot start until the runner's context has finished its work on all streams.
    """

    spin = 0.25
    own_rounds = True
    slack_us, slack_share = 3.0, 0.02
    offset_us = stats.CARD_OFFSET_US
    drift = 0.1

    def __init__(self) -> None:
        self._flush = cuda.flush_buffer().zero_()
        self._begun, self._copied, self._released, self._returned, self._marked, self._held = (
            cuda.event() for _ in range(6)
        )
        self._waiting: tuple[int, int] | None = None
        cuda.tick()
        flush_us = min(self._time_a_flush() for _ in range(_BANDWIDTH_SAMPLES))
        self.bytes_per_us = self._flush.nbytes / flush_us

    def _time_a_flush(self) -> float:
        self._flush.zero_()
        self._begun.record()
        self._flush.zero_()
        self._held.record()
        torch.cuda.synchronize()
        return float(self._begun.elapsed_time(self._held)) * 1e3

    def start(self, copies: int) -> None:
        if copies:  # The card starts once all is queued, so the host's pace does not show.
            cuda.pause((min(copies, _MOST_COPIES) + 1) * _COPY_CYCLES)
        self._begun.record()

    def release(self, arena: Region, flag: int | None) -> None:
        assert isinstance(arena, cuda.CardRegion)
        self._copied.record()
        if flag is not None:
            cuda.pause(_GO_CYCLES + cuda.LAUNCH_CYCLES)
            self._flush.zero_()
            self._released.record()
            self._waiting = (arena.address, flag)
            driver.await_flag(0, *self._waiting)
            cuda.tick()
            self._returned.record()
        self._copied.synchronize()

    def mark(self) -> None:
        self._marked.record()

    def hold(self, patience: float) -> bool:
        deadline = time.monotonic() + patience
        while self._waiting and not self._returned.query():
            if time.monotonic() > deadline:
                return False
        return True

    def stop(self) -> Reading | None:
        self._held.record()
        self._held.synchronize()
        if not self._waiting:
            return None
        self._waiting = None
        core = self._released.elapsed_time(self._returned) * 1e3
        ends = (self._held, self._marked)
        return Reading(core, *(self._begun.elapsed_time(end) * 1e3 - core for end in ends))

    def abandon(self) -> None:
        if self._waiting and not self._returned.query():
            with contextlib.suppress(driver.DriverError):
                driver.write_flag(driver.new_stream(), *self._waiting)
        self._waiting = None
