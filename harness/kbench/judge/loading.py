"""From a solution's source to its model in a worker."""

import base64
import contextlib
import re
from collections.abc import Iterator
from contextlib import ExitStack

from kbench.judge import blame, report
from kbench.judge.job import Job, Results, Room
from kbench.judge.prepared import PreparedProblem
from kbench.judge.workers.asides import Asides
from kbench.judge.workers.builder import Builder
from kbench.judge.workers.model import RemoteModel
from kbench.judge.workers.solution import SolutionLoader
from kbench.judge.workers.worker import Raised, Worker
from kbench.protocol import messages as m
from kbench.schema.feedback import Failed, note, warning
from kbench.schema.solution import Solution
from kbench.schema.verdict import Feedback

_SMALL_SHARE = 0.1  # Of the card. A larger problem's reference would need too much room twice.


def await_builds(job: Job, builder: Builder) -> None:
    if builder.building:
        with job.stages.meanwhile("build"):
            builder.await_foretold()


def loader_for(job: Job, solution: Solution, worker: Worker) -> SolutionLoader:
    use = job.request.problem.fingerprint, job.options.cast, job.request.backward
    return SolutionLoader(worker, solution, f"{job.card.card.name}{report.versions()}{use}")


def load_solution(
    job: Job, found: Results, solution: Solution, worker: Worker, held: ExitStack
) -> SolutionLoader:
    assert found.builder
    await_builds(job, found.builder)
    loader = held.enter_context(loader_for(job, solution, worker))
    found.worker = worker
    timeout, search_s = job.options.timeout, 0
    if job.options.mode != "compile":
        asides = Asides(worker, job.card, timeout, job.stages.meanwhile)
        search_s = asides.search_s(shapes=len({check.shape.name for check in job.planned}))
    loader.load(found.builder, timeout, lambda: job.stages.meanwhile("build"), search_s=search_s)
    return loader


def compile_only(job: Job, found: Results, solution: Solution, held: ExitStack) -> list[Feedback]:
    assert found.builder
    job.stages.enter("build")
    worker = held.enter_context(
        job.setting(Room.SHARED).solution_worker(job.supply, purpose="compile")
    )
    try:
        loader = load_solution(job, found, solution, worker, held)
        loader.worker.ask(m.Construct(init=job.request.problem.timed[0].init), m.Constructed)
    except Raised as fault:
        if not found.worker or not (
            found.builder.builds.built_not_loaded or blame.needs_a_card(fault)
        ):
            raise
    found.builder.await_foretold(record=True)
    if errors := found.builder.builds.errors:
        raise Failed("compile_error", *errors)
    message = "Triton compiles a kernel when it is first launched, so none was compiled."
    return [note("not_compiled", message)] if re.search(r"@triton\.jit", solution.text) else []


@contextlib.contextmanager
def constructed(problem: PreparedProblem, worker: Worker) -> Iterator[RemoteModel]:
    """The solution's model with the reference's weights, and room on the card for both."""
    with ExitStack() as held:
        held.enter_context(problem.admitted())
        if problem.footprint < _SMALL_SHARE * problem.card.total_bytes:
            held.enter_context(problem.reference.without_long_waits())
        weights = problem.reference.weights(problem.problem.timed[0].init)
        afresh = problem.reference.changes_globals()
        if afresh or problem.sequence_length:  # Its state must follow this solution's calls alone.
            held.enter_context(problem.reference.held())
        if afresh:
            problem.reference.restart(weights)
        model = RemoteModel(worker, problem.card, low_memory=problem.setting.low_memory)
        held.enter_context(worker)
        held.callback(model.forget)
        if binary := problem.card.device.binary():
            worker.ask(m.LoadKernels(binary=base64.b64encode(binary).decode()))
        model.construct(weights)
        yield model


def unmatched_weights(solution: RemoteModel) -> list[Feedback]:
    names = [name for name in solution.unmatched if not re.search("running_(mean|var)$", name)]
    message = f"ModelNew has no place for these weights of the reference: {', '.join(names[:8])}."
    hint = "Keep the reference's parameters, with their names and shapes."
    return [warning("unmatched_weights", message, hint)] if names else []
