"""The cases that a solution must get right, and the record of each."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

import torch

from kbench.judge import compare, diagnosis, wider
from kbench.judge.bench import Bench, Trial
from kbench.judge.checker import Checker
from kbench.judge.failure import Failed, note
from kbench.judge.inputs import Inputs
from kbench.judge.peer import Raised
from kbench.judge.side import Call
from kbench.schema.problem import Shape
from kbench.schema.verdict import Case, OutputErrors, Verdict

_STOCK_DRAWS = {"kbench": 2, "kernelbench": 5}  # The second meets the memory that the first freed.
_MOST_TRIED_ALONE = 8
_KEPT_BYTES = 64 << 20


@dataclass(frozen=True)
class Plan:
    """How to draw the inputs of one case."""

    name: str
    kind: Literal["stock", "wider", "listed", "timed"]
    shape: Shape
    changes: tuple[tuple[wider.Change, tuple[int, ...]], ...] = ()

    @property
    def rescaled(self) -> bool:
        return any(change is not wider.signs for change, _ in self.changes)

    @property
    def key(self) -> str:
        """Cases with one key have one distribution, and so one limit."""
        return self.name if self.kind == "wider" else self.shape.name

    def __str__(self) -> str:
        return {
            "stock": f"the problem's own inputs ({self.name})",
            "wider": f"the problem's inputs with {self.name}",
            "listed": f"the case '{self.name}'",
            "timed": f"a timed call ({self.name}), after passing the earlier checks",
        }[self.kind]


class Checks:
    def __init__(self, bench: Bench, verdict: Verdict) -> None:
        self._bench, self._verdict = bench, verdict
        self.checker = Checker(bench, verdict.machine.card)
        self.signed: Plan | None = None  # The case with mixed signs, if the reference takes it.
        self._draws = 0
        self._not_finite = 0
        self._previous: dict[str, torch.Tensor] = {}

    def run(self, announce: Callable[[str], None]) -> None:
        for plan in self._plans():
            announce(plan.name)
            try:
                self._bench.within_memory(functools.partial(self.attempt, plan))
            except Failed:
                self._verdict.stock_passed = plan.kind != "stock"
                raise

    def _plans(self) -> Iterator[Plan]:
        bench = self._bench
        for shape in bench.problem.timed:
            yield from [Plan(shape.label(bench.device), "stock", shape)] * _STOCK_DRAWS[
                bench.options.rules
            ]
        self._verdict.stock_passed = True
        if bench.options.stock_only or bench.options.rules == "kernelbench":
            self._verdict.feedback.append(
                note("stock_only", "Only the problem's own inputs were checked.")
            )
        elif bench.problem.spec:
            yield from (Plan(s.label(bench.device), "listed", s) for s in bench.problem.spec.check)
        elif not bench.stateful:
            yield from self.wider_plans(bench.problem.timed[0])

    def wider_plans(self, shape: Shape) -> Iterator[Plan]:
        """Each plan is attempted before the next is asked for."""
        positions = tuple(wider.continuous(self._bench.draw(shape, "probe")))
        if not positions:
            return
        plan = Plan("mixed signs", "wider", shape, ((wider.signs, positions),))
        yield plan
        if self._case(plan).result == "skipped" and 1 < len(positions) <= _MOST_TRIED_ALONE:
            # Perhaps only some inputs, such as a variance, must stay positive.
            for position in positions:
                plan = Plan(
                    f"mixed signs in input {position}",
                    "wider",
                    shape,
                    ((wider.signs, (position,)),),
                )
                yield plan
                self.signed = plan if self._case(plan).result == "passed" else self.signed
        elif self._case(plan).result == "passed":
            self.signed = plan
        base = self.signed.changes if self.signed else ()
        for name, change in wider.RESCALINGS.items():
            yield Plan(name, "wider", shape, (*base, (change, positions)))

    def attempt(self, plan: Plan, *, timed: bool = False, by_judge: bool = False) -> Trial | None:
        """Check one new draw. None if the case turns out to be no fair test."""
        inputs = self.draw(plan)
        expected = self.expect(plan, inputs, timed=timed, by_judge=by_judge)
        if expected is None:
            return None
        try:
            actual = self._bench.answer(inputs, expected, timed=timed, by_judge=by_judge)
        except Failed:
            self._case(plan).result = "failed"
            raise
        trial = Trial(inputs, expected, actual)
        hearing = self.checker.hear(
            plan.key, trial, wider=plan.kind == "wider", rescaled=plan.rescaled
        )
        if hearing.ill_conditioned:
            self._skip(plan, "the reference is ill conditioned there")
            return None
        faults = [
            diagnosis.wrong_values(self._bench, str(plan), trial, output, self._previous)
            for output in hearing.wrong[:3]
        ]
        if self._bench.options.rules == "kbench":
            spoiled = sorted(actual.changed.keys() - expected.changed.keys())
            faults += [diagnosis.changed_input(str(plan), trial, position) for position in spoiled]
        case = self._case(plan)
        case.result, case.note = (
            "failed" if faults else "passed",
            "; ".join(hearing.notes) or case.note,
        )
        reports = [output.report() for output in hearing.outputs]
        case.outputs = reports if faults else max(reports, case.outputs, key=_severity)
        if faults:
            raise Failed("incorrect", *faults)
        self._previous = {n: y for n, y in actual.outputs.items() if y.nbytes <= _KEPT_BYTES}
        return trial

    def draw(self, plan: Plan) -> Inputs:
        self._draws += 1
        inputs = self._bench.draw(plan.shape, f"{plan.name}/{self._draws}")
        for change, positions in plan.changes:
            inputs = wider.apply(inputs, change, positions)
        return inputs

    def expect(
        self, plan: Plan, inputs: Inputs, *, timed: bool = False, by_judge: bool = False
    ) -> Call | None:
        """The reference's answer, unless these wider inputs lie outside its domain."""
        bench = self._bench
        try:
            expected = bench.expect(inputs, timed=timed, by_judge=by_judge)
        except Raised as refusal:
            if plan.kind != "wider" or refusal.out_of_memory:
                raise
            if "CUDA error" in refusal.message or "CUDA_ERROR" in refusal.message:
                bench.restart_reference()
            self._skip(plan, "the reference refuses these inputs")
            return None
        if plan.kind in ("stock", "wider") and not bench.problem.spec:
            surveys = {n: compare.survey(y, bench.device) for n, y in expected.outputs.items()}
            not_finite = sum(count for _, count in surveys.values())
            if plan.kind == "stock":
                self.checker.stock_scales = {name: size for name, (size, _) in surveys.items()}
                self._not_finite = not_finite
            elif not_finite > self._not_finite:
                self._skip(plan, "the reference is not finite there")
                return None
        return expected

    def _case(self, plan: Plan) -> Case:
        for case in self._verdict.cases:
            if (case.name, case.kind) == (plan.name, plan.kind):
                return case
        self._verdict.cases.append(Case(name=plan.name, kind=plan.kind, result="skipped"))
        return self._verdict.cases[-1]

    def _skip(self, plan: Plan, reason: str) -> None:
        if (case := self._case(plan)).result == "skipped":
            case.note = reason


def _severity(outputs: list[OutputErrors]) -> float:
    return max((output.l2_error or 0 for output in outputs), default=-1)
