"""An evaluation's room on the card."""

import contextlib
from collections.abc import Iterator

from kbench.judge.correctness import audit
from kbench.judge.job import Job, Room
from kbench.judge.prepared import PreparedProblem
from kbench.judge.sharing.card import Visit
from kbench.judge.timing import baseline


@contextlib.contextmanager
def admitted(job: Job, room: Room) -> Iterator[Visit]:
    def workers() -> int:
        return 1 if job.problems.has(job.setting(room)) else 2  # It shares the reference's.

    if not job.card.is_open:
        job.supply.restock(2)  # Their contexts start beside the judge's own.
    with job.card.admit(alone=room is not Room.SHARED, workers=workers) as visit:
        if room is not Room.SHARED:
            job.problems.clear()
            job.supply.clear()
        yield visit


def make_room(job: Job, problem: PreparedProblem) -> None:
    """A problem that needs most of the card also gets what is only kept in reserve."""
    if problem.footprint > job.card.memory.capacity:
        job.problems.clear()
        job.card.trim_cache()


def prepare_early(job: Job, problem: PreparedProblem, room: Room) -> None:
    """All that is subtracted or compared against, before any of the solution's code has run.

    After an eviction, this also shows whether another program was the cause.
    """
    job.stages.enter("reference")
    audit.prepare(problem)
    if job.options.mode == "full" and (room > Room.SHARED or not baseline.is_prepared(problem)):
        with problem.card.memory.hold(problem.footprint), baseline.card_alone(problem, ()):
            pass
