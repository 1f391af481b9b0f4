"""Start a worker with a problem's files: all for the reference, and few for a solution.

A solution's worker runs the problem's file too, and calls `get_init_inputs`. It gets what those
and the reference's constructor need, and nothing that only inputs or answers are made of.
"""

import ast
import contextlib
import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kbench.judge.workers.worker import Raised, Worker
from kbench.protocol import messages as m
from kbench.protocol.session import Access

Share = frozenset[Path] | None
"""Of a problem's own paths. None is without its variables too."""


@dataclass(frozen=True)
class Handout:
    access: Access
    command: m.LoadProblem
    start: Callable[[Sequence[Path]], Worker]

    def for_reference(self) -> Worker:
        return self._loaded(frozenset(self.access.own))

    def for_solution(self, key: str, inits: list[dict[str, Any]]) -> Worker:
        """`key` stands for the problem and its files, and `inits` are its constructors' cases."""
        if not (self.access.own or self.access.environment):
            return self._loaded(None)
        if known := _found(key):
            return self._loaded(known[0])
        try:
            share, worker = self._search(inits)
        except Raised:  # It cannot be constructed here at all, which the reference reports.
            return self._search([])[1]
        known[:] = [share]
        return worker

    def _search(self, inits: list[dict[str, Any]]) -> tuple[Share, Worker]:
        """Each trial starts a worker, which takes seconds on a busy card."""
        imported = self._imported() or None
        if worker := self._trial(imported, inits):
            return imported, worker
        everything = frozenset(self.access.own)
        with self.start([*self.access.shared, *everything]) as probe:
            opened = self._load(probe, everything, inits, watch=True).opened
        seen = frozenset(self.access.data[name] for name in opened if name in self.access.data)
        if seen != imported and (worker := self._trial(seen, inits)):
            return seen, worker

        def suffice(others: Collection[Path]) -> bool:
            """`seen` alone has failed already."""
            if worker := self._trial(seen.union(others), inits) if others else None:
                worker.close()
            return bool(worker)

        share = seen.union(fewest(sorted(everything - seen), suffice))  # Native code opens unseen.
        return share, self._loaded(share)

    def _imported(self) -> frozenset[Path]:
        """The modules without which the problem's file cannot even be run."""
        names = list[str]()
        with contextlib.suppress(SyntaxError, ValueError):  # The reference reports that.
            for node in ast.parse(self.command.source).body:
                if isinstance(node, ast.Import):
                    names += [alias.name for alias in node.names]
                elif isinstance(node, ast.ImportFrom):
                    names.append(node.module or "")
        return frozenset(filter(None, (self.access.data.get(f"{name}.py") for name in names)))

    def _trial(self, share: Share, inits: list[dict[str, Any]]) -> Worker | None:
        try:
            return self._loaded(share, inits)
        except Raised as fault:
            if fault.out_of_memory:
                raise
            return None

    def _loaded(self, share: Share, inits: Sequence[dict[str, Any]] = ()) -> Worker:
        worker = self.start([*self.access.shared, *sorted(share or ())])
        try:
            self._load(worker, share, inits)
        except BaseException:
            worker.close()
            raise
        return worker

    def _load(
        self, worker: Worker, share: Share, inits: Sequence[dict[str, Any]], *, watch: bool = False
    ) -> m.ProblemLoaded:
        refusal = m.Library(failure="A problem cannot build extensions: use torch's operators.")
        worker.handlers[m.WantBuild] = lambda _: worker.post(refusal)
        command, budget = complete(self.command, self.access, share), worker.budget_s
        links = {name: worker.readable(path, name) for name, path in command.links.items()}
        update = {"links": links, "try_inits": [*inits], "watch": watch}
        loaded = worker.ask(command.model_copy(update=update), m.ProblemLoaded)
        worker.load_s = budget - worker.budget_s
        return loaded


def complete(command: m.LoadProblem, access: Access, share: Share) -> m.LoadProblem:
    data = {name: path for name, path in access.data.items() if path in (share or ())}
    variables = access.hub_environment | ({} if share is None else access.environment)
    return command.model_copy(update={"links": access.packages | data, "environment": variables})


def fewest(paths: list[Path], suffice: Callable[[list[Path]], bool]) -> list[Path]:
    """A part of `paths` that suffices, as they all do, and from which none can be taken."""
    if not paths or suffice([]):
        return []
    if len(paths) == 1:
        return paths
    left, right = paths[: len(paths) // 2], paths[len(paths) // 2 :]
    left = fewest(left, lambda part: suffice(part + right))
    return left + fewest(right, lambda part: suffice(left + part))


@functools.lru_cache(maxsize=256)
def _found(key: str) -> list[Share]:
    """Empty until the search for this key has ended."""
    return []
