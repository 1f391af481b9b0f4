"""The reference's worker. It outlives evaluations, and is started anew when it has broken.

The evaluations of a problem share it. One that has waited long for it may get another for itself.
"""

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from kbench.errors import ProblemError
from kbench.judge.sharing.card import SharedCard
from kbench.judge.sharing.turns import Gate, Seat
from kbench.judge.workers.calls import Call, Inputs, Weights
from kbench.judge.workers.model import RemoteModel
from kbench.judge.workers.worker import PROBLEM_LIMIT_S, Worker
from kbench.protocol import messages as m
from kbench.protocol.layout import strided_copy
from kbench.schema.feedback import Failed
from kbench.schema.verdict import Dropout

Changes = Sequence[tuple[m.Widening, tuple[int, ...]]]

_WORTH_A_WORKER_S = 1.5  # Of waiting for the shared one. Starting another takes about as long.


@dataclass
class _Desk:
    """A worker, which serves one evaluation at a time."""

    gate: Gate
    model: RemoteModel | None = None
    used: bool = False  # Since it was last released.


@dataclass
class _Customer:
    desk: _Desk
    leaving: contextlib.ExitStack
    waited_s: float = 0.0


class Reference:
    def __init__(
        self,
        start: Callable[[], Worker],
        card: SharedCard,
        describe: Callable[[dict[str, Any]], m.Describe],
        *,
        low_memory: bool,
    ) -> None:
        """`start` gives a worker that has loaded the problem."""
        self._start, self._card, self._describe = start, card, describe
        self._low_memory = low_memory
        self.dropout: Dropout = "off"
        self._shared = _Desk(Gate(card.turns))
        self._customers: dict[Seat, _Customer] = {}
        self._weights: dict[str, Weights] = {}
        self.keeps_state = False
        self._changes_globals = False

    @contextlib.contextmanager
    def without_long_waits(self) -> Iterator[None]:
        """Meanwhile the caller may get a worker of its own, which ends with this."""
        seat = self._card.turns.seat
        with contextlib.ExitStack() as leaving:
            leaving.callback(self._customers.pop, seat)
            self._customers[seat] = _Customer(self._shared, leaving)
            yield

    @contextlib.contextmanager
    def held(self) -> Iterator[RemoteModel]:
        """The caller has the worker to itself, and it stays the same one."""
        turns = self._card.turns
        desk, asked = self._desk, turns.clock()
        with desk.gate.hold():
            if desk is self._shared and (customer := self._customers.get(turns.seat)):
                customer.waited_s += turns.clock() - asked
            if desk.model and (desk.model.worker.broken or desk.model.worker.channel.hung_up()):
                self.close()
            if desk.model is None:
                desk.model = RemoteModel(self._start(), self._card, low_memory=self._low_memory)
            desk.model.keeps_state = self.keeps_state
            desk.model.worker.budget_s = PROBLEM_LIMIT_S
            desk.used = True
            yield desk.model

    @property
    def _desk(self) -> _Desk:
        customer = self._customers.get(self._card.turns.seat)
        return customer.desk if customer else self._shared

    def _end_long_waits(self) -> None:
        """Only before a draw, so that a new worker has made a call when it is timed."""
        customer = self._customers.get(self._card.turns.seat)
        if not customer or customer.waited_s < _WORTH_A_WORKER_S or self._desk.gate.is_held():
            return
        customer.waited_s = 0
        if customer.leaving.enter_context(self._card.further_worker()):
            customer.desk = _Desk(Gate(self._card.turns))
            customer.leaving.callback(self.close)
            self.restart(next(iter(self._weights.values())))  # A model precedes any draw.

    @property
    def weight_bytes(self) -> int:
        return sum(weights.bytes for weights in self._weights.values())

    def weights(self, init: dict[str, Any]) -> Weights:
        key = json.dumps(init, sort_keys=True, default=str)
        if (known := self._weights.get(key)) and known.dropout == self.dropout:
            return known  # Without waiting for those that share the worker.
        with self.held() as model:
            if key not in self._weights:
                described = model.worker.ask(self._describe(init), m.Described)
                values = self._copies(model, described.values)
                weights = Weights(init, described, values, self.dropout)
                model.construct(weights)
                self._weights.setdefault(key, weights)
            if self._weights[key].dropout != self.dropout:
                self._weights[key] = replace(self._weights[key], dropout=self.dropout)
        return self._weights[key]

    def draw(
        self, weights: Weights, arguments: dict[str, Any], seed: int, changes: Changes
    ) -> Inputs:
        self._end_long_waits()
        with self.held() as model:
            command = m.Draw(arguments=arguments, seed=seed, changes=list(changes))
            drawn = model.worker.ask(command, m.Drawn)
            tensors = self._copies(model, drawn.tensors)
        return Inputs.of(weights, drawn, tensors)

    def input_bytes(self, arguments: dict[str, Any]) -> int:
        with self.held() as model:
            drawn = model.worker.ask(m.Draw(arguments=arguments, seed=0), m.Drawn)
        return sum(leaf.layout.span for leaf in drawn.tensors if leaf.layout)

    def call(self, inputs: Inputs, like: Call | None = None, **how: bool) -> Call:
        with self.held() as model:
            try:
                return model.call(inputs, like, **how)
            except Failed as failure:
                message = f"The reference returns what cannot be compared: {failure}"
                raise ProblemError(message) from None

    @contextlib.contextmanager
    def varied(
        self, weights: Weights, variant: m.Vary, tensors: Sequence[torch.Tensor] = ()
    ) -> Iterator[None]:
        """Meanwhile, calls go to the variant. If it keeps state, that starts anew at both ends."""
        with self.held() as model:
            if self.keeps_state:
                model.reset()
            model.construct(weights)
            if tensors:
                variant = variant.model_copy(update={"tensors": model.hand_over(tensors)})
            try:
                model.worker.ask(variant)
                yield
            finally:
                if self.keeps_state:
                    model.reset()
                if not model.worker.broken:
                    model.worker.ask(m.Vary(kind="plain"))

    def mistakes(self, inputs: Inputs, **wanted: Any) -> list[tuple[int, str, str]]:
        """`wanted` are fields of `FindMistakes`."""
        with self.held() as model:
            command = m.FindMistakes(arguments=model.arguments(inputs), **wanted)
            return model.worker.ask(command, m.Mistakes).found

    def complaint(self, inputs: Inputs, expected: Call, actual: Call) -> str | None:
        """What the problem's own checker has against `actual`."""
        parts = [inputs.tensors, [*expected.outputs.values()], [*actual.outputs.values()]]
        with self.held() as model:
            layouts = iter(model.hand_over([tensor for part in parts for tensor in part]))
            given, right, answer = ([next(layouts) for _ in part] for part in parts)
            arguments = m.Arguments(template=inputs.template, tensors=given)
            command = m.CheckOutputs(arguments=arguments, expected=right, actual=answer)
            checked = model.worker.ask(command, m.Checked)
            model.worker.broken |= checked.fatal
        return checked.complaint

    def changes_globals(self) -> bool:
        """Whether it has ever been seen to."""
        with self.held() as model:
            self._changes_globals |= model.worker.ask(m.CheckGlobals(), m.Globals).changed
        return self._changes_globals

    def restart(self, weights: Weights) -> None:
        self.close()
        with self.held() as model:
            model.construct(weights)

    def release(self) -> None:
        """Free all but the model. A broken worker would keep its memory, so it is closed."""
        with (desk := self._desk).gate.hold():
            if desk.model and desk.used:
                with contextlib.suppress(Exception):
                    if not desk.model.worker.broken:
                        desk.model.release()
                if desk.model.worker.broken:
                    self.close()
            desk.used = False

    def close(self) -> None:
        if model := (desk := self._desk).model:
            desk.model = None
            with model.worker:
                model.forget()

    def _copies(self, model: RemoteModel, leaves: list[m.Leaf]) -> list[torch.Tensor]:
        copies = [strided_copy(model.view(leaf), model.storage_device) for leaf in leaves]
        self._card.device.synchronize()
        if self._low_memory:
            model.release()
        return copies


def forward_only(inputs: Inputs) -> Inputs:
    return replace(inputs, output_gradients=[], spare=None)
