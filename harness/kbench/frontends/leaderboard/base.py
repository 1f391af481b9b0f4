"""What the gate holds a tree against: another tree, or an earlier leaderboard."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Protocol

from kbench.errors import UsageError
from kbench.frontends.leaderboard import schema, tree
from kbench.frontends.leaderboard.entries import label
from kbench.frontends.leaderboard.judging import Judge, Result, version_of
from kbench.frontends.leaderboard.ranking import hash_suffix
from kbench.frontends.leaderboard.schema import Entry, NotJudged
from kbench.frontends.leaderboard.tree import Solution

Key = tuple[str, str]


class Base(Protocol):
    @property
    def solutions(self) -> Iterable[Key]: ...

    def unchanged(self, solution: Solution) -> bool:
        """Whether there is nothing to compare, because both sides would run the same."""

    def result(self, key: Key) -> Result: ...


def open_base(place: str, folder: Path, judge: Judge, out: Path) -> Base:
    """`folder` is where a git revision keeps its solutions."""
    file = Path(place, schema.FILE) if os.path.isdir(place) else Path(place)
    if os.path.isfile(file) or place.endswith(".json"):
        if file.resolve() == (out / schema.FILE).resolve():
            # A slower result would become the base, and pass at the second try.
            raise UsageError(f"This run would replace its base, {file}. Pass another --out.")
        return _Recorded(file, judge)
    found = tree.read(place, folder)
    if os.path.isdir(place) and not found.solutions:
        raise UsageError(f"The base {place} holds no <problem>/<name>/solution.py.")
    return _Sources(found, judge)


class _Sources:
    """Judged now, on the same card as the change."""

    def __init__(self, found: tree.Tree, judge: Judge) -> None:
        self.solutions, self._judge = found.solutions, judge

    def unchanged(self, solution: Solution) -> bool:
        return self.solutions.get(solution.key) == solution

    def result(self, key: Key) -> Result:
        return self._judge.measure(self.solutions[key])


class _Recorded:
    """Figures from another day. They show what a new driver, torch or kbench has changed."""

    def __init__(self, file: Path, judge: Judge) -> None:
        wanted = (judge.card.device, label(judge.card.name), judge.options.precision, "kbench")
        self.solutions: dict[Key, dict[str, Entry]] = {}
        for board in schema.load(file).boards:
            c = board.contest
            for entry in sorted(board.entries, key=lambda entry: entry.created.timestamp()):
                if (c.device, c.card, c.precision, c.rules) == wanted and not entry.run:
                    name = entry.name.removesuffix(hash_suffix(entry))
                    self.solutions.setdefault((c.problem, name), {})[c.version] = entry
        if not self.solutions:
            raise UsageError(
                f"{file} has no solution judged on {judge.card.name} at precision "
                f"{judge.options.precision}. Pass a git revision or a folder as the base."
            )

    def unchanged(self, solution: Solution) -> bool:
        return False

    def result(self, key: Key) -> Result:
        problem, name = key
        reason = "It was judged on another version of the problem."
        other = NotJudged(problem=problem, name=name, reason=reason, exit_code=2)
        return self.solutions[key].get(version_of(problem) or "", other)
