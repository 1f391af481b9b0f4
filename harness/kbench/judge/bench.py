"""The reference and the solution side by side on one device, within the memory that it has."""

import contextlib
import functools
import gc
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch

from kbench.devices.cards import Card
from kbench.errors import ProblemError
from kbench.judge import compare, deadline
from kbench.judge.clocks import CardClock, HostClock
from kbench.judge.failure import Failed
from kbench.judge.inputs import Inputs, Source
from kbench.judge.peer import Peer, Raised, TimedOut
from kbench.judge.reference import Reference
from kbench.judge.side import Call, Side
from kbench.schema.problem import Shape
from kbench.schema.request import Request

T = TypeVar("T")
_LARGE_BYTES = 1 << 30
_PROFILE_PATIENCE_S = 10  # Beyond all the time that the solution has taken so far.


@dataclass
class Trial:
    """One input, and what both sides made of it."""

    inputs: Inputs
    expected: Call
    actual: Call


def is_out_of_memory(error: Exception) -> bool:
    """In the judge or in a runner."""
    in_runner = isinstance(error, Raised) and error.out_of_memory
    return in_runner or isinstance(error, torch.OutOfMemoryError | MemoryError)


def _load_kernels(device: str) -> None:
    """The first comparison on a card spends 0.25 s loading kernels, while the reference starts."""
    if device == "cuda":
        with contextlib.suppress(RuntimeError):  # Any fault shows again in a real comparison.
            sample = torch.ones(2, 32, device=device)
            compare.identical(sample, sample)
            compare.measure(sample, sample, compare.Limit(1, 1))


class Bench:
    def __init__(
        self, request: Request, card: Card, peers: tuple[Peer, Peer], seed: str, scratch: Path
    ) -> None:
        self.problem, self.options, self.device = request.problem, request.options, card.device
        self.precision = self.options.cast
        # In lean mode the judge's tensors live on the host, and one side at a time holds memory.
        self.lean = False
        self.stateful = False  # Whether the reference's answer depends on its earlier calls.
        self._spare: Inputs | None = None  # For lean mode's warm-up calls.
        self._spare_shape: Shape | None = None
        self._start = {
            "device": self.device,
            "visible": card.id if self.device == "cuda" else "",
            "problem": self.problem.source,
            "precision": self.precision,
        }
        os.environ["CUDA_VISIBLE_DEVICES"] = str(self._start["visible"])
        for peer in peers:
            peer.post("start", None, **self._start)
        peers[0].post("draft")

        self.clock = CardClock() if self.device == "cuda" else HostClock()
        self._loading = threading.Thread(target=_load_kernels, args=(self.device,), daemon=True)
        self._loading.start()
        with deadline.limited("Loading the problem"):
            self.model = Reference(self.problem, scratch, self.device, self.precision)
        self.source = Source(self.model.module, seed, self.device, self.precision)
        if self.options.rules == "kbench":
            self.source.seed("weights")
            self.model.perturb()
        self.reference, self.solution = (Side(peer, self.device, self.clock) for peer in peers)
        self._sides = [self.reference, self.solution]
        for peer in (peers[0], *peers):
            peer.collect()
        self.construct(self.reference)
        if self.device == "cpu":  # The three take turns, so one core serves them all alike.
            torch.set_num_threads(1)
            os.sched_setaffinity(0, {int(card.id)})
            for peer in peers:
                peer.process.pin(int(card.id))

    @property
    def home(self) -> str:
        return "cpu" if self.lean else self.device

    def construct(self, side: Side) -> object:
        """Give a drafted model the weights. Returns its claim of those it has no place for."""
        message, descriptor = self.model.share_weights()
        try:
            return side.ask("construct", [descriptor], **message).get("missing")
        finally:
            os.close(descriptor)

    def restart_reference(self) -> None:
        self.reference.forget()
        self.reference.ask("restart")
        self.reference.ask("start", None, **self._start)
        self.reset_reference()

    def reset_reference(self) -> None:
        self.reference.ask("draft")
        self.construct(self.reference)

    def draw(self, shape: Shape, label: str) -> Inputs:
        if self.lean and shape is not self._spare_shape:
            self._spare, self._spare_shape = self.source.draw(shape, "spare", self.home), shape
        with deadline.limited("The problem's get_inputs"):
            return self.source.draw(shape, label, self.home)

    def expect(self, inputs: Inputs, *, timed: bool = False, by_judge: bool = False) -> Call:
        try:
            return self._call(self.reference, inputs, None, timed, by_judge)
        except Failed as failure:
            raise ProblemError(
                f"The reference returns what cannot be compared: {failure}"
            ) from None

    def answer(
        self, inputs: Inputs, expected: Call, *, timed: bool = False, by_judge: bool = False
    ) -> Call:
        return self._call(self.solution, inputs, expected, timed, by_judge)

    def _call(
        self, side: Side, inputs: Inputs, like: Call | None, timed: bool, by_judge: bool
    ) -> Call:
        if timed:
            self._loading.join()
        if self.lean and timed and self._spare:  # Else the time would include allocating memory.
            side.call(self._spare, like, home=self.home, by_judge=False, poison=False)
        warm = timed and self.home == "cuda" and not self.stateful
        call = side.call(
            inputs, like, home=self.home, by_judge=by_judge, poison=not timed, warm=warm
        )
        if self.lean:
            side.release()
        return call

    def profile(self) -> object:
        """The solution's claim of the launches in one call, at the shape that was timed last.

        None if the call hangs, which may be the profiler's doing.
        """
        draw = functools.partial(self.draw, self.problem.timed[-1], "profile")
        if self.lean:
            inputs = draw()
            self.solution.call(
                inputs, self.expect(inputs), home=self.home, by_judge=False, poison=False
            )
        peer = self.solution.peer
        peer.budget = min(peer.budget, self.options.timeout - peer.budget + _PROFILE_PATIENCE_S)
        try:
            return self.solution.profile(draw)
        except TimedOut:
            peer.process.close()
            return None

    def dismiss_solution(self) -> None:
        """Kill it. Its context takes a while to go: see `await_clear_card`."""
        self.solution.forget()
        self.solution.peer.process.finish()
        self._sides = [self.reference]

    def await_clear_card(self) -> None:
        """Wait until a solution that was dismissed has left it."""
        if self.solution not in self._sides:
            self.solution.peer.process.close()

    def free(self) -> None:
        """Hand back to the card all that is not needed between calls."""
        for side in self._sides:
            side.release()
        gc.collect()
        torch.cuda.empty_cache()

    def free_if_large(self) -> None:
        if self.device == "cuda" and torch.cuda.memory_reserved() > _LARGE_BYTES:
            self.free()

    def within_memory(self, work: Callable[[], T]) -> T:
        """Do `work`. If the card's memory runs out, do it once more in lean mode."""
        try:
            return work()
        except Exception as error:
            if self.lean or self.device == "cpu" or not is_out_of_memory(error):
                raise
        self.lean = True
        self.free()
        return work()
