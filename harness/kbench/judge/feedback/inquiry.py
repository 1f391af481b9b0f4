"""Look into one wrong output by running both sides again on the input that failed.

The status is settled already. So whatever goes wrong here costs only a finding.
"""

import contextlib
from dataclasses import replace

import torch

from kbench.errors import ProblemError
from kbench.judge.feedback import patterns, place
from kbench.judge.feedback.patterns import Evidence, Pattern
from kbench.judge.plan import Trial
from kbench.judge.prepared import PreparedProblem
from kbench.judge.reruns import Reruns
from kbench.judge.workers.calls import Call
from kbench.judge.workers.model import RemoteModel
from kbench.judge.workers.reference import forward_only
from kbench.judge.workers.worker import WorkerFault
from kbench.numerics.decision import Output
from kbench.protocol.messages import Traced, Vary
from kbench.protocol.sketch import distance, sample, sketch

_HARMLESS = (WorkerFault, ProblemError, torch.OutOfMemoryError)
MAX_REPEATED_US = 10e6
_NOISE = 1e-6  # What the order of atomic additions can change.
_LACK = 3  # A weight is moved by about a third of itself, and a missing one is off by more.
_VARIES = Pattern(
    "A second call on the same input gave other values.",
    "Look for a race, a read of memory that nothing has written, or random numbers.",
)


class Inquiry:
    def __init__(
        self,
        problem: PreparedProblem,
        reruns: Reruns,
        solution: RemoteModel,
        trial: Trial,
        output: Output,
        evidence: Evidence,
    ) -> None:
        self._problem, self._solution = problem, solution
        self._trial, self._output, self._evidence = trial, output, evidence
        self._inputs = forward_only(trial.inputs)
        self._rerun = reruns.on(self._inputs, Call(trial.expected.outputs), trial.earlier)
        self._position = list(trial.expected.outputs).index(output.name)
        self._sketch = sketch(output.actual)
        self._expected = sketch(output.expected)
        self._error = distance(self._sketch, self._expected)

    def findings(self) -> list[Pattern]:
        """A known mistake comes first. Else the place in the model, and then what values show."""
        evidence, plain = self._evidence, patterns.plain_cause(self._evidence)
        slow = sum(self._trial.actual.stopwatch_us) > MAX_REPEATED_US
        own = None if slow or self._problem.sequence_length else self._trace(self._solution)
        again = (
            own.outputs.get(self._trial.actual.leaves[self._output.name].name, []) if own else []
        )
        gap = distance(again, self._sketch)
        varies = bool(again) and not plain and gap > max(self._error / 10, _NOISE)
        parting, steps = place.Parting(), None
        with contextlib.suppress(*_HARMLESS), self._problem.reference.held() as model:
            steps = None if self._problem.sequence_length else self._trace(model)
            if steps:
                evidence = replace(evidence, terms=max((s.terms for s in steps.values), default=0))
            if steps and own and distance(again, self._expected) > 2 * evidence.tolerance:
                inputs = list(map(sketch, self._inputs.tensors))
                parting = place.find(steps.values, own.values, inputs, evidence.tolerance)
            # The known mistakes are tried on copies of the inputs, which share no memory.
            is_open = not (plain or varies or self._inputs.homes)
            if is_open and (cause := self._mistake(parting.step, bool(steps))):
                cause = replace(cause, line=parting.pattern.line if parting.pattern else None)
                # Another slip may give the same.
                places = patterns.regions(evidence)
                return [cause, *(replace(p, hint=f"If that is not it: {p.hint}") for p in places)]
        if missing := self._missing_weights():
            return [missing, *filter(None, [plain])]
        varies &= patterns.rounding(evidence) is None  # Atomics in a narrow type vary as much.
        found = [_VARIES, *patterns.regions(evidence)] if varies else patterns.find(evidence)
        if (
            steps
            and not plain
            and not varies
            and not patterns.linear(evidence)
            and (formula := self._formula(steps))
        ):
            return [replace(formula, line=parting.pattern.line if parting.pattern else None)]
        return [*filter(None, [parting.pattern]), *found]

    def _missing_weights(self) -> Pattern | None:
        """Only if the reference has a use for them, and the error is large enough for their lack.
        A constructor that draws a weight and folds it into another has it by the shared seed."""
        weights = self._inputs.weights
        for info, value in zip(weights.described.weights, weights.values, strict=True):
            if info.parameter and info.name in self._solution.unmatched and self._needs(info.name):
                return Pattern(
                    f"It was not given the reference's `{info.name}`: it has no free parameter of "
                    f"shape {list(value.shape)}.",
                    "Keep the reference's parameters, with their names and shapes.",
                )
        return None

    def _needs(self, weight: str) -> bool:
        name = self._output.name
        with contextlib.suppress(*_HARMLESS):
            made = self._rerun(Vary(kind="other_weight", names=[weight]))
            if name in made and not self._evidence.matches(made[name], self._output.expected):
                return distance(sketch(made[name]), self._expected) < _LACK * self._error
        return False

    def _formula(self, steps: Traced) -> Pattern | None:
        got, want = sample(self._output.actual), sample(self._output.expected)
        inputs = [sample(x) for x in self._inputs.tensors if x.shape == self._output.actual.shape]
        return place.formula(steps.values, inputs, got, want)

    def _trace(self, model: RemoteModel) -> Traced | None:
        with contextlib.suppress(*_HARMLESS):
            return None if model.worker.broken else model.trace(self._inputs, self._position)
        return None

    def _mistake(self, first_step: int, traced: bool) -> Pattern | None:
        """Make common mistakes with the reference, and see which gives the same output."""
        output = self._output
        candidates = self._problem.reference.mistakes(
            self._inputs,
            output=self._position,
            sketch=self._sketch if traced else [],
            within=min(self._error / 2, 2 * self._evidence.tolerance),
            first_step=first_step,
        )
        for number, finding, hint in candidates:
            made = self._rerun(Vary(kind="mistake", number=number))
            if output.name in made and self._evidence.explained_by(made[output.name]):
                return Pattern(finding, hint)
        return None
