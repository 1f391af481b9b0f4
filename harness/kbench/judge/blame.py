"""Whose fault a failure is, and for a solution's, its status and what to change."""

import contextlib
import importlib.util
import re
import signal

import torch

from kbench import errors
from kbench.build.machine import machine
from kbench.judge import kernel_faults
from kbench.judge.job import Job, Results, Room
from kbench.judge.sharing.turns import Evicted
from kbench.judge.workers.asides import TUNING_TIMEOUTS, TunedTooLong
from kbench.judge.workers.builder import Builder
from kbench.judge.workers.worker import (
    PROBLEM_LIMIT_S,
    BrokeProtocol,
    Died,
    Raised,
    Tampered,
    TimedOut,
    WorkerFault,
)
from kbench.schema import text
from kbench.schema.feedback import Failed, error
from kbench.schema.solution import MAIN_FILE
from kbench.schema.verdict import Feedback

TOOL_LACKS_MEMORY = "too little memory was free"
_HOARD = 0.25  # A share of the card's memory.
_BACK_ENDS = (
    "triton", "tilelang", "cutlass", "cupy", "numba", "cuda", "cuda.tile", "cudnn", "flashinfer",
    "helion", "tvm_ffi",
)  # fmt: skip
_NEEDS_A_CARD = re.compile(
    "not compiled with CUDA|No CUDA GPUs|no NVIDIA driver|0 active drivers|dummy base class"
    "|cannot be accessed from Triton|Found no NVIDIA|requires CUDA support"
    "|No module named 'triton'"
)
_JIT_ERRORS = re.compile(r"(triton|cutlass|tvm|tilelang)\..*(Compil|OutOfResources|PTXAS|DSL)")
_CARD_ADVICE = {
    "invalid configuration|too many resources|CUDA error: invalid argument": "Check the launch: "
    "at most 1024 threads a block, no grid of size 0, at most 65535 blocks in y and z, and no "
    "more than 48 KB of shared memory without cudaFuncSetAttribute.",
    "no kernel image is available": "The kernels were built for another kind of card, which an "
    "-arch or -gencode flag or TORCH_CUDA_ARCH_LIST names: sm_90a runs on an H100 or H200 alone.",
    "device-side assert": "An assertion in a kernel failed, most often on an index.",
}
_IMPORTS = (
    "can import its own files, and installed packages. For a library of yours, pass --package "
    "with its folder, or from Python packages=[FOLDER]."
)
_ADVICE = {
    "out of memory|^MemoryError": "Allocate less, or work in pieces.",
    "__init__\\(\\)|forward\\(\\)": "ModelNew must take the same arguments as the problem's Model.",
    "expected scalar type|expected m1 and m2": "Check the tensors' types against the problem's.",
    "^PermissionError|Read-only file|^FileNotFoundError|Network is|name resolution": (
        "A solution runs in a sandbox: it has no network, and no files but its own."
    ),
    "positional argument|incompatible function arguments|Mismatched number of arguments": (
        "A function takes the problem's inputs in order, and with destination passing its outputs."
    ),
    "huggingface.co|HF_HUB|hub cache": "A solution can load only the models that its problem does.",
    "^ModuleNotFoundError": f"A solution {_IMPORTS}",
}
_PROBLEM_ADVICE = {
    "^ModuleNotFoundError": f"A problem {_IMPORTS}",
    "^(PermissionError|FileNotFoundError|KeyError: '(KBENCH|HF)_)|Read-only file|Network is": (
        "A problem runs in a sandbox. It can read its own folder, the hub models that it names, "
        "and the KBENCH_ variables that it names, with the paths in them."
    ),
}
_SIGNALS = {
    "SIGSEGV": "The code used a bad pointer or index.",
    "SIGFPE": "The code divided an integer by zero.",
    "SIGABRT": "An assertion failed or the heap is corrupt. See the log.",
    "SIGILL": "A C++ function may end without returning its value.",
    "SIGKILL": "It was killed from outside, perhaps for lack of host memory. Submit it again.",
}


def more_room(job: Job, found: Results, fault: Exception) -> Room | None:
    """Where to start again, if the fault may be a neighbour's or come from a lack of memory."""
    card, seat = job.card, job.card.turns.seat
    if found.visit is None:
        return None
    # Where memory is short, a failed allocation shows in many ways, and in some not at all.
    short = is_out_of_memory(fault) or card.is_short_of_memory()
    evicted, seat.evicted, seat.solution = seat.evicted or isinstance(fault, Evicted), False, None
    if found.room is Room.SHARED:
        if short and found.visit.had_company and not (evicted or job.met_shortage):
            job.met_shortage = True  # It passes, and to wait for all others may take minutes.
            return Room.SHARED
        crowded = found.visit.had_company and (short or isinstance(fault, TimedOut))
        if evicted or crowded or (is_out_of_memory(fault) and card.device.is_accelerator):
            return Room.ALONE
    elif found.room is Room.ALONE and is_out_of_memory(fault) and card.device.is_accelerator:
        return Room.LOW_MEMORY
    return None


def more_room_for_tools(job: Job, found: Results) -> Room | None:
    """A neighbour's memory must not keep a sanitizer's finding out of the verdict."""
    lacked = any(run.note == TOOL_LACKS_MEMORY for run in found.tools)
    crowded = lacked and found.visit and found.visit.had_company
    return more_room(job, found, MemoryError()) if crowded else None


def failure(job: Job, found: Results, fault: Exception) -> Failed:
    """The solution's failure. Raises a `KbenchError` if the fault is not the solution's."""
    if isinstance(fault, Failed):
        return fault
    if isinstance(fault, WorkerFault) and fault.worker is found.worker:
        failed_builds = found.builder.builds.errors if found.builder else []
        if isinstance(fault, Raised) and fault.error.from_build and failed_builds:
            return Failed("compile_error", *failed_builds)
        failed = _of_the_worker(fault, job.card.device.is_accelerator, job.options.timeout)
        if isinstance(fault, Died) and failed.feedback[0].code == "crash" and found.builder:
            _name_own_line(failed.feedback[0], found.builder, fault.finished.output)
        if fault.case:
            first = failed.feedback[0]
            first.message = (
                f"{first.message.rstrip('.')}.\nThis happened on {text.printable(fault.case)}."
            )
        if isinstance(fault, TimedOut):
            with job.card.turns.waiting():
                fault.worker.process.close()  # Until then, its kernel holds the card.
        return failed
    if is_out_of_memory(fault) and (held := _hoarded(job, found)):
        message = f"The solution keeps {held >> 30} GiB of the card, so the reference cannot run."
        return Failed("rejected", error("limit", message, "Keep less memory between calls."))
    raise not_the_solution(job, fault)


def not_the_solution(job: Job, fault: Exception) -> errors.KbenchError:
    name = job.request.problem.name
    if not isinstance(fault, WorkerFault):
        return errors.HarnessError(f"The judge could not go on: {fault!r:.300}")
    if is_out_of_memory(fault) or (isinstance(fault, Died) and fault.finished.limit):
        return errors.MachineError(
            f"The reference of {name} needs more than this machine has free: {fault}"
        )
    if isinstance(fault, Died) and fault.finished.returncode in (-9, -15):
        return errors.HarnessError(
            f"A worker was killed, through no fault of the solution: {fault}"
        )
    if isinstance(fault, Raised) and not fault.error.by_user:
        return errors.HarnessError(
            f"kbench failed in the reference's worker: {fault.error.message}"
        )
    if isinstance(fault, TimedOut):
        return errors.ProblemError(f"The code of {name} did not finish within {PROBLEM_LIMIT_S} s.")
    hints = [hint for pattern, hint in _PROBLEM_ADVICE.items() if re.search(pattern, str(fault))]
    return errors.ProblemError(" ".join([f"The problem {name} fails: {fault}", *hints]))


def is_out_of_memory(fault: Exception) -> bool:
    """In the judge or in a worker."""
    in_worker = isinstance(fault, Raised) and fault.out_of_memory
    in_driver = isinstance(fault, torch.AcceleratorError) and "out of memory" in str(fault)
    return in_worker or in_driver or isinstance(fault, torch.OutOfMemoryError | MemoryError)


def _hoarded(job: Job, found: Results) -> int:
    """What ending the solution frees, if that is much of the card."""
    if not found.worker:
        return 0
    before, total = job.card.device.memory()
    found.worker.process.close()
    freed = job.card.device.memory()[0] - before
    return freed if freed > _HOARD * total else 0


def _of_the_worker(fault: WorkerFault, on_a_card: bool, timeout: float) -> Failed:
    if isinstance(fault, Raised):
        return _raised(fault, on_a_card)
    if isinstance(fault, Died):
        return _died(fault, on_a_card)
    if isinstance(fault, Tampered):
        message = f"The solution replaced `{text.printable(fault.name)}`, a part of kbench."
        return Failed("rejected", error("tampered", message, "Leave kbench's own code alone."))
    if isinstance(fault, BrokeProtocol):
        message = f"The solution's process sent the judge {fault.what}."
        hint = "Leave the worker's own descriptors and objects alone."
        return Failed("rejected", error("protocol", message, hint))
    if isinstance(fault, TunedTooLong):
        message = f"The solution did not finish tuning within {TUNING_TIMEOUTS * timeout:g} s."
        hint = (
            f"Try fewer configurations, or raise the timeout. Tuning gets {TUNING_TIMEOUTS}× that."
        )
        return Failed("timeout", error("tuning_timeout", message, hint))
    barrier = ", or a barrier that not all threads reach" if on_a_card else ""
    return Failed(
        "timeout",
        error(
            "timeout",
            f"The solution did not finish within {timeout:g} s.",
            f"Look for a loop that never ends{barrier}. If it is only slow, raise the timeout.",
        ),
    )


def needs_a_card(fault: Raised) -> bool:
    return _NEEDS_A_CARD.search(fault.error.message) is not None


def _raised(fault: Raised, on_a_card: bool) -> Failed:
    if not fault.error.by_user and not fault.out_of_memory:
        story = text.printable(fault.error.message[-2000:])
        raise errors.WorkerError(f"kbench's own code failed beside the solution:\n{story}")
    # CUDA errors end with advice on debugging that does not apply here.
    words = re.split(r"\n(?:Search for `|CUDA kernel errors might|For debugging)", str(fault))[0]
    line = fault.error.lines[-1] if fault.error.lines else None
    if not on_a_card and needs_a_card(fault):
        raise errors.MissingBackEnd(
            f"This solution needs a GPU, but it was run on the CPU ({words[:200]!r}). "
            "Run it on a machine with a CUDA card, or use --compile-only."
        )
    absent = re.match(r"ModuleNotFoundError: No module named '([\w.]+)'", words)
    if absent and absent[1] in _BACK_ENDS and not _installed(absent[1]):
        raise errors.MissingBackEnd(f"This solution needs {absent[1]}, which is not installed.")
    machine().require_programs(words)
    if any(_JIT_ERRORS.match(kind) for kind in fault.error.types):
        return Failed("compile_error", error("compile_error", words, "Fix the kernel.", line))
    advice = _CARD_ADVICE | _ADVICE if on_a_card else _ADVICE
    hints = [hint for pattern, hint in advice.items() if re.search(pattern, words)]
    if on_a_card and (in_a_kernel := kernel_faults.named_in(words)):
        hints = [f"{in_a_kernel.hint} The error may surface after the kernel at fault."]
    code = "cuda_error" if re.search("CUDA.error", words, re.I) else "exception"
    code = "out_of_memory" if fault.out_of_memory else code
    hint = hints[0] if hints else "Fix the line that raises."
    feedback = error(code, words, hint, line)
    if fault.error.elsewhere:
        feedback.file, feedback.line = fault.error.elsewhere
    return Failed("runtime_error", feedback)


def _name_own_line(crash: Feedback, builder: Builder, output: str) -> None:
    with contextlib.suppress(errors.HarnessError, errors.MachineError):  # It stands without.
        if line := builder.crashed_line(output):
            called = f", called from line {crash.line}" if crash.line else ""
            crash.message = f"{crash.message.rstrip('.')} in its C++, at line {line}{called}."
            crash.line = line


def _installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def _died(fault: Died, on_a_card: bool) -> Failed:
    finished = fault.finished
    if finished.limit or finished.returncode == -signal.SIGXFSZ:
        message = f"The solution used {finished.limit or 'too large a file'}."
        return Failed("rejected", error("limit", message, "Stay within the sandbox's limits."))
    if finished.timed_out:
        message = "The solution's process closed its connection to the judge."
        return Failed("rejected", error("protocol", message, "Close only your own descriptors."))
    if finished.returncode >= 0:
        message = (
            f"The solution's process exited with status {finished.returncode} before it answered."
        )
        return Failed("runtime_error", error("exited", message, "Do not call exit()."))
    names = {member.value: member.name for member in signal.Signals}
    name = names.get(-finished.returncode, f"signal {-finished.returncode}")
    line = re.search(
        rf'{MAIN_FILE}", line (\d{{1,7}})', finished.output.rpartition("Fatal Python")[2]
    )
    hint = _SIGNALS.get(name, "See the log.")
    if on_a_card and name == "SIGSEGV":
        hint += " Device pointers can be used in kernels only."
    message = f"The solution's process was killed by {name}."
    return Failed("runtime_error", error("crash", message, hint, int(line[1]) if line else None))
