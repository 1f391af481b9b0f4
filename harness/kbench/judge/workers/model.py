"""A model in a worker: give it weights, release inputs, take outputs, read the clocks."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from kbench.judge.sharing.card import SharedCard
from kbench.judge.workers import form
from kbench.judge.workers.arena import Arena
from kbench.judge.workers.calls import Call, Inputs, Weights
from kbench.judge.workers.snapshots import Early
from kbench.judge.workers.windows import Windows
from kbench.judge.workers.worker import BrokeProtocol, TimedOut, Worker
from kbench.numerics.compare import identical
from kbench.protocol import messages as m
from kbench.protocol.layout import Home, Layout

_FLAG_PATIENCE_S = 10  # The worker has said that it is done, so its flag is due at once.
_LONGEST_US = 1e11
_SHORT_US = 5000  # Beyond this, a cold start of the host counts for little.
_BRIEF_US = 100  # Beyond this, so does the place in memory.
_KEPT_ARENA_BYTES = 64 << 20
# One call on a cold host takes several times as long there as it does in a model. So the first
# rounds of a shape repeat it in a loop, unless it is too long for the host to matter.
_LOOPS, _REPEATS, _LOOPED_US = 2, 6, 1000


class RemoteModel:
    """With `low_memory`, the judge's tensors lie on the host, and a call's memory is given back."""

    def __init__(self, worker: Worker, card: SharedCard, *, low_memory: bool) -> None:
        self.worker, self._card, self._device = worker, card, card.device
        self._low_memory = low_memory
        self.storage_device = "cpu" if low_memory else card.device.name
        self.keeps_state = False
        self.calls = 0  # Since it was constructed.
        self.last_us = math.inf
        self.loops_left = _LOOPS
        self.observer: Callable[[Call], object] = id  # It is shown every answer.
        self.unmatched: list[str] = []  # A claim of the weights that it has no place for.
        self._weights: Weights | None = None
        self._windows, self._arena = Windows(worker, card.device), Arena(worker, card.device)
        self._flag = 0
        self._repeatable: str | None = None  # The last call's template, while its inputs lie there.
        self._last_views: list[torch.Tensor] = []
        self._sizes: list[int] | None = None  # Of the last call's inputs.
        self._flagged = False
        worker.handlers[m.Window] = self._open_window

    def construct(self, weights: Weights) -> None:
        """Unless it has been constructed with these already."""
        if weights is self._weights:
            return
        described, command = weights.described, weights.command(self.hand_over(weights.values))
        missing = self.worker.ask(command, m.Constructed).missing
        self.unmatched = [info.name for info in described.weights if info.name in missing]
        self._weights, self.calls = weights, 0
        if weights.bytes > _KEPT_ARENA_BYTES:
            self.release()

    def reset(self) -> None:
        """The next call meets a model that has been constructed anew."""
        self._weights, self.calls = None, 0

    def hand_over(
        self, tensors: Sequence[torch.Tensor], homes: Sequence[Home] = ()
    ) -> list[Layout]:
        """Where the worker finds copies of them, until the next call."""
        self._repeatable, self._last_views = None, []
        self._arena.fit(tensors, homes, movable=False)
        self._arena.put(tensors)
        self._device.synchronize()
        return self._arena.layouts

    def call(
        self,
        inputs: Inputs,
        like: Call | None = None,
        *,
        timed: bool = False,
        by_judge: bool = False,
        brisk: bool = False,
        guarded: bool = False,
        watch: bool = False,
        count_flops: bool = False,
    ) -> Call:
        """Its results must have the form of `like`'s. Only the card's owner may ask for `timed`.
        A `brisk` call is as a timed one, without all that makes its time mean anything."""
        self.construct(inputs.weights)
        if timed and inputs.spare and not brisk:  # Else the time would include allocating memory.
            self._call(inputs.spare, None, self._arm(inputs.spare, like, timed=True), False)
        arm = self._arm(inputs, like, timed=timed, move=not by_judge, warm=not brisk)
        extras: dict[str, object] = {"guarded": guarded, "watch": watch, "count_flops": count_flops}
        if brisk:
            extras["lead"] = arm.lead and (0, 0)
        elif arm.warm_up and not by_judge and self.loops_left and self.last_us < _LOOPED_US:
            extras["repeats"], self.loops_left = _REPEATS, self.loops_left - 1
        arm = arm.model_copy(update=extras)
        call = self._call(inputs, like, arm, by_judge)
        call.place = self._arena.place
        self.calls += 1
        self.observer(call)
        for position, (after, given) in enumerate(zip(self._arena.views, inputs.tensors)):  # noqa: B905
            if not identical(after, given):
                call.changed[position] = after.to(self.storage_device, copy=True)
        incoming = zip(
            self._arena.views[len(inputs.tensors) :], inputs.output_gradients, strict=True
        )
        call.spoiled = [name for after, (name, _, given) in incoming if not identical(after, given)]
        if like and not timed:
            call.damaged_gap = self._arena.damaged_gap()
        if self.keeps_state:
            self.worker.ask(m.KeepInputs())
        elif not call.changed and not call.spoiled:
            self._repeatable = inputs.template
        if self._low_memory:
            self.release()
        return call

    def profile(self, inputs: Inputs, like: Call) -> m.Profiled:
        """Its claim of the launches in one call."""
        self.construct(inputs.weights)
        arm = self._arm(inputs, like, timed=True, warm=False)
        with self.worker.running():
            self.worker.ask(arm)
            self._arena.put(inputs.all_tensors)
            self._device.synchronize()
            self.calls += 1
            repeatable = not like.changed and not self.keeps_state
            return self.worker.ask(m.Profile(repeatable=repeatable), m.Profiled)

    def stage(self, inputs: Inputs) -> m.Arm:
        """Put the inputs where a `Probe` finds them."""
        self.construct(inputs.weights)
        arguments = inputs.arguments(self.hand_over(inputs.all_tensors, inputs.homes))
        return m.Arm(arguments=arguments, differentiate=inputs.differentiate)

    def arguments(self, inputs: Inputs) -> m.Arguments:
        """For a command that makes a forward pass of its own."""
        self.construct(inputs.weights)
        return inputs.arguments(self.hand_over(inputs.tensors, inputs.homes))

    def trace(self, inputs: Inputs, output: int) -> m.Traced:
        """Its claim of the values in one forward pass."""
        return self.worker.ask(m.Trace(arguments=self.arguments(inputs), output=output), m.Traced)

    def follow(self, inputs: Inputs) -> m.Followed:
        """Its claim of where its own work goes in one call."""
        command = m.Follow(arm=self.stage(inputs))
        self.calls += 1
        return self.worker.ask(command, m.Followed)

    def release(self) -> None:
        """Free all that is held for this side but its model."""
        self.forget()
        self.worker.ask(m.Release())

    def forget(self) -> None:
        self._repeatable, self._last_views, self._sizes = None, [], None
        self._windows.close()
        self._arena.close()

    def view(self, leaf: m.Leaf) -> torch.Tensor:
        """Valid until the worker's next command."""
        return self._windows.view(leaf, self._arena.region)

    def _arm(
        self,
        inputs: Inputs,
        like: Call | None,
        *,
        timed: bool,
        move: bool = False,
        warm: bool = True,
    ) -> m.Arm:
        """A short timed call follows an untimed one on the inputs before it, which takes the cost
        of a cold host and of a new place in the arena."""
        new_shape = self._arena.fit(inputs.all_tensors, inputs.homes, movable=not self._low_memory)
        warm &= timed and self._card.clock.own_rounds and self.last_us < _SHORT_US
        earlier, self._repeatable = self._repeatable if warm and not new_shape else None, None
        if not new_shape and (not timed or (move and earlier and self.last_us < _BRIEF_US)):
            self._arena.move(carry=earlier is not None)
        # Not by `new_shape`, which a checker's tensors also cause: mapping anew takes milliseconds.
        sizes = [x.nbytes for x in inputs.all_tensors]
        forget, self._sizes = sizes != self._sizes or self._windows.crowded, sizes
        if forget or not timed:
            self.loops_left = _LOOPS
        if forget or new_shape:
            self._last_views = []
        if forget:
            self._windows.close()
        arguments = inputs.arguments(self._arena.layouts)
        return m.Arm(
            arguments=arguments,
            warm_up=arguments.model_copy(update={"template": earlier}) if earlier else None,
            timed=timed,
            differentiate=inputs.differentiate,
            gradients=list(like.gradients) if like else None,
            forget=forget,
            place=self._arena.place if timed else 0,
            lead=self._card.clock.lead,
        )

    def _call(self, inputs: Inputs, like: Call | None, arm: m.Arm, by_judge: bool) -> Call:
        self._flagged = by_judge and self._card.clock.own_rounds
        with self.worker.running():
            self.worker.ask(arm)
            try:
                return self._timed(inputs, like) if arm.timed else self._untimed(inputs, like)
            except BaseException:
                if self._flagged:
                    self._card.clock.abandon()
                    self.worker.broken |= bool(inputs.output_gradients)  # It owes a second reply.
                raise
            finally:
                self._flagged = False

    def _untimed(self, inputs: Inputs, like: Call | None) -> Call:
        call, start = Call(), 0
        late = [values for _, _, values in inputs.output_gradients]
        for backward, tensors in enumerate([inputs.tensors, late] if late else [inputs.tensors]):
            self._arena.put(tensors, start)
            self._device.synchronize()
            self.worker.post(m.Go(backward=bool(backward)))
            self._take(call, self.worker.collect(m.Returned), like, bool(backward))
            start += len(tensors)
        self._device.synchronize()
        return call

    def _timed(self, inputs: Inputs, like: Call | None) -> Call:
        """The gradients of the outputs are written only once the judge holds the outputs."""
        clock, arena, call, early = self._card.clock, self._arena.region, Call(), None
        late = [values for _, _, values in inputs.output_gradients]
        assert arena
        self._flag += 2
        first, second = (self._flag, self._flag + 1) if self._flagged else (None, None)
        if self._flagged and not self._low_memory:
            stand_ins = (like.gradients if late else like.outputs).values() if like else ()
            early = Early(self._last_views, stand_ins, self._device)
        clock.start(copies=[x.nbytes for x in inputs.tensors] if self._flagged else [])
        self._arena.put(inputs.tensors)
        clock.release(arena, first, passes=2 if late else 1)
        self.worker.post(m.Go(flag=first, last=not late))
        if late:
            backward = m.Go(backward=True, flag=second)
            if self._flagged:  # Its host may run ahead: on the card, the pass waits for `resume`.
                self.worker.post(backward)
            self._take(call, self.worker.collect(m.Returned), like, False)
            self._arena.put(late, len(inputs.tensors))
            clock.resume(arena, second)
            if not self._flagged:
                self.worker.post(backward)
        if early:
            early.queue()
            clock.mark()
        reply = self.worker.collect(m.Returned)
        self._await_flag(_FLAG_PATIENCE_S)
        taken = self._take(call, reply, like, bool(late))
        call.reading = clock.stop()
        if call.reading and not (early and early.confirm(taken)):
            call.reading = replace(call.reading, early_overhead_us=None)
        return call

    def _take(
        self, call: Call, reply: m.Returned, like: Call | None, backward: bool
    ) -> list[torch.Tensor]:
        leaves = (
            form.gradients(reply.outputs, like) if backward else form.outputs(reply.outputs, like)
        )
        self._last_views = list(map(self.view, leaves.values()))
        taken = list(map(self._snapshot, self._last_views))
        (call.gradients if backward else call.outputs).update(zip(leaves, taken, strict=True))
        call.leaves |= leaves
        call.peak_bytes.append(reply.peak_bytes)
        call.copied |= reply.copied
        call.changed_state |= reply.changed_state
        call.drew |= reply.drew
        call.flops += reply.flops
        call.overrun = call.overrun or reply.overrun
        call.overwritten = reply.overwritten
        if not backward and reply.added_bytes is not None:
            call.saved_bytes = max(reply.added_bytes - call.bytes, 0)
        if not self._flagged:
            if reply.stopwatch_us is None:
                raise BrokeProtocol(self.worker, "a time that is not a number")
            call.stopwatch_us.append(min(max(reply.stopwatch_us, 0.0), _LONGEST_US))
            call.host_us.append(reply.host_us and min(max(reply.host_us, 0.0), _LONGEST_US))
            call.loop_us = reply.loop_us and min(max(reply.loop_us, 0.0), _LONGEST_US)
            self.last_us = sum(call.stopwatch_us)
        return taken

    def _snapshot(self, view: torch.Tensor) -> torch.Tensor:
        if self._low_memory or view.element_size() > 8:
            return view.to(self.storage_device, copy=True)
        return self._device.snapshot(view)

    def _open_window(self, window: m.Window) -> None:
        self._await_flag(self.worker.budget_s)  # Mapping could block behind the judge's own wait.
        self._windows.open(window)

    def _await_flag(self, patience: float) -> None:
        start, patience = time.monotonic(), min(patience, self.worker.budget_s)
        while self._flagged and not self._card.clock.flag_is_raised():
            if time.monotonic() - start > patience:
                raise TimedOut(self.worker)
        self.worker.budget_s -= time.monotonic() - start
