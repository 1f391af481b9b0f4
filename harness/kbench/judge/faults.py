"""Turn the way in which a solution's runner failed into a status and advice."""

import importlib.util
import re
import signal

from kbench.errors import MissingBackEnd
from kbench.judge.failure import Failed, error
from kbench.judge.peer import BrokeProtocol, Died, Raised, RunnerFault
from kbench.model.setup import SOLUTION_FILE

_BACK_ENDS = ("triton", "tilelang", "cutlass", "cupy", "numba", "cuda")
_NEEDS_A_CARD = re.compile(
    "not compiled with CUDA|No CUDA GPUs|no NVIDIA driver|0 active drivers|dummy base class"
    "|cannot be accessed from Triton|Found no NVIDIA|No module named 'triton'"
)
_JIT_ERRORS = re.compile(r"(triton|cutlass|tvm|tilelang)\..*(Compil|OutOfResources|PTXAS|DSL)")
_ADVICE = {
    "illegal memory access|CUDA_ERROR_ILLEGAL_ADDRESS": "A kernel reads or writes out of bounds. "
    "Check its indices and bounds checks; the error may surface after the kernel at fault.",
    "misaligned": "A vector access needs an address that is a multiple of its size.",
    "invalid configuration|too many resources|CUDA error: invalid argument": "Check the launch: "
    "at most 1024 threads a block, no grid of size 0, at most 65535 blocks in y and z, and no "
    "more than 48 KB of shared memory without cudaFuncSetAttribute.",
    "device-side assert": "An assertion in a kernel failed, most often on an index.",
    "out of memory|^MemoryError": "Allocate less, or work in pieces.",
    "__init__\\(\\)|forward\\(\\)": "ModelNew must take the same arguments as the problem's Model.",
    "expected scalar type|expected m1 and m2": "Check the tensors' types against the problem's.",
    "^PermissionError|Read-only file|^FileNotFoundError|Network is|name resolution": (
        "A solution runs in a sandbox: it has no network, and no files but its own."
    ),
    "^ModuleNotFoundError": "A solution is one file, and can import only installed packages.",
}
_SIGNALS = {
    "SIGSEGV": "Host code used a bad pointer. Device pointers can be used in kernels only.",
    "SIGFPE": "Host code divided an integer by zero.",
    "SIGABRT": "An assertion failed or the heap is corrupt. See the log.",
    "SIGILL": "A C++ function may end without returning its value.",
    "SIGKILL": "It was killed from outside, perhaps for lack of host memory. Submit it again.",
}


def blame(fault: RunnerFault, device: str, timeout: float) -> Failed:
    if isinstance(fault, Raised):
        return _raised(fault, device)
    if isinstance(fault, Died):
        return _died(fault)
    if isinstance(fault, BrokeProtocol):
        message = f"The solution's process sent the judge {fault.what}."
        hint = "Leave the runner's own descriptors and objects alone."
        return Failed("rejected", error("protocol", message, hint))
    return Failed(
        "timeout",
        error(
            "timeout",
            f"The solution did not finish within {timeout:g} s.",
            "Look for a loop that never ends, or a barrier that not all threads reach. "
            "If it is only slow, raise the timeout.",
        ),
    )


def needs_a_card(fault: Raised) -> bool:
    return _NEEDS_A_CARD.search(fault.message) is not None


def _raised(fault: Raised, device: str) -> Failed:
    # CUDA errors end with advice on debugging that does not apply here.
    words = re.split(r"\n(?:Search for `|CUDA kernel errors might|For debugging)", str(fault))[0]
    line = fault.lines[-1] if fault.lines else None
    if device == "cpu" and needs_a_card(fault):
        raise MissingBackEnd(
            f"This solution needs a GPU, but it was run on the CPU ({words[:200]!r}). "
            "Run it on a machine with a CUDA card, or use --compile-only."
        )
    absent = re.match(r"ModuleNotFoundError: No module named '(\w+)'", words)
    if absent and absent[1] in _BACK_ENDS and not _installed(absent[1]):
        raise MissingBackEnd(f"This solution needs {absent[1]}, which is not installed.")
    if any(_JIT_ERRORS.match(kind) for kind in fault.types):
        return Failed("compile_error", error("compile_error", words, "Fix the kernel.", line))
    hints = (hint for pattern, hint in _ADVICE.items() if re.search(pattern, words))
    code = "cuda_error" if re.search("CUDA.error", words, re.I) else "exception"
    code = "out_of_memory" if fault.out_of_memory else code
    return Failed(
        "runtime_error", error(code, words, next(hints, "Fix the line that raises."), line)
    )


def _installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def _died(fault: Died) -> Failed:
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
        rf'{SOLUTION_FILE}", line (\d{{1,7}})', finished.output.rpartition("Fatal Python")[2]
    )
    hint = _SIGNALS.get(name, "See the log.")
    message = f"The solution's process was killed by {name}."
    return Failed("runtime_error", error("crash", message, hint, int(line[1]) if line else None))
