"""Run the solution once more, in a new worker that one of NVIDIA's tools has started.

The tool shares that worker's sandbox, so what it reports is a claim too: it finds mistakes, not
cheats. A tool that does not work never counts against a solution.
"""

import contextlib
import functools
import os
import shutil
import socket
import stat
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from kbench.errors import Cancelled
from kbench.judge import blame, loading
from kbench.judge.job import Job
from kbench.judge.prepared import PreparedProblem
from kbench.judge.sharing.turns import POLL_S, Evicted
from kbench.judge.workers.builder import Builder
from kbench.judge.workers.calls import Inputs
from kbench.judge.workers.model import RemoteModel
from kbench.judge.workers.supply import Wrapper
from kbench.judge.workers.worker import Died, Raised, TimedOut, Worker
from kbench.protocol import messages as m
from kbench.protocol.session import Variant
from kbench.schema import text
from kbench.schema.solution import Solution

MAX_FILE_BYTES = 8 << 20  # In Base64, a report must fit into one message.
_LOG_CHARACTERS = 1500
_LOAD_S = 30
_EXIT_S = _QUERY_S = 15
_LEAST_S, _SHARE_OF_TIMEOUT = 5, 0.1


class NotRun(Exception):
    """With the reason, as a clause."""


@dataclass(frozen=True)
class Subject:
    """What a tool is run on."""

    job: Job
    problem: PreparedProblem
    builder: Builder
    code: Solution
    inputs: Inputs
    case: str  # In words.
    cuda: list[str]  # The symbols of the kernels that were built from C++,
    jit: list[str]  # and the names of those that are compiled at run time.
    generated: list[str]  # The symbols of the rest, as from CuTe DSL, TileLang and cuTile.
    logs: list[str]  # What the tools printed, where that is worth reading.

    @property
    def kernels_are_known(self) -> bool:
        """They are not if one of the generated ones ended its process's use of the card."""
        return bool(self.cuda or self.jit or self.generated)

    @property
    def seconds(self) -> float:
        """For the one call that a sanitizer watches."""
        return max(_SHARE_OF_TIMEOUT * self.job.options.timeout, _LEAST_S)

    def keep_log(self, tool: str, log: str) -> None:
        self.logs.append(f"[{tool}]\n{log[:_LOG_CHARACTERS]}\n")


def mangled_starts(names: list[str]) -> list[str]:
    """How their symbols begin if they are C++, unlike those of a library's in a namespace."""
    return [f"_Z{len(name)}{name}" for name in names]


def find(name: str, job: Job) -> Path:
    toolkits = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"]
    folders = [*os.get_exec_path(), *(f"{home}/bin" for home in toolkits if home)]
    if not (found := shutil.which(name, path=":".join(filter(os.path.isabs, folders)))):
        raise NotRun(f"{name} is not installed")
    if "seccomp" in job.guards and "namespaces" not in job.guards:
        raise NotRun(f"{name} needs a local socket, which only a sandbox with namespaces has")
    return Path(found)


@functools.cache
def answer(tool: Path, *question: str) -> str:
    """What the tool prints about itself or the card. Empty if it fails."""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        return subprocess.check_output(
            [tool, *question],
            stdin=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            errors="replace",
            timeout=_QUERY_S,
        )
    return ""


class Program:
    """An installed tool, with a folder for what it writes."""

    def __init__(self, name: str, job: Job) -> None:
        self._path, self._scratch = find(name, job), job.supply.scratch

    def __enter__(self) -> "Program":
        self.folder = Path(tempfile.mkdtemp(dir=self._scratch))
        return self

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def wrapper(self, arguments: list[str]) -> Wrapper:
        """What is on the PATH is mostly a script, which starts the tool from a folder nearby."""
        real = self._path.resolve()
        read = [self._path, real, Path("/opt/nvidia/nsight-compute")]
        for root in real.parents[:2]:
            read += [*root.glob("compute-sanitizer"), *root.glob("nsight-compute*")]
        if any(real.parent.glob("libsanitizer*")) or (real.parent / "sections").is_dir():
            read.append(real.parent)
        common = ["--target-processes", "application-only", "--log-file", f"{self.folder}/log"]
        return Wrapper([str(self._path), *common, *arguments], read, [self.folder])

    def read(self, name: str) -> bytes:
        """Up to one byte past the limit. The solution may have put anything in its place."""
        with contextlib.suppress(OSError):
            flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
            with open(
                self.folder / name, "rb", opener=lambda path, _: os.open(path, flags)
            ) as file:
                found = os.fstat(file.fileno())
                if stat.S_ISREG(found.st_mode) and found.st_nlink == 1:
                    return file.read(MAX_FILE_BYTES + 1)
        return b""

    def log(self, fault: Exception | None) -> str:
        """A tool that cannot start says why in the worker's own output."""
        last_words = fault.finished.output[-1000:] if isinstance(fault, Died) else ""
        return self.read("log").decode(errors="replace") + last_words


@contextlib.contextmanager
def started(subject: Subject, wrapper: Wrapper | None) -> Iterator[Worker]:
    """A worker that has loaded the problem, once the builds for it are ready."""
    with subject.problem.setting.solution_worker(subject.job.supply, wrapper=wrapper) as worker:
        subject.builder.await_foretold()
        yield worker


@contextlib.contextmanager
def loaded(subject: Subject, worker: Worker, variant: Variant) -> Iterator[RemoteModel]:
    card = subject.problem.card
    with loading.loader_for(subject.job, subject.code, worker) as loader:
        loader.load(subject.builder, _LOAD_S, contextlib.nullcontext, variant)
    model = RemoteModel(worker, card, low_memory=False)
    try:
        yield model
    finally:
        model.forget()


def probe(subject: Subject, worker: Worker, command: m.Probe) -> m.Probed:
    seconds = command.alarm_s + _EXIT_S if command.alarm_s else subject.seconds
    worker.budget_s = seconds
    try:
        return worker.ask(command, m.Probed)
    except TimedOut:
        raise NotRun(f"it did not finish within {seconds:g} s") from None


def finish(worker: Worker, patience: float = _EXIT_S) -> None:
    """Let the worker end by itself, so that the tool completes its report."""
    turns = worker.turns
    with contextlib.suppress(OSError):
        worker.channel.socket.shutdown(socket.SHUT_WR)
    with worker.running(), turns.waiting():
        deadline = turns.clock() + patience
        while not worker.process.has_ended(POLL_S) and turns.clock() < deadline:
            turns.check()
    with turns.waiting():
        worker.process.close()


def reason(fault: Exception | None, complaint: str = "") -> str:
    """Why a tool gave no result. `complaint` is the tool's own."""
    if fault is None and not complaint:
        return ""
    if isinstance(fault, Cancelled):
        raise fault
    if isinstance(fault, NotRun):
        words = str(fault)
    elif fault and blame.is_out_of_memory(fault):
        words = blame.TOOL_LACKS_MEMORY
    elif complaint:
        words = f"the tool says: {complaint}"
    elif isinstance(fault, Evicted):
        words = "it kept the card from another evaluation's timing"
    elif isinstance(fault, Raised):
        cause = str(fault).split("\n")[0] if fault.error.by_user else str(fault)[-300:]
        words = f"under the tool, the solution raised {cause}"
    elif isinstance(fault, Died | TimedOut):
        words = f"under the tool, {fault}"
    else:
        words = f"kbench failed with {fault!r}"
    return text.printable(text.shorten(" ".join(words.split()), 400)).rstrip(".")
