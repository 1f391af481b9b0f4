"""Load a solution into its worker. What it compiles and tunes is kept for the same source."""

import hashlib
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Self

from kbench.judge.workers.builder import Builder
from kbench.judge.workers.worker import Worker
from kbench.protocol import messages as m
from kbench.protocol.session import Variant
from kbench.schema.feedback import Failed, error, warning
from kbench.schema.solution import Solution
from kbench.schema.verdict import Feedback
from kbench.storage import cache

MAX_JIT_BYTES = 128 << 20


class SolutionLoader:
    def __init__(self, worker: Worker, solution: Solution, use: str) -> None:
        """`use` tells the machine and the problem."""
        self.worker, self.solution = worker, solution
        digest = hashlib.sha256(f"{solution.model_dump_json()}{use}".encode()).hexdigest()
        self._key = f"jit-2-{digest[:40]}"
        # A copy: with a descriptor of the cache's own file, a solution could reach the cache.
        self.archive = os.memfd_create("jit")
        self._kept_bytes = os.write(self.archive, cache.read(self._key) or b"")
        self.was_kept = self._kept_bytes > 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self.archive)

    def load(
        self,
        builder: Builder,
        timeout: float,
        building: Callable[[], AbstractContextManager[None]],
        variant: Variant | None = None,
        search_s: int = 0,
    ) -> None:
        worker = self.worker

        def build(wanted: m.WantBuild) -> None:
            with worker.stopped(), building():  # Its time is not counted, so it must not be used.
                built = builder.build(wanted.spec, worker.folder, variant)
            worker.post(m.Library(path=built.library, failure=built.failure))

        worker.handlers[m.WantBuild] = build
        worker.budget_s, worker.turns.seat.solution = timeout, worker.process
        command = m.LoadSolution(solution=self.solution, search_s=search_s)
        loaded = worker.ask(command, m.Loaded, [self.archive])
        if not loaded.found:
            message = f"After the source has run, it does not define {self.solution.entry}."
            hint = "Define it at the top level, not inside a function or a main block."
            raise Failed("invalid", error("no_model_new", message, hint))
        self.defines_backward = loaded.defines_backward
        self.triton_variants = loaded.triton_variants
        self._replaces_synchronize = loaded.replaces_synchronize

    def remarks(self, *, backward: bool) -> list[Feedback]:
        found = []
        if self.defines_backward and not backward:
            message = "The solution defines a backward pass, but only its forward pass was checked."
            found.append(warning("backward_not_checked", message, "Judge it with --backward."))
        if self._replaces_synchronize:
            message = "Loading the solution replaces torch.cuda.synchronize."
            hint = "Leave it as it is: kbench calls it to wait for the work on every stream."
            found.append(warning("replaced_synchronize", message, hint))
        return found

    def take_rehearsed(self) -> None:
        self._store()
        self.worker.ask(m.ReadJitCache())

    def keep_compiled_kernels(self) -> None:
        self.worker.ask(m.SaveJitCache())
        self._store()

    def _store(self) -> None:
        """The judge never opens the archive."""
        if self._kept_bytes < (size := os.fstat(self.archive).st_size) <= MAX_JIT_BYTES:
            cache.write(self._key, os.pread(self.archive, size, 0))
            self._kept_bytes = size
