"""The story of one evaluation. `_run_stages` tells it, and `report.py` writes its verdict."""

import contextlib
from collections.abc import Iterator
from contextlib import ExitStack

import torch

from kbench.judge import admission, blame, loading, rehearsal, report
from kbench.judge.correctness import audit, precision
from kbench.judge.correctness.checks import Checks
from kbench.judge.diagnostics import choice as diagnostics
from kbench.judge.job import Job, Results, Room
from kbench.judge.profiling import profile, threads
from kbench.judge.sharing.turns import Evicted
from kbench.judge.timing import ahead, baseline, figures, measure
from kbench.judge.workers.builder import Builder
from kbench.judge.workers.worker import WorkerFault
from kbench.schema.feedback import Failed
from kbench.schema.verdict import Verdict

_FAULTS = (
    Failed,
    WorkerFault,
    Evicted,
    torch.OutOfMemoryError,
    torch.AcceleratorError,
    MemoryError,
)


def _run_stages(job: Job, found: Results, held: ExitStack) -> None:
    card, options, enter = job.card, job.options, job.stages.enter
    if job.request.failure:
        raise Failed("runtime_error", job.request.failure)
    found.builder = held.enter_context(Builder(job.supply.builder(), card.turns))
    found.code = code = found.builder.extract(job.request, card.card.capability)
    if options.mode == "compile":
        found.remarks += loading.compile_only(job, found, code, held)
        return
    quiet = card.unanswered == {job}  # Then the reference is prepared while the builds run.
    if not quiet:
        loading.await_builds(job, found.builder)
    found.visit = held.enter_context(admission.admitted(job, found.room))
    problem = held.enter_context(job.problems.use(job.setting(found.room)))
    next_worker = held.enter_context(problem.next_worker())
    if quiet or found.room is not Room.SHARED:
        admission.prepare_early(job, problem, found.room)

    enter("load")  # Whatever fails here needs no reference.
    loader = loading.load_solution(job, found, code, held.enter_context(next_worker()), held)
    found.remarks += loader.remarks(backward=job.request.backward)
    enter("reference")
    found.audit = audit.prepare(problem)
    admission.make_room(job, problem)
    rehearsal.run(job, problem, loader)
    enter("load")
    solution = held.enter_context(loading.constructed(problem, loader.worker))
    found.remarks += loading.unmatched_weights(solution)

    found.checks = checks = Checks(
        problem, solution, job.planned, job.seed, last_resort=found.room > Room.SHARED
    )
    checks.run(lambda case: enter("check", case))
    found.remarks += precision.check(checks, options.timeout)
    loader.keep_compiled_kernels()

    if options.mode == "full":
        enter("time")
        rounds = ahead.answer(checks)
        ticks = None if card.device.is_accelerator else loader.worker.process.thread_ticks()
        alone = held.enter_context(found.card_alone)
        busy = alone.enter_context(baseline.card_alone(problem, rounds))
        found.remarks += busy
        shapes = problem.problem.timed
        measured = [
            measure.measure(checks, shape, len(shapes) - n, rounds.get(shape.name, 0))
            for n, shape in enumerate(shapes)
        ]
        if ticks:
            found.remarks += threads.remarks(ticks, loader.worker.process.thread_ticks())
        enter("profile")
        found.ownership = profile.assess(checks, loader, found.builder, options.timeout)
        for m in measured:
            claims = checks.stock[m.shape.name]
            found.figures.append(figures.conclude(problem, solution, m, claims, options.baselines))
        if not busy:
            found.remarks += figures.late_company(problem, solution, found.figures)


@contextlib.contextmanager
def evaluate(job: Job) -> Iterator[Verdict]:
    """The workers are cleared away once the caller has passed the verdict on.

    Raises a `KbenchError` when the fault is not the solution's.
    """
    room = Room.SHARED
    while True:
        with ExitStack() as held:
            found = Results(room)
            try:
                _run_stages(job, found, held)
                job.stages.enter("done")
            except _FAULTS as fault:
                if (more := blame.more_room(job, found, fault)) is not None:
                    room = more
                    continue
                found.failure = blame.failure(job, found, fault)
            diagnostics.run(job, found)
            if (more := blame.more_room_for_tools(job, found)) is not None:
                room = more
                continue
            yield report.verdict(job, found)
            return


def audit_problem(job: Job) -> list[str]:
    """All that the problem cannot tell apart."""
    room = Room.ALONE
    while True:
        with admission.admitted(job, room) as visit, job.problems.use(job.setting(room)) as problem:
            found = Results(room, visit=visit)
            try:
                quick = audit.prepare(problem)
                with problem.admitted():
                    return quick + audit.Audit(problem).thorough()
            except _FAULTS as fault:
                if (more := blame.more_room(job, found, fault)) is None:
                    raise blame.not_the_solution(job, fault) from None
                room = more
