"""Where evaluations run, how many at once, and the one rule for trying them again.

`Executor` judges on this machine. `server.remote_executor.RemoteExecutor` judges at a server, and
`batch.cluster.RayExecutor` on a Ray cluster.
"""

import contextlib
import fnmatch
import importlib.util
import sys
import threading
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Literal, Self, TypeVar

from kbench import client
from kbench.client import Progress, identity
from kbench.devices import cards
from kbench.errors import HarnessError, KbenchError, MachineError, MissingBackEnd, UsageError
from kbench.formats import catalog
from kbench.request import Request, find_problem
from kbench.schema.options import Options
from kbench.schema.problem import Problem
from kbench.schema.verdict import Verdict

SERVER_VARIABLE = "KBENCH_SERVER"
MAX_TRIES = 3
JOBS_PER_GPU = 32  # They build, load and check side by side. Only timing has the card alone.
_POLL_S = 0.2
_GPU_PACKAGES = {"triton": "Triton", "tilelang": "TileLang", "cutlass": "CuTe DSL", "cupy": "CuPy"}

Item = TypeVar("Item")
Result = TypeVar("Result")


class Executor:
    """Safe to use from many threads. Leaving its `with` block ends the evaluations in flight."""

    tries = MAX_TRIES
    is_remote = False

    def __init__(self, options: Options | None = None, jobs: int | None = None) -> None:
        """`options` choose the cards whose number gives the default of `jobs`."""
        self.options, self.jobs = options or Options(), jobs
        self.cancel = threading.Event()
        self.on_retry: Callable[[], None] = lambda: None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel.set()

    @property
    def card(self) -> cards.Card:
        """The one that the options name, or else the first."""
        _require_a_judge()
        found = cards.usable(self.options.device, compile_only=self.options.mode == "compile")
        return cards.numbered(found, self.options.card or 0)

    @property
    def device(self) -> Literal["cpu", "cuda"]:
        return self.card.device

    @property
    def torch_version(self) -> str:
        from importlib import metadata  # Slow to import.

        return metadata.version("torch")

    def on_one_card(self, options: Options) -> Options:
        """Two cards of one name still differ by a few percent."""
        return options.model_copy(update={"device": self.device, "card": options.card or 0})

    def names(self) -> Collection[str]:
        return catalog.names()

    def summaries(self) -> dict[str, tuple[str, str] | KbenchError]:
        return catalog.summaries()

    def named(self, name: str) -> Problem:
        """Safe for a stranger's word, which is never read as a path."""
        return catalog.by_name(name)

    def problem(
        self, word: str | Path | None, source: str = "", path: Path | None = None
    ) -> Problem:
        return find_problem(word, source, path)

    def select(self, words: Iterable[str]) -> list[Problem]:
        """The problems with these names or paths, or whose names fit these patterns."""
        found: dict[str, Problem] = {}
        for word in words:
            if "*" not in word or "::" in word:
                problems = [self.problem(word)]
            elif not (problems := [*map(self.named, fnmatch.filter(self.names(), word))]):
                raise UsageError(f"No problem's name fits {word!r}. `kbench problems` lists them.")
            for problem in problems:
                if found.setdefault(problem.name, problem) != problem:
                    raise UsageError(f"Two different problems are named {problem.name}.")
        return list(found.values())

    def verdicts(self, problem: str | None = None, id: str | None = None) -> list[Verdict]:
        """Those that it remembers itself, as a server does."""
        return []

    def audit(self, problem: Problem) -> list[str]:
        _require_a_judge()
        return client.audit(problem, self.options)

    def capacity(self) -> int:
        """How many evaluations should be in flight now."""
        if self.jobs or self.device == "cpu":
            return self.jobs or len(cards.cores())
        return JOBS_PER_GPU * (len(cards.gpus()) if self.options.card is None else 1)

    def evaluate(
        self,
        request: Request,
        progress: Progress | None = None,
        cancel: threading.Event | None = None,
    ) -> Verdict:
        """A lost judge, worker or node says nothing about the solution, so it is tried again."""
        asked = identity.of(request)
        for tries_left in reversed(range(self.tries)):
            try:
                verdict = self._try(request, progress, cancel or self.cancel)
                break
            except HarnessError:
                if not tries_left:
                    raise
                self.on_retry()
        verdict.identity = asked
        return verdict

    def map(
        self, work: Callable[[Item], Result], items: Iterable[Item]
    ) -> Iterator[tuple[Item, Result | KbenchError]]:
        """Start `work` on the items in order, within the capacity. Gives each as it ends."""
        ended: SimpleQueue[tuple[Item, Result | KbenchError]] = SimpleQueue()

        def run(item: Item) -> None:
            try:
                ended.put((item, work(item)))
            except Exception as error:
                ended.put((item, as_fault(error)))

        running = 0
        for item in items:
            while running >= self.capacity() or not ended.empty():
                with contextlib.suppress(Empty):
                    yield ended.get(timeout=_POLL_S)
                    running -= 1
            # A daemon, so that an interrupted command does not wait for a model's reply.
            threading.Thread(target=run, args=(item,), daemon=True).start()
            running += 1
        yield from (ended.get() for _ in range(running))

    def _try(self, request: Request, progress: Progress | None, cancel: threading.Event) -> Verdict:
        _require_a_judge()
        try:
            return client.evaluate(request, progress=progress, cancel=cancel)
        except MissingBackEnd as fault:
            raise MissingBackEnd(f"{fault} Back ends here: {_back_ends(request)}.") from None


def _require_a_judge() -> None:
    if sys.platform != "linux" or not importlib.util.find_spec("torch"):
        raise MachineError(
            "Judging needs Linux and torch. Run `pip install torch`, or name another machine: "
            f"pass --server, or set {SERVER_VARIABLE}, to ssh://HOST or a server's URL."
        )


def _back_ends(request: Request) -> str:
    if request.options.device == "cpu" or not cards.gpus():
        return "C++ with load_inline, on the CPU"
    found = [name for package, name in _GPU_PACKAGES.items() if importlib.util.find_spec(package)]
    return ", ".join(["CUDA with load_inline", *found])


def by_problem(items: Iterable[Item], problem: Callable[[Item], str]) -> list[Item]:
    """Each problem's items together, so that the judge prepares the problem once."""
    groups: dict[str, list[Item]] = {}
    for item in items:
        groups.setdefault(problem(item), []).append(item)
    return [item for group in groups.values() for item in group]


def as_fault(error: Exception) -> KbenchError:
    if isinstance(error, KbenchError):
        return error
    return HarnessError(f"kbench failed:\n{''.join(traceback.format_exception(error))[-3000:]}")
