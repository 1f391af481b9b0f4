"""Whether several threads of a solution took turns on its one core of the CPU."""

from kbench.sandbox.usage import ThreadTicks
from kbench.schema.feedback import warning
from kbench.schema.verdict import Feedback

_LEAST_TICKS = 3  # A thread that only wakes now and then can be charged a tick or two.
_LEAST_SHARE = 0.1  # Less slows the others by no more than the noise of a time on the CPU.


def remarks(before: ThreadTicks, after: ThreadTicks) -> list[Feedback]:
    """The readings are from both ends of the timing."""
    used = {thread: ticks - before.get(thread, 0) for thread, ticks in after.items()}
    least = max(_LEAST_TICKS, _LEAST_SHARE * sum(used.values()))
    busy = [process for (process, _), ticks in used.items() if ticks >= least]
    if len(busy) < 2:
        return []
    kind = "processes" if len(set(busy)) == len(busy) else "threads"
    message = f"While it was timed, {len(busy)} {kind} of the solution shared its one core."
    hint = "Use one thread and one process: a solution gets no more cores than the reference."
    return [warning("shared_core", message, hint)]
