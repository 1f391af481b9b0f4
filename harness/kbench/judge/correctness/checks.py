"""Run the planned checks, and keep the record of each."""

import contextlib
import functools
import time
from collections.abc import Callable
from dataclasses import replace

import torch

from kbench.errors import ProblemError
from kbench.judge.correctness import writes
from kbench.judge.correctness.randomness import Randomness
from kbench.judge.correctness.rules import Rules, own_limits
from kbench.judge.correctness.workloads import Workloads
from kbench.judge.feedback.diagnosis import Diagnosis
from kbench.judge.plan import RESCALINGS, SIGNS, STRETCHES, Check, Trial
from kbench.judge.prepared import PreparedProblem
from kbench.judge.reruns import Reruns
from kbench.judge.workers.calls import Call, Inputs
from kbench.judge.workers.model import RemoteModel
from kbench.judge.workers.worker import Raised, TimedOut, WorkerFault
from kbench.numerics.compare import Errors
from kbench.numerics.decision import Decision, Output, Results, decide
from kbench.numerics.rule import Rule
from kbench.protocol.messages import Vary
from kbench.schema.feedback import Failed, warning
from kbench.schema.problem import Shape
from kbench.schema.verdict import Case, Draws, Feedback, OutputErrors

# The last gives the memory saved for the backward pass. The first also allocates what stays, such
# as cuBLAS's workspace, and the second has guard bands.
_BACKWARD_DRAWS = 3
_REST_S = 10  # For the other workloads, once one has failed.
_WIDER_CALLS_WITH_STATE = 3
MAX_TRIED_ALONE = 8
MAX_REDRAWS = 3
_ROOMY_SHARE = 0.25  # Of the card. With a larger footprint, a rerun needs room made.


class Checks:
    def __init__(
        self,
        problem: PreparedProblem,
        solution: RemoteModel,
        planned: list[Check],
        seed: str,
        *,
        last_resort: bool,
    ) -> None:
        self.problem, self.solution, self.planned, self.seed = problem, solution, planned, seed
        self.last_resort = last_resort  # It has the card to itself already.
        self.cases: list[Case] = []
        self.remarks: list[Feedback] = []
        self.workloads = Workloads(problem.problem)
        self.rules = Rules(problem.setting, problem.card.device)
        self.randomness = Randomness(problem, solution)
        self.stock_passed: bool | None = None
        self.failed_draws: Draws | None = None
        self.failed_on: tuple[Check, Inputs] | None = None
        self.wrong: tuple[Trial, list[Output]] | None = None  # If it failed by its values.
        self.last_shape: Shape | None = None
        # By the shape's name:
        self.signed: dict[str, Check] = {}  # The check with mixed signs that the reference takes.
        self.stock: dict[str, tuple[Call, Call]] = {}  # Both sides' claims.
        self.call_bytes: dict[str, int] = {}  # Of all the tensors that go in and come out.
        self._widenable: dict[str, tuple[tuple[int, ...], bool]] = {}  # With `has_range`.
        self._reruns = Reruns(problem, last_resort=last_resort)
        self._diagnosis = Diagnosis(problem, self._reruns, solution)
        self._reference, self._policy = problem.reference, problem.setting.policy
        self._draws, self._lending = 0, contextlib.ExitStack()
        self._ahead: dict[str, list[tuple[Inputs, Call]]] = {}
        self._earlier: list[Inputs] = []  # For a model with state: the inputs since its start.
        self._guards_work, self._decided = self._policy.thorough, False
        solution.observer = self._diagnosis.remember
        solution.keeps_state = bool(problem.sequence_length)

    def run(self, announce: Callable[[str], None]) -> None:
        """All that are decided by comparing one call's results, apart from the timed ones."""
        due = [c for c in self.planned if not c.left_out and c.kind in ("stock", "listed")]
        due += [check for check in self.planned if not check.left_out and check.widening]
        for place, check in enumerate(due):
            announce(check.name)
            try:
                (self._widen if check.widening else self._run)(check)
            except (Failed, Raised) as fault:
                if check.kind == "stock":
                    self.stock_passed = False if isinstance(fault, Failed) else None
                if self._policy.foreign and self.failed_on:
                    self._try_the_rest([c for c in due[place + 1 :] if not c.widening])
                raise
            if place + 1 == len(self.problem.problem.timed):
                self.stock_passed = True

    def attempt(
        self,
        check: Check,
        *,
        timed: bool = False,
        by_judge: bool = False,
        guarded: bool = False,
        live: bool = False,
    ) -> Trial | None:
        """Check one new draw. None if the reference is not defined there. Of a timed call, the
        reference's time counts only if it is `live`: else it may have answered ahead."""
        if timed and not live and (ahead := self._ahead.get(check.key)):
            (inputs, expected), self.last_shape = ahead.pop(), check.shape
        elif question := self._question(check, timed=timed, by_judge=by_judge, live=live):
            inputs, expected = question
        else:
            return None
        case = self.case(check)
        expected.any_type = self._policy.any_type
        if self._policy.foreign and check.kind != "timed":  # Workloads differ much in size.
            self.problem.note_size(inputs, expected)
        try:
            actual = self.solution.call(
                inputs, expected, timed=timed, by_judge=by_judge, guarded=guarded
            )
            trial = Trial(check, inputs, self._earlier.copy(), expected, actual)
            with contextlib.ExitStack() as self._lending:
                self._judge(trial, case)
        except (Failed, WorkerFault) as fault:
            if isinstance(fault, Failed) or fault.worker is self.solution.worker:
                self._record_failure(check, inputs, fault)
            raise
        if case.result == "passed":
            self.workloads.passed(check)
        if self.problem.sequence_length:
            self._earlier.append(inputs)
        return trial

    def answer_ahead(self, check: Check, count: int) -> None:
        """For so many timed calls. The reference's own times say nothing, and are dropped."""
        questions = filter(None, (self._question(check) for _ in range(count)))
        self._ahead[check.key] = [
            (inputs, replace(call, stopwatch_us=[], reading=None)) for inputs, call in questions
        ]
        self.last_shape = None  # The solution has not met it lately.

    def _question(
        self, check: Check, *, timed: bool = False, by_judge: bool = False, live: bool = False
    ) -> tuple[Inputs, Call] | None:
        """New inputs and the reference's answer, unless wider ones lie outside its domain."""
        inputs = self.draw(check)
        if check.widening in STRETCHES and not inputs.stretched:
            self.skip(check, "no input is drawn in a way that has such an end")
            return None
        inputs = self.problem.for_timing(inputs, check.shape) if timed else inputs
        try:
            expected = self._reference.call(
                inputs, timed=timed, by_judge=by_judge and live, brisk=timed and not live
            )
        except Raised as refusal:
            if check.kind != "wider" or refusal.out_of_memory:
                raise
            reason = "the reference refuses these inputs"
        else:
            if not (reason := self.rules.why_undefined(check, expected.results(expected, inputs))):
                return inputs, expected
        self.skip(check, reason)
        self.start_anew()
        return None

    def draw(self, check: Check, *, forward_only: bool = False) -> Inputs:
        """New inputs. Afterwards both sides are in the same state, and have room for a call."""
        self._draws += 1
        label = f"{check.name}/{self._draws}"
        inputs = self.problem.draw(
            check.shape, self.seed, label, check.changes, forward_only=forward_only
        )
        self._widenable.setdefault(check.shape.name, (inputs.widenable, inputs.has_range))
        if length := self.problem.sequence_length:
            if len(self._earlier) >= length or check.shape != self.last_shape:
                self.start_anew()
            with self._reference.held() as model:
                if model.calls != len(self._earlier):  # A rerun has used it.
                    model.reset()
                    for earlier in self._earlier:
                        self._reference.call(earlier)
        self.last_shape = check.shape
        return inputs

    def start_anew(self) -> None:
        if self.problem.sequence_length:
            self._earlier = []
            if self.solution.calls:
                self.solution.reset()
            with self._reference.held() as model:
                model.reset()

    def case(self, check: Check) -> Case:
        for case in self.cases:
            if (case.name, case.kind) == (check.name, check.kind):
                return case
        self.cases.append(Case(name=check.name, kind=check.kind, result="skipped"))
        return self.cases[-1]

    def skip(self, check: Check, reason: str) -> None:
        if (case := self.case(check)).result == "skipped":
            case.note = reason

    def _run(self, check: Check) -> None:
        length = self.problem.sequence_length
        calls = min(length, _WIDER_CALLS_WITH_STATE) or 1
        if check.kind == "stock":
            backward = _BACKWARD_DRAWS if self.problem.setting.backward else 0
            calls = max(self._policy.draws, backward, length)
        self.start_anew()
        for number in range(calls + MAX_REDRAWS):
            if number >= calls and (check.kind == "wider" or self.case(check).result == "passed"):
                return
            # The first call of all may compile or tune, which guard bands must not take part in.
            guarded = self._guards_work and self.solution.calls > 0
            guarded &= check.kind == "listed" or (check.kind, number) == ("stock", 1)
            try:
                trial = self.attempt(check, guarded=guarded)
            except Raised as fault:
                if not guarded or fault.worker is not self.solution.worker or fault.worker.broken:
                    raise
                self._guards_work = False  # The fault may be theirs.
                self.case(check).note = "the solution cannot run with guard bands"
                self.workloads.reset(check)
                return self._run(check)
            if trial is None:
                return
            if check.kind == "stock" and not guarded:
                self.stock[check.shape.name] = (_claims(trial.expected), _claims(trial.actual))
                self.call_bytes[check.shape.name] = trial.inputs.bytes + trial.expected.bytes
            del trial
        if self.case(check).result != "passed":
            raise ProblemError(
                f"On every draw of {check}, rounding alone changes the reference's answer by more "
                "than a tenth, so no other implementation can be checked against it. Is it random "
                "or chaotic? If several answers are right, give it a checker."
            )

    def _widen(self, check: Check) -> None:
        """Rescalings and stretches build on the mixed signs that the reference has taken."""
        assert check.widening
        name, widening = check.shape.name, check.widening
        signs = self.signed[name].changes if name in self.signed else ()
        positions, has_range = self._widenable[name]
        if widening in STRETCHES:
            self._stretch(check, signs[0][1] if signs else (), has_range=has_range)
        elif widening == "running statistics" and not self._keeps_statistics(check):
            self.skip(check, "the reference keeps none")
        elif widening not in (SIGNS, *RESCALINGS):
            self._run(replace(check, changes=((widening, ()),)))
        elif not positions:
            self.skip(check, "no input is drawn in a way that can be widened")
        elif widening == SIGNS:
            self._mix_signs(check, positions)
        else:
            self._run(replace(check, changes=(*signs, (widening, positions))))

    def _stretch(self, check: Check, unbounded: tuple[int, ...], *, has_range: bool) -> None:
        """The boldest form that the reference takes. Gates above 1 may make it diverge, where
        gates near 1 do not."""
        assert check.widening
        for positions in dict.fromkeys([unbounded, () if has_range else unbounded]):
            for stretch in (check.widening, STRETCHES[check.widening]):
                if self.case(check).result == "skipped":
                    self._run(replace(check, changes=((stretch, positions),)))

    def _keeps_statistics(self, check: Check) -> bool:
        return self._reference.weights(check.shape.init).described.has_statistics

    def _mix_signs(self, check: Check, positions: tuple[int, ...]) -> None:
        tries = [replace(check, changes=((SIGNS, positions),))]
        self._run(tries[0])
        if self.case(check).result == "skipped" and 1 < len(positions) <= MAX_TRIED_ALONE:
            for n in positions:  # Perhaps only some inputs, such as a variance, must be positive.
                alone = check.name.replace(SIGNS, f"{SIGNS} in input {n}", 1)
                tries.append(replace(check, name=alone, changes=((SIGNS, (n,)),)))
                self._run(tries[-1])
        if passed := [tried for tried in tries if self.case(tried).result == "passed"]:
            self.signed[check.shape.name] = passed[-1]

    def _try_the_rest(self, rest: list[Check]) -> None:
        """The status is decided. This only fills in the rows of the other workloads."""
        worker, self._decided = self.solution.worker, True
        deadline, worker.budget_s = time.monotonic() + _REST_S, min(worker.budget_s, _REST_S)
        for check in rest:
            if worker.broken or time.monotonic() > deadline:
                return
            try:
                self.attempt(check)
            except (Failed, Raised):
                continue
            except (WorkerFault, ProblemError, torch.OutOfMemoryError):
                return

    def _judge(self, trial: Trial, case: Case) -> None:
        check, expected, actual = trial.check, trial.expected, trial.actual
        faults, complaint = writes.faults(trial, self._policy), None
        checker = functools.partial(self._reference.complaint, trial.inputs, expected)
        if trial.inputs.weights.described.has_checker and expected.outputs:
            try:
                complaint = checker(actual)
            except Raised as refusal:
                if check.kind != "wider" or refusal.out_of_memory:
                    raise
                return self.skip(check, "the problem's checker refuses the reference there")
        rule = self.rules.of(check, trial.inputs, expected, complaint, checker)
        decision = None if faults else self.randomness.decide(trial, rule)
        decision = decision or self._decide(trial, rule, rerun=self._policy.thorough and not faults)
        self.workloads.compared(trial)
        if decision.inconclusive:
            return self.skip(check, "the reference is ill conditioned there")
        wrong = decision.wrong
        faults[:0] = [
            self._diagnosis.wrong_values(trial, y, brief=self._decided) for y in wrong[:3]
        ]
        if wrong and self._policy.thorough:
            faults[0].hint += self.workloads.other_rules(trial, wrong)
        note = "" if case.result == "skipped" and check.widening else case.note
        if check.has(*STRETCHES.values()):
            note = "runs alone, since the reference is not defined for whole rows"
        case.result = "failed" if faults else "passed"
        case.note = "; ".join(dict.fromkeys(decision.notes))[:500] or note
        reports = [output.report() for output in decision.outputs]
        case.outputs = reports if faults else max(reports, case.outputs, key=_severity)
        if faults:
            self.wrong = (trial, wrong)
            raise Failed("incorrect", *faults)
        if check.kind == "stock" and not all(
            y.within_limit or y.by_distribution for y in decision.outputs
        ):
            self._warn_of_own_limits(trial, rule)
        self.rules.learn(check, decision)

    def _decide(self, trial: Trial, rule: Rule, *, rerun: bool) -> Decision:
        sides = writes.compared(trial, self._policy)
        if not rerun:
            return decide(*sides, rule)
        make_room = functools.cache(self._make_room)
        variants = self._reruns.on(trial.inputs, trial.expected, trial.earlier)

        def usual() -> dict[str, Errors]:
            make_room()
            return self._reruns.usual_errors(trial.check)

        def again(variant: Vary, *tensors: torch.Tensor) -> Results:
            self._lending.enter_context(self.problem.card.lent())  # Reruns may take seconds.
            make_room()
            return variants(variant, *tensors)

        return decide(*sides, replace(rule, usual=usual), again)

    def _warn_of_own_limits(self, trial: Trial, rule: Rule) -> None:
        origin = self.problem.problem.origin
        if self._decided or (origin and (origin.ambiguous or not self._policy.thorough)):
            return
        if all(remark.code != "beyond_limits" for remark in self.remarks):
            decision = self._decide(trial, own_limits(rule), rerun=self._policy.thorough)
            for output in decision.wrong[:1]:
                message = (
                    f"`{output.name}` meets the problem's own rule, but not kbench's limits: "
                    f"{self._diagnosis.extent(output)}."
                )
                self.remarks.append(warning("beyond_limits", message))

    def _record_failure(self, check: Check, inputs: Inputs, fault: Failed | WorkerFault) -> None:
        if isinstance(fault, Failed):
            cause, message = fault.feedback[0].code, fault.feedback[0].message
        else:
            fault.case = str(check)
            cause, message = "timeout" if isinstance(fault, TimedOut) else "exception", str(fault)
        self.workloads.failed(check, cause, message)
        self.case(check).result = "failed"
        if not self._decided:
            self.failed_on = (check, inputs)
            labels = [drawn.label for drawn in (*self._earlier, inputs)]
            self.failed_draws = Draws(
                shape=check.drawn_from or check.shape.name,
                sizes=check.sizes,
                labels=labels,
                changes=[*check.changes],
                dropout=inputs.weights.dropout,
                random=self.problem.randomness is not None,
            )

    def _make_room(self) -> None:
        if self.problem.footprint > _ROOMY_SHARE * self.problem.card.total_bytes:
            self.solution.release()
            self.problem.tidy(always=True)


def _claims(call: Call) -> Call:
    """The call without its tensors' memory."""
    nothing = torch.empty(0)
    gradients, changed = (
        dict.fromkeys(call.gradients, nothing),
        dict.fromkeys(call.changed, nothing),
    )
    return replace(call, outputs={}, gradients=gradients, changed=changed)


def _severity(outputs: list[OutputErrors]) -> float:
    return max((output.l2_error or 0 for output in outputs), default=-1)
