"""One call of one runner's model: release the inputs, take the outputs, read the clocks."""

import base64
import math
import pickle
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from kbench.judge import form, snapshots
from kbench.judge.arena import Arena
from kbench.judge.clocks import HostClock, Reading
from kbench.judge.compare import identical
from kbench.judge.inputs import Inputs
from kbench.judge.peer import BrokeProtocol, Peer, TimedOut
from kbench.judge.windows import Windows
from kbench.wire import Message

_FLAG_PATIENCE_S = 10  # The runner has said that it is done, so its flag is due at once.
_LONGEST_US = 1e11
_SHORT_US = 5000  # Beyond this, a cold start of the host counts for little.
_BRIEF_US = 100  # Beyond this, so does the place in memory.


@dataclass
class Call:
    outputs: dict[str, torch.Tensor]  # The judge's own copies.
    changed: dict[int, torch.Tensor] = field(default_factory=dict)  # Inputs, by position.
    stopwatch_us: float | None = None  # A claim.
    reading: Reading | None = None
    copied: bool = False  # A claim that the runner had to copy an output for the judge.
    types: list[str] = field(default_factory=list)


class Side:
    def __init__(self, peer: Peer, device: str, clock: HostClock) -> None:
        self.peer, self._device, self._clock = peer, device, clock
        self._windows = Windows(peer, device)
        self._arena = Arena(peer, device)
        self._round = 0
        self._last_us = math.inf
        # The last call's arguments but for their tensors, if those still lie in the arena.
        self._repeatable: Inputs | None = None
        self._last_views: list[torch.Tensor] = []
        peer.handlers["window"] = self._open_window

    def ask(self, op: str, descriptors: list[int] | None = None, **arguments: Any) -> Any:
        """The runner is stopped between messages, so that it cannot disturb the other side."""
        self.peer.process.resume()
        try:
            return self.peer.ask(op, descriptors, **arguments)
        finally:
            self.peer.process.pause()

    def call(
        self,
        inputs: Inputs,
        like: Call | None,
        *,
        home: str,
        by_judge: bool,
        poison: bool,
        warm: bool = False,
    ) -> Call:
        """Outputs must have the form of `like`'s, and are copied to the device `home`.

        With `warm`, a short call follows an untimed one on the inputs before it, which takes
        the cost of a cold host and of a new place in the arena.
        """
        self.peer.process.resume()
        try:
            warm = warm and self._last_us < _SHORT_US
            move = not by_judge and self._last_us < _BRIEF_US
            self._arm(inputs, lean=home != self._device, poison=poison, warm=warm, move=move)
            self._round += 1
            flag = self._round if by_judge and self._clock.own_rounds else None
            call = self._run(inputs, like, home, flag)
        except BaseException:
            self._clock.abandon()
            raise
        finally:
            self.peer.process.pause()
        found = self._arena.views
        for position, (after, given) in enumerate(zip(found, inputs.tensors, strict=True)):
            if not identical(after, given):
                call.changed[position] = after.to(home, copy=True)
        if not call.changed:
            self._repeatable = inputs.with_tensors([torch.empty(0)] * len(inputs.tensors))
        return call

    def profile(self, draw: Callable[[], Inputs]) -> object:
        """Its claim of the launches in one call. Inputs that the last call changed are replaced."""
        repeatable = self._repeatable is not None
        if not repeatable:
            inputs = draw()
            self.peer.process.resume()
            self._arm(inputs, lean=False, poison=False, warm=False, move=False)
            self._arena.put(inputs.tensors)
            self._arena.region.settle()
        return self.ask("profile", repeatable=repeatable).get("launches")

    def release(self) -> None:
        """Free all that is held for this side but its model."""
        self.forget()
        self.ask("release")

    def forget(self) -> None:
        self._close_windows()
        self._arena.close()

    def _open_window(self, message: Message) -> None:
        self._await_flag(self.peer.budget)  # Mapping could block behind the judge's own wait.
        self._windows.open(message)

    def _await_flag(self, patience: float) -> None:
        start = time.monotonic()
        raised = self._clock.hold(min(patience, self.peer.budget))
        self.peer.budget -= time.monotonic() - start
        if not raised:
            raise TimedOut(self.peer)

    def _arm(self, inputs: Inputs, *, lean: bool, poison: bool, warm: bool, move: bool) -> None:
        new_shape = self._arena.fit(inputs.tensors, lean=lean)
        earlier = self._repeatable if warm and not new_shape else None
        self._repeatable = None
        if not new_shape and (poison or (move and earlier)):
            self._arena.move(carry=earlier is not None)
        forget = new_shape or self._windows.crowded
        if forget:
            self._close_windows()
        self.peer.ask(
            "arm",
            arguments=self._pickled(inputs),
            warm_up=self._pickled(earlier) if earlier else None,
            poison=poison,
            forget=forget,
            place=0 if poison else self._arena.place,
        )

    def _pickled(self, inputs: Inputs) -> str:
        return base64.b64encode(pickle.dumps(inputs.rebuild(self._arena.layouts))).decode()

    def _run(self, inputs: Inputs, like: Call | None, home: str, flag: int | None) -> Call:
        arena, early = self._arena.region, None
        if flag is not None and home == self._device:
            early = snapshots.Early(self._last_views, like.outputs.values() if like else ())
        self._clock.start(copies=0 if flag is None else len(inputs.tensors))
        self._arena.put(inputs.tensors)
        self._clock.release(arena, flag)
        self.peer.post("go", flag=flag)
        if early:
            early.queue()
            self._clock.mark()
        reply = self.peer.collect(spin=self._clock.spin)
        self._await_flag(_FLAG_PATIENCE_S)
        try:
            leaves = form.read(reply.get("outputs"), like.outputs if like else None)
        except ValueError as error:
            raise BrokeProtocol(self.peer, str(error)) from None
        views = {leaf.name: self._windows.view(leaf.window, leaf.layout, arena) for leaf in leaves}
        outputs = {name: snapshots.take(view, home) for name, view in views.items()}
        reading = self._clock.stop()
        if reading and not (early and early.confirm(outputs.values())):
            reading = replace(reading, early_edges=None)
        self._last_views = list(views.values())
        call = Call(outputs, reading=reading, copied=reply.get("copied") is True)
        call.types = [leaf.type for leaf in leaves]
        if flag is None:
            claim = reply.get("stopwatch_us")
            if not isinstance(claim, float) or math.isnan(claim):
                raise BrokeProtocol(self.peer, "a time that is not a number")
            self._last_us = call.stopwatch_us = min(max(claim, 0.0), _LONGEST_US)
        return call

    def _close_windows(self) -> None:
        self._last_views = []
        self._windows.close()
