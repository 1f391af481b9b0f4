"""Have a solution's Triton kernels compiled ahead, by a worker that holds no room on the card.

It only fills the solution's own cache. So whatever goes wrong here costs nothing but time.
"""

import contextlib

from kbench import quotas
from kbench.judge.job import Job
from kbench.judge.prepared import PreparedProblem
from kbench.judge.workers.asides import TUNING_TIMEOUTS
from kbench.judge.workers.solution import SolutionLoader
from kbench.judge.workers.worker import Worker, WorkerFault
from kbench.protocol import messages as m

_WORTH_IT = 4  # Kernels to compile. For fewer, a second worker takes longer than it saves.
_KERNEL_S = 2  # What a large one takes.


def run(job: Job, problem: PreparedProblem, loader: SolutionLoader) -> None:
    checks = [c for c in job.planned if not (c.left_out or c.sizes)]
    shapes = list({check.shape.name: check.shape for check in checks}.values())
    fewest = _WORTH_IT + int(loader.worker.load_s / _KERNEL_S)  # It loads the problem again.
    worth_it = loader.triton_variants * len(shapes) >= fewest
    if loader.was_kept or not worth_it or not (card := job.card.device.properties()):
        return
    cores = quotas.compilers_cores()
    command = m.Rehearse(
        solution=loader.solution,
        forms=problem.forms(shapes),
        backward=problem.setting.backward,
        card=card,
        processes=min(len(cores), quotas.core_count(), m.MAX_COMPILERS),
    )
    with (
        job.stages.meanwhile("compile"),
        job.card.rehearsals.hold(),
        contextlib.suppress(WorkerFault),
        problem.setting.solution_worker(job.supply, purpose="rehearse") as worker,
    ):
        worker.process.pin(*cores)
        _rehearse(job, worker, command, loader.archive)
    loader.take_rehearsed()


def _rehearse(job: Job, worker: Worker, command: m.Rehearse, archive: int) -> None:
    told = -1

    def tell(progress: m.Compiled) -> None:
        nonlocal told
        if progress.done > told:
            told = progress.done
            job.stages.tell("compile", f"{progress.done} of {progress.total} Triton kernels")

    worker.handlers = {m.Compiled: tell}
    worker.budget_s = TUNING_TIMEOUTS * job.options.timeout
    with worker.turns.compiling(worker.process):
        worker.post(command, [archive])
        worker.collect(m.Done)
