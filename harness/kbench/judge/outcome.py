"""Whose fault a failure is, and the verdict's last words."""

import torch

from kbench.errors import HarnessError, KbenchError, MachineError, ProblemError
from kbench.judge import faults
from kbench.judge.bench import is_out_of_memory
from kbench.judge.failure import Failed, error, note
from kbench.judge.peer import Died, Raised, RunnerFault
from kbench.judge.session import Session
from kbench.schema import text
from kbench.schema.verdict import Verdict

_HOARD = 0.25  # A share of the card's memory.


def blame(session: Session, fault: Exception) -> Failed:
    """The solution's failure. Raises if the fault is not the solution's."""
    if isinstance(fault, RunnerFault) and fault.peer is session.solution and session.loaded:
        if isinstance(fault, Raised) and session.builds and session.builds.errors:
            if session.verdict.stage == "load":
                session.verdict.stage = "build"
            return Failed("compile_error", *session.builds.errors)
        return faults.blame(fault, session.card.device, session.options.timeout)
    if is_out_of_memory(fault) and (held := _hoarded(session)):
        message = f"The solution keeps {held >> 30} GiB of the card, so the reference cannot run."
        return Failed("rejected", error("limit", message, "Keep less memory between calls."))
    raise not_the_solution(session, fault)


def _hoarded(session: Session) -> int:
    """What ending the solution frees, if that is much of the card."""
    if not session.loaded or session.card.device != "cuda":
        return 0
    before, total = torch.cuda.mem_get_info()
    session.solution.process.close()
    freed = torch.cuda.mem_get_info()[0] - before
    return freed if freed > _HOARD * total else 0


def not_the_solution(session: Session, fault: Exception) -> KbenchError:
    name = session.request.problem.name
    if not isinstance(fault, RunnerFault):
        return HarnessError(f"The judge ran out of memory: {str(fault)[:300]}")
    if is_out_of_memory(fault) or (isinstance(fault, Died) and fault.finished.limit):
        return MachineError(
            f"The reference of {name} needs more than this machine has free: {fault}"
        )
    if isinstance(fault, Died) and fault.finished.returncode in (-9, -15):
        return HarnessError(f"A runner was killed, through no fault of the solution: {fault}")
    if isinstance(fault, Raised) and any(kind.endswith(".DriverError") for kind in fault.types):
        return HarnessError(f"The CUDA driver refused what kbench needs: {fault}")
    return ProblemError(f"The reference of {name} fails: {fault}")


def book(session: Session, failure: Failed) -> None:
    session.verdict.status = failure.status
    session.verdict.feedback[:0] = failure.feedback


def summarise(session: Session) -> Verdict:
    verdict = session.conclude()
    if session.builds and verdict.status != "compile_error":
        for swallowed in session.builds.errors:
            message = f"A build failed, and the solution went on without it: {swallowed.message}"
            verdict.feedback.append(
                swallowed.model_copy(update={"level": "warning", "message": message})
            )
    lines = session.request.source.split("\n")
    for item in verdict.feedback:
        if item.line is not None and not 0 < item.line <= len(lines):
            item.line = None
        if item.line and not item.excerpt:
            item.excerpt = text.printable(lines[item.line - 1][:300])
    if not verdict.ok:
        verdict.unranked_reason = f"its status is {verdict.status}"
        verdict.summary = text.shorten(verdict.feedback[0].message, 600)
    elif verdict.speedup is None:
        verdict.unranked_reason = "it was not timed"
        verdict.summary = (
            "It builds; nothing was run."
            if verdict.mode == "compile"
            else "It is right; it was not timed."
        )
    else:
        verdict.summary = f"It is right, at {verdict.speedup:.3g}× the reference's speed."
        if not verdict.ranked:
            verdict.summary += f" It is not ranked: {verdict.unranked_reason}."
    if verdict.machine.device == "cpu" and verdict.cases:
        small = any(shape.cpu for shape in session.request.problem.timed)
        where = "on one core of the CPU" + ", at the problem's small shapes" * small
        verdict.feedback.append(
            note("cpu", f"This ran {where}. It says nothing of speed on a GPU.")
        )
    return verdict
