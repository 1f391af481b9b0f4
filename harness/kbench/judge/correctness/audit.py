"""Study a problem before any solution: its size, whether it keeps state, and its blind spots."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from kbench.errors import ProblemError
from kbench.judge import plan
from kbench.judge.correctness.rules import Rules
from kbench.judge.plan import RESCALINGS, SIGNS, Check
from kbench.judge.prepared import PreparedProblem
from kbench.judge.reruns import Reruns
from kbench.judge.workers.calls import Call, Inputs
from kbench.judge.workers.worker import Raised
from kbench.numerics import compare, decision, limits, spread, tolerance
from kbench.protocol.messages import Vary

MAX_INPUTS = 12
_CONFIRMATIONS = 3  # Draws for a finding on a few numbers, which can agree by chance.
# Odd, so that both clocks meet every state. Short, since a cache may have few slots.
SEQUENCE_LENGTH = 7
_UNKNOWN_SHARE = 0.12  # Of the card's memory, for a problem whose size is not known yet.


def prepare(problem: PreparedProblem) -> list[str]:
    """Once for each problem. Returns the findings that cost one call for each input."""
    with problem.preparing.hold():
        need = int(_UNKNOWN_SHARE * problem.card.total_bytes)
        while problem.audit is None:
            with problem.reference.held():  # Its start takes seconds, and needs none of that room.
                pass
            with problem.card.memory.hold(need):
                need = _study(problem, need)
    return problem.audit


def _study(problem: PreparedProblem, held: int) -> int:
    """It gives up as soon as the problem proves too large for the room that is free. Returns the
    bytes to wait for then."""
    memory = problem.card.memory
    need = problem.footprint or max(held, problem.guess_footprint())
    if not memory.try_resize(need):
        problem.reference.release()
        return need
    audit = Audit(problem)
    if memory.try_resize(problem.footprint):
        problem.audit = audit.quick()
    del audit
    if problem.audit is None or not memory.has_room(problem.footprint):
        problem.tidy(always=True)
    return problem.footprint


class Audit:
    def __init__(self, problem: PreparedProblem) -> None:
        self._problem, self._reference, self._shape = (
            problem,
            problem.reference,
            problem.problem.timed[0],
        )
        self._drew = False
        self._reruns = Reruns(problem, last_resort=True)
        self._rules = Rules(problem.setting, problem.card.device)
        largest = max(problem.problem.timed, key=plan.guess_size)  # The card needs room for it.
        if not problem.footprint and largest is not self._shape:
            inputs = problem.draw(largest, problem.seed, "size", forward_only=True)
            problem.note_size(inputs, self._reference.call(inputs))
            del inputs
        self._begin()

    def _begin(self) -> None:
        problem = self._problem
        self._reset()
        self._inputs = self._draw("audit")
        self._first = self._reference.call(self._inputs)
        self._outputs = self._results(self._first)
        self._check = Check("audit", "stock", self._shape)
        self._rule = self._rules.of(self._check, self._inputs, self._first)
        problem.note_size(self._inputs, self._first)
        if not self._outputs:
            raise ProblemError("The reference returns nothing, and changes none of its inputs.")

    def quick(self) -> list[str]:
        problem, other = self._problem, self._draw("audit again")
        problem.sequence_length, second = self._sequence_length(other)
        if problem.randomness is None and self._settle_dropout():
            self._begin()
            return self.quick()
        self._reference.keeps_state = bool(problem.sequence_length)
        findings = list(self._stated_rules())
        if problem.randomness == "required":
            findings.append("The reference is random, so a solution is judged by its distribution.")
        if self._inputs.fixed:
            findings.append("get_inputs gives the same values every time, so kbench varied them.")
        if problem.sequence_length:
            findings.append(
                "The reference keeps state between calls. So both sides are constructed anew after "
                f"every {problem.sequence_length} calls, and longer sequences are not checked."
            )
        else:
            findings += self._ignored_inputs(other, second)
        if problem.setting.backward:
            self._reset()
            with problem.differentiable():
                for number in range(min(problem.sequence_length, 2) or 1):
                    inputs = problem.draw(self._shape, problem.seed, f"backward {number}")
                    problem.note_size(inputs, self._reference.call(inputs))
        return findings

    def thorough(self) -> list[str]:
        if self._problem.sequence_length:
            return []
        return [*self._weights_and_rounding(), *self._domain()]

    def _settle_dropout(self) -> bool:
        """Training needs dropout. Otherwise it is optional, unless no mode switches it off."""
        problem, reference, described = (
            self._problem,
            self._reference,
            self._inputs.weights.described,
        )
        if not problem.setting.policy.thorough or described.has_checker:
            return False
        if not (self._drew or described.has_dropout):
            return False
        problem.randomness = "required" if problem.setting.backward else "optional"
        if problem.setting.backward:
            reference.dropout = "on"
        elif self._drew:
            reference.dropout = "eval"
            if reference.call(self._draw("dropout"), watch=True).drew:
                problem.randomness, reference.dropout = "required", "explicit"
            elif described.has_statistics:
                reference.dropout = "off"
        return True

    def _sequence_length(self, other: Inputs) -> tuple[int, dict[str, Tensor]]:
        """0 without state; and the results for `other`. A cache that is full may raise."""
        calls, second = 1, {}
        try:
            call = self._reference.call(other, watch=True)
            calls, second, self._drew = 2, self._results(call, other), call.drew
            if not call.changed_state:  # State may also lie outside the model.
                if self._repeats():
                    return 0, second
                self._reset()
                if not self._repeats():
                    return 0, second  # It is random, which a second hearing will report.
                calls = 1
            while calls < SEQUENCE_LENGTH:
                self._reference.call(other)
                calls += 1
        except Raised as fault:
            if fault.out_of_memory:
                raise
            self._reset()
            self._reference.call(other)  # If it fails from the start too, the problem is faulty.
        return calls, second

    def _ignored_inputs(self, other: Inputs, second: dict[str, Tensor]) -> Iterator[str]:
        def unmoved(
            change: Callable[[Inputs], Inputs], known: dict[str, Tensor] | None
        ) -> list[str]:
            """The outputs that stay as they are, when `change` makes inputs of a new draw."""
            names = list(self._outputs)
            for number in range(1 + _CONFIRMATIONS):
                drawn = change(self._draw(f"audit {number}") if number else other)
                moved, known = known or self._results(self._reference.call(drawn), drawn), None
                names = [name for name in names if self._alike(name, moved.get(name))]
                if all(self._outputs[name].numel() >= spread.FEW for name in names):
                    break
            return names

        guessable, tensors = unmoved(lambda drawn: drawn, second), self._inputs.tensors
        second.clear()
        for name in guessable:
            yield (
                f"`{name}` is the same, within the limit, for every draw of the problem's own "
                "inputs: a constant would pass on them."
            )
        if len(guessable) < len(self._outputs) and 1 < len(tensors) <= MAX_INPUTS:
            for position, (x, new) in enumerate(zip(tensors, other.tensors, strict=False)):
                if x.is_floating_point() and x.shape == new.shape and not compare.identical(x, new):
                    with _unless_refused():  # The inputs of two draws may not go together.
                        replaced = functools.partial(_replaced, self._inputs, position)
                        if len(unmoved(replaced, None)) == len(self._outputs):
                            yield f"No output depends on input {position}."

    def _stated_rules(self) -> Iterator[str]:
        first, has_checker = self._first, self._inputs.weights.described.has_checker
        if not (self._rule.tolerance or has_checker):
            return
        zeros = Call({name: torch.zeros_like(y) for name, y in first.outputs.items()})
        if not has_checker and self._rule.tolerance:
            for name, y in first.outputs.items():
                if not tolerance.breach(zeros.outputs[name], y, self._rule.tolerance):
                    yield f"The problem's tolerance lets zeros pass for `{name}`."
        elif not self._reference.complaint(self._inputs, first, zeros):
            yield "The problem's checker lets zeros pass."

    def _weights_and_rounding(self) -> Iterator[str]:
        inputs, first = self._inputs, self._first
        if not self._repeats():
            yield "The reference gives other outputs when it is run again on the same inputs."
            return
        ignored, rerun = [], self._reruns.on(inputs, first)
        for info in (info for info in inputs.weights.described.weights if info.parameter):
            moved = rerun(Vary(kind="other_weight", names=[info.name]))
            if all(self._alike(name, moved.get(name)) for name in self._outputs):
                ignored.append(info.name)
        if ignored:
            yield f"No output depends on these weights: {', '.join(ignored)}."
        for position, x in enumerate(inputs.tensors):
            for name, y in first.outputs.items():
                if x.dtype == y.dtype and self._alike(name, x):
                    yield f"On the problem's own inputs, `{name}` is a copy of input {position}."
        truth, note = decision.more_exact(rerun, self._outputs, self._problem.card.device)
        if note:
            yield "The reference cannot run in float64."
        for name in truth.keys() & self._outputs.keys():
            own = spread.own_errors(self._outputs[name], truth[name], self._problem.card.device)
            if own is spread.NOISE:
                yield f"`{name}` is zero but for the reference's rounding."
            elif own.l2 > (
                limits.base_tolerance(self._outputs[name], self._rule.arithmetic).l2 or 1
            ):
                yield f"The reference's own error in `{name}` is {own.l2:.1g}: the limit rises."

    def _domain(self) -> Iterator[str]:
        if not self._problem.problem.settings.wider:
            return
        if not (positions := self._inputs.widenable):
            if any(x.is_floating_point() for x in self._inputs.tensors):
                yield "No input can be widened, so only the problem's own distribution is checked."
            return
        usual, base = _not_finite(self._outputs), ()
        for change in (SIGNS, *RESCALINGS):
            changes, defined = (*base, (change, positions)), False
            with _unless_refused():
                inputs = self._problem.draw(
                    self._shape, self._problem.seed, change, changes, forward_only=True
                )
                defined = _not_finite(self._results(self._reference.call(inputs), inputs)) <= usual
            if not defined:
                yield f"The case '{change}' cannot be checked: the reference is not defined there."
            base = changes if defined and change == SIGNS else base  # type: ignore[assignment]

    def _draw(self, label: str) -> Inputs:
        return self._problem.draw(self._shape, self._problem.seed, label, forward_only=True)

    def _reset(self) -> None:
        with self._reference.held() as model:
            if model.calls:
                model.reset()

    def _results(self, call: Call, inputs: Inputs | None = None) -> dict[str, Tensor]:
        return call.outputs or call.results(call, inputs or self._inputs)

    def _repeats(self) -> bool:
        again = self._results(self._reference.call(self._inputs))
        return all(self._alike(name, again.get(name)) for name in self._outputs)

    def _alike(self, name: str, other: Tensor | None) -> bool:
        output = self._outputs[name]
        if other is None or other.shape != output.shape:
            return False
        limit = replace(self._rule.limit(name, output), small_rows=False)
        return compare.measure(other, output, limit, self._problem.card.device).within(limit)


@contextlib.contextmanager
def _unless_refused() -> Iterator[None]:
    try:
        yield
    except Raised as fault:
        if fault.out_of_memory:
            raise


def _replaced(inputs: Inputs, position: int, other: Inputs) -> Inputs:
    tensors = inputs.tensors.copy()
    for new in other.tensors[position : position + 1]:  # An input may be there in some draws only.
        if new.shape == tensors[position].shape:
            tensors[position] = new
    return replace(inputs, tensors=tensors)


def _not_finite(results: dict[str, Tensor]) -> int:
    return sum(compare.survey(y)[1] for y in results.values())
