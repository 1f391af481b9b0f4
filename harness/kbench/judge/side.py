"""One call of one runner's model: release the inputs, take the outputs, read the clocks."""

import base64
import math
import os
import pickle
import time
from dataclasses import dataclass, field
from typing import Any

import torch

from kbench.device import REGIONS, Layout, Region
from kbench.device.region import pack
from kbench.judge import form
from kbench.judge.clocks import HostClock, Reading
from kbench.judge.compare import identical, raw
from kbench.judge.inputs import Inputs
from kbench.judge.peer import BrokeProtocol, Peer, TimedOut
from kbench.judge.windows import Windows
from kbench.wire import Message

_POISON = -1  # All bits set. It lies between the inputs, so that reading past an end gives NaN.
_FLAG_PATIENCE_S = 10  # The runner has said that it is done, so its flag is due at once.
_LONGEST_US = 1e11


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
        self._arena: Region | None = None
        self._layouts: list[Layout] = []
        self._round = 0
        peer.handlers["window"] = self._open_window

    def ask(self, op: str, descriptors: list[int] | None = None, **arguments: Any) -> Any:
        """The runner is stopped between messages, so that it cannot disturb the other side."""
        self.peer.process.resume()
        try:
            return self.peer.ask(op, descriptors, **arguments)
        finally:
            self.peer.process.pause()

    def call(
        self, inputs: Inputs, like: Call | None, *, home: str, by_judge: bool, poison: bool
    ) -> Call:
        """Outputs must have the form of `like`'s, and are copied to the device `home`."""
        self.peer.process.resume()
        try:
            arena = self._arm(inputs, poison)
            self._round += 1
            flag = self._round if by_judge and self._clock.own_rounds else None
            call = self._run(arena, inputs, like, home, flag)
        except BaseException:
            self._clock.abandon()
            raise
        finally:
            self.peer.process.pause()
        for position, (layout, given) in enumerate(zip(self._layouts, inputs.tensors, strict=True)):
            if not identical(found := arena.view(layout), given):
                call.changed[position] = found.to(home, copy=True)
        return call

    def release(self) -> None:
        """Free all that is held for this side but its model."""
        self.forget()
        self.ask("release")

    def forget(self) -> None:
        self._windows.close()
        if self._arena:
            self._arena.close()
        self._arena, self._layouts = None, []

    def _open_window(self, message: Message) -> None:
        self._await_flag(self.peer.budget)  # Mapping could block behind the judge's own wait.
        self._windows.open(message)

    def _await_flag(self, patience: float) -> None:
        start = time.monotonic()
        raised = self._clock.hold(min(patience, self.peer.budget))
        self.peer.budget -= time.monotonic() - start
        if not raised:
            raise TimedOut(self.peer)

    def _arm(self, inputs: Inputs, poison: bool) -> Region:
        layouts, size = pack(inputs.tensors)
        if self._arena is None or self._arena.size < size:
            if self._arena:
                self._arena.close()
            self._arena, self._layouts = None, []
            self._arena, descriptor = REGIONS[self._device].create(size)
            try:
                self.peer.ask("arena", [descriptor], size=self._arena.size)
            finally:
                os.close(descriptor)
        new_shape = layouts != self._layouts
        if new_shape:
            self._arena.bytes(0, size).view(torch.int32).fill_(_POISON)
            self._layouts = layouts
        forget = new_shape or self._windows.crowded
        if forget:
            self._windows.close()
        arguments = base64.b64encode(pickle.dumps(inputs.rebuild(layouts))).decode()
        self.peer.ask("arm", arguments=arguments, poison=poison, forget=forget)
        return self._arena

    def _run(
        self, arena: Region, inputs: Inputs, like: Call | None, home: str, flag: int | None
    ) -> Call:
        self._clock.start()
        for layout, tensor in zip(self._layouts, inputs.tensors, strict=True):
            arena.put(layout, tensor)
        self._clock.release(arena, flag)
        self.peer.post("go", flag=flag)
        reply = self.peer.collect(spin=self._clock.spin)
        self._await_flag(_FLAG_PATIENCE_S)
        try:
            leaves = form.read(reply.get("outputs"), like.outputs if like else None)
        except ValueError as error:
            raise BrokeProtocol(self.peer, str(error)) from None
        views = {leaf.name: self._windows.view(leaf.window, leaf.layout, arena) for leaf in leaves}
        outputs = {name: _snapshot(view, home) for name, view in views.items()}
        call = Call(outputs, reading=self._clock.stop(), copied=reply.get("copied") is True)
        call.types = [leaf.type for leaf in leaves]
        if flag is None:
            claim = reply.get("stopwatch_us")
            if not isinstance(claim, float) or math.isnan(claim):
                raise BrokeProtocol(self.peer, "a time that is not a number")
            call.stopwatch_us = min(max(claim, 0.0), _LONGEST_US)
        return call


def _snapshot(view: torch.Tensor, home: str) -> torch.Tensor:
    if home == "cuda" and view.element_size() <= 8:
        # A kernel, since a copy engine could run while the solution is still computing.
        return torch.add(raw(view), 0).view(view.dtype)
    return view.to(home, copy=True)
