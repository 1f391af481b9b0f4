"""The cases that a solution must get right, and the record of each."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch

from kbench.errors import ProblemError
from kbench.judge.correctness import compare, stated
from kbench.judge.correctness.calibration import Calibration
from kbench.judge.correctness.comparison import Comparer, Comparison, Output
from kbench.judge.correctness.plans import RESCALINGS, SIGNS, Plan, Trial
from kbench.judge.correctness.workloads import Workloads
from kbench.judge.feedback.diagnosis import Diagnosis
from kbench.judge.prepared import PreparedProblem
from kbench.judge.workers.calls import Call, Inputs, after_the_call
from kbench.judge.workers.model import RemoteModel
from kbench.judge.workers.worker import Raised, TimedOut, WorkerFault
from kbench.schema.feedback import Failed, note, warning
from kbench.schema.problem import Shape
from kbench.schema.verdict import Case, Draws, Feedback, OutputErrors

# The second draw meets the memory that the first freed.
_STOCK_DRAWS = {"kbench": 2, "kernelbench": 5, "flashinfer": 3, "sol-execbench": 10, "gpumode": 2}
# The last gives the memory saved for the backward pass. The first also allocates what stays, such
# as cuBLAS's workspace, and the second has guard bands.
_BACKWARD_DRAWS = 3
_REST_S = 10  # For the other workloads, once one has failed.
_WIDER_CALLS_WITH_STATE = 3
MAX_TRIED_ALONE = 8
MAX_REDRAWS = 3
_ROOMY_SHARE = 0.25  # Of the card. With a larger footprint, a second hearing needs room made.


class Checks:
    def __init__(
        self, problem: PreparedProblem, solution: RemoteModel, seed: str, *, last_resort: bool
    ) -> None:
        self.problem, self.solution, self.seed = problem, solution, seed
        self.last_resort = last_resort  # It has the card to itself already.
        self.cases: list[Case] = []
        self.remarks: list[Feedback] = []
        self.workloads, self._origin = Workloads(problem.problem), problem.problem.origin
        self.stock_passed: bool | None = None
        self.failed_draws: Draws | None = None
        self.signed: Plan | None = None  # The case with mixed signs, if the reference takes it.
        self.stock: dict[str, tuple[Call, Call]] = {}  # For each shape: both sides' claims.
        self.failed_on: tuple[Plan, Inputs] | None = None
        self.wrong: tuple[Trial, list[Output]] | None = None  # If it failed by its values.
        calibration = Calibration(problem, last_resort=last_resort)
        self.comparer, self._diagnosis = (
            Comparer(problem, calibration),
            Diagnosis(problem, calibration, solution),
        )
        self._reference, self._rules = problem.reference, problem.setting.rules
        self._draws, self._not_finite = 0, 0
        self._widenable: tuple[int, ...] | None = None
        self._earlier: list[Inputs] = []  # For a model with state: the inputs since its start.
        self._sequence: Shape | None = None
        self._guards_work, self._decided = True, False
        solution.keeps_state = bool(problem.sequence_length)

    def run(self, announce: Callable[[str], None], *, stock_only: bool) -> None:
        try:
            self._run(announce, stock_only=stock_only)
        except (Failed, Raised):
            if self._origin and any(case.result == "failed" for case in self.cases):
                self._try_the_rest(stock_only=stock_only)
            raise

    def _try_the_rest(self, *, stock_only: bool) -> None:
        """The status is decided. This only fills in the rows of the other workloads."""
        problem, worker, self._decided = self.problem.problem, self.solution.worker, True
        plans = [Plan(shape.name, "stock", shape) for shape in problem.timed]
        plans += [Plan(s.name, "listed", s) for s in problem.settings.check if not stock_only]
        deadline, worker.budget_s = time.monotonic() + _REST_S, min(worker.budget_s, _REST_S)
        for plan in plans[len(self.cases) :]:
            if worker.broken or time.monotonic() > deadline:
                return
            try:
                self.attempt(plan)
            except (Failed, Raised):
                continue
            except (WorkerFault, ProblemError, torch.OutOfMemoryError):
                return

    def _run(self, announce: Callable[[str], None], *, stock_only: bool) -> None:
        problem, device = self.problem.problem, self.problem.card.device.name
        draws = max(_STOCK_DRAWS[self._rules], _BACKWARD_DRAWS * self.problem.setting.backward)
        for shape in problem.timed:
            announce((plan := Plan(shape.label(device), "stock", shape)).name)
            try:
                self._check(plan, max(draws, self.problem.sequence_length))
            except Failed:
                self.stock_passed = False
                raise
        self.stock_passed = True
        if stock_only or self._rules == "kernelbench":
            self.remarks.append(note("stock_only", "Only the problem's own inputs were checked."))
            return
        listed = (Plan(shape.label(device), "listed", shape) for shape in problem.settings.check)
        wider = self._rules == "kbench" and not problem.lists_cases
        for plan in self._wider_plans(problem.timed[0]) if wider else listed:
            announce(plan.name)
            self._check(plan, min(self.problem.sequence_length, _WIDER_CALLS_WITH_STATE) or 1)

    def attempt(
        self, plan: Plan, *, timed: bool = False, by_judge: bool = False, guarded: bool = False
    ) -> Trial | None:
        """Check one new draw. None if the reference is not defined there."""
        inputs = self.draw(plan)
        inputs = self.problem.for_timing(inputs, plan.shape) if timed else inputs
        expected = self._expect(plan, inputs, timed=timed, by_judge=by_judge)
        if expected is None:
            self.start_anew()
            return None
        case = self.case(plan)
        expected.any_type = self._is_gpumode  # Its checkers decide that too.
        if self._origin and plan.kind != "timed":  # Workloads differ much in size.
            self.problem.note_size(inputs, expected)
        try:
            actual = self.solution.call(
                inputs, expected, timed=timed, by_judge=by_judge, guarded=guarded
            )
            trial = Trial(plan, inputs, self._earlier.copy(), expected, actual)
            self._judge(trial, case)
        except (Failed, WorkerFault) as fault:
            if isinstance(fault, WorkerFault):
                if fault.worker is not self.solution.worker:
                    raise
                fault.case = str(plan)
                cause = "timeout" if isinstance(fault, TimedOut) else "exception"
                self.workloads.failed(plan.shape.name, cause, str(fault))
            else:
                first = fault.feedback[0]
                self.workloads.failed(plan.shape.name, first.code, first.message)
            case.result = "failed"
            if not self._decided:
                self.failed_on = (plan, inputs)
                labels = [drawn.label for drawn in (*self._earlier, inputs)]
                self.failed_draws = Draws(
                    shape=plan.shape.name, labels=labels, changes=[*plan.changes]
                )
            raise
        if case.result == "passed":
            self.workloads.passed(plan.shape.name)
        if self.problem.sequence_length:
            self._earlier.append(inputs)
        return trial

    @property
    def _is_gpumode(self) -> bool:
        return bool(self._origin and self._origin.format == "gpumode")

    def draw(self, plan: Plan, *, forward_only: bool = False) -> Inputs:
        """New inputs. Afterwards both sides are in the same state, and have room for a call."""
        self._draws += 1
        label = f"{plan.name}/{self._draws}"
        inputs = self.problem.draw(
            plan.shape, self.seed, label, plan.changes, forward_only=forward_only
        )
        self._widenable = inputs.widenable if self._widenable is None else self._widenable
        if length := self.problem.sequence_length:
            if len(self._earlier) >= length or plan.shape is not self._sequence:
                self.start_anew()
            self._sequence = plan.shape
            with self._reference.held() as model:
                if model.calls != len(self._earlier):  # A second hearing has used it.
                    model.reset()
                    for earlier in self._earlier:
                        self._reference.call(earlier)
        return inputs

    def start_anew(self) -> None:
        if self.problem.sequence_length:
            self._earlier = []
            if self.solution.calls:
                self.solution.reset()
            with self._reference.held() as model:
                model.reset()

    def case(self, plan: Plan) -> Case:
        for case in self.cases:
            if (case.name, case.kind) == (plan.name, plan.kind):
                return case
        self.cases.append(Case(name=plan.name, kind=plan.kind, result="skipped"))
        return self.cases[-1]

    def _check(self, plan: Plan, calls: int) -> None:
        self.start_anew()
        for number in range(calls + MAX_REDRAWS):
            if number >= calls and (plan.kind == "wider" or self.case(plan).result == "passed"):
                return
            # The first call of all may compile or tune, which guard bands must not take part in.
            guarded = self._guards_work and self._rules == "kbench" and self.solution.calls > 0
            guarded &= plan.kind == "listed" or (plan.kind, number) == ("stock", 1)
            try:
                trial = self.attempt(plan, guarded=guarded)
            except Raised as fault:
                if not guarded or fault.worker is not self.solution.worker or fault.worker.broken:
                    raise
                self._guards_work = False  # The fault may be theirs.
                self.case(plan).note = "the solution cannot run with guard bands"
                self.workloads.reset(plan.shape.name)
                return self._check(plan, calls)
            if trial is None:
                return
            if plan.kind == "stock" and not guarded:
                self.stock[plan.shape.name] = (_claims(trial.expected), _claims(trial.actual))
            del trial
        if self.case(plan).result != "passed":
            raise ProblemError(f"The reference is ill conditioned on every draw of {plan}.")

    def _wider_plans(self, shape: Shape) -> Iterator[Plan]:
        """Each plan is attempted before the next is asked for."""
        if not (positions := self._widenable):
            return
        plans = [Plan(SIGNS, "wider", shape, ((SIGNS, positions),))]
        yield plans[0]
        if self.case(plans[0]).result == "skipped" and 1 < len(positions) <= MAX_TRIED_ALONE:
            # Perhaps only some inputs, such as a variance, must stay positive.
            plans = [
                Plan(f"{SIGNS} in input {n}", "wider", shape, ((SIGNS, (n,)),)) for n in positions
            ]
            yield from plans
        self.signed = next((p for p in plans[::-1] if self.case(p).result == "passed"), None)
        base = self.signed.changes if self.signed else ()
        for change in RESCALINGS:
            yield Plan(change, "wider", shape, (*base, (change, positions)))

    def _expect(self, plan: Plan, inputs: Inputs, *, timed: bool, by_judge: bool) -> Call | None:
        """The reference's answer, unless these wider inputs lie outside its domain."""
        try:
            expected = self._reference.call(inputs, timed=timed, by_judge=by_judge)
        except Raised as refusal:
            if plan.kind != "wider" or refusal.out_of_memory:
                raise
            self._skip(plan, "the reference refuses these inputs")
            return None
        if plan.kind in ("stock", "wider") and not self.problem.problem.lists_cases:
            device, results = self.problem.card.device.name, expected.results(expected, inputs)
            surveys = {name: compare.survey(y, device) for name, y in results.items()}
            not_finite = sum(count for _, count in surveys.values())
            if plan.kind == "stock":
                self.comparer.stock_scales = {name: size for name, (size, _) in surveys.items()}
                self._not_finite = not_finite
            elif not_finite > self._not_finite:
                self._skip(plan, "the reference is not finite there")
                return None
        return expected

    def _judge(self, trial: Trial, case: Case) -> None:
        faults, names = self._side_effects(trial)
        names += _zeros_for_none(trial)
        complaints = stated.complaints(self.problem, trial, names)
        for name, y in trial.expected.outputs.items() if trial.expected.any_type else ():
            trial.actual.outputs[name] = trial.actual.outputs[name].to(y.dtype)
        comparison = self.comparer.measure(trial, names)
        self.workloads.compared(trial)
        if trial.plan.kind == "wider":  # The problem's rule was made for its own inputs.
            complaints = {name: None for name, words in complaints.items() if words is None}
        decided = [output for output in comparison.outputs if output.name in complaints]
        comparison.outputs = [o for o in comparison.outputs if o.name not in complaints]
        if comparison.wrong and not faults:
            self._make_room()
            self.comparer.reconsider(trial, comparison)
        if comparison.ill_conditioned:
            return self._skip(trial.plan, "the reference is ill conditioned there")
        wrong = [(o, complaints[o.name]) for o in decided if complaints[o.name]]
        wrong += [(output, None) for output in comparison.wrong]
        faults[:0] = [
            self._diagnosis.wrong_values(trial, *found, brief=self._decided) for found in wrong[:3]
        ]
        if wrong and self._rules == "kbench":
            faults[0].hint += self.workloads.other_rules(trial, [output for output, _ in wrong])
        if not faults and trial.plan.kind == "stock" and not self._decided:
            self._warn_of_own_limits(trial, Comparison(decided))
        case.result = "failed" if faults else "passed"
        case.note = "; ".join(dict.fromkeys(comparison.notes))[:500] or case.note
        reports = [output.report() for output in (*decided, *comparison.outputs)]
        case.outputs = reports if faults else max(reports, case.outputs, key=_severity)
        if faults:
            self.wrong = (trial, [output for output, _ in wrong])
            raise Failed("incorrect", *faults)
        self._diagnosis.remember(trial.actual)

    def _side_effects(self, trial: Trial) -> tuple[list[Feedback], list[str]]:
        """What the solution wrongly wrote or left unwritten, and the results to compare."""
        expected, actual = trial.expected, trial.actual
        names = [*expected.outputs, *actual.gradients]
        if not self._origin:  # Other harnesses' problems name all their outputs.
            names += [after_the_call(n) for n in expected.changed if n in actual.changed]
        if self._rules != "kbench":
            return [], names
        if self._is_gpumode:  # A solution is given its `data` to keep.
            return self._diagnosis.stray_writes(trial), names
        # An input that the reference only uses as scratch and returns need not be written.
        scratch = {expected.leaves[name].input for name in expected.outputs}
        scratch = set() if self.problem.problem.lists_cases else scratch
        scratch = set(expected.changed) if self._origin else scratch
        unwritten = expected.changed.keys() - actual.changed.keys() - scratch
        # Nor is it a fault to return an input's gradient in that input's memory.
        reused = {actual.leaves[name].input for name in actual.gradients}
        spoiled = actual.changed.keys() - expected.changed.keys() - reused
        faults = self._diagnosis.stray_writes(trial)
        faults += [self._diagnosis.unwritten_input(trial, n) for n in sorted(unwritten)]
        return faults + [self._diagnosis.changed_input(trial, n) for n in sorted(spoiled)], names

    def _warn_of_own_limits(self, trial: Trial, comparison: Comparison) -> None:
        if self._origin and (self._origin.ambiguous or self._rules != "kbench"):
            return
        if comparison.wrong and all(remark.code != "beyond_limits" for remark in self.remarks):
            with contextlib.suppress(ProblemError):
                self.comparer.reconsider(trial, comparison)
                for output in comparison.wrong[:1]:
                    message = (
                        f"`{output.name}` meets the problem's own rule, but not kbench's limits: "
                        f"{self._diagnosis.extent(output)}."
                    )
                    self.remarks.append(warning("beyond_limits", message))

    def _make_room(self) -> None:
        if self.problem.footprint > _ROOMY_SHARE * self.problem.card.total_bytes:
            self.solution.release()
            self.problem.tidy(always=True)

    def _skip(self, plan: Plan, reason: str) -> None:
        if (case := self.case(plan)).result == "skipped":
            case.note = reason


def _zeros_for_none(trial: Trial) -> list[str]:
    """Fills in the missing gradients that need comparing: the reference's may be mere rounding."""
    given, wanted = trial.actual.gradients, trial.expected.gradients
    names = [name for name, y in wanted.items() if name not in given and y.count_nonzero()]
    given.update({name: torch.zeros_like(wanted[name]) for name in names})
    return names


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
