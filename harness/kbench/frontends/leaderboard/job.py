"""The story of one leaderboard: read, judge what is new, gate, rank, write."""

import os
from collections import defaultdict
from datetime import UTC, datetime
from pathlib import Path

from kbench.errors import MachineError, UsageError
from kbench.frontends.leaderboard import campaigns, gate, outputs, ranking, stored, tree
from kbench.frontends.leaderboard.base import Base, Key, open_base
from kbench.frontends.leaderboard.entries import label
from kbench.frontends.leaderboard.judging import Judge, Result, version_of
from kbench.frontends.leaderboard.schema import Change, Entry, Gate, Leaderboard, NotJudged
from kbench.frontends.leaderboard.stored import Stored
from kbench.frontends.leaderboard.tree import Solution, Tree


def from_stored(runs: Path, out: Path) -> Leaderboard:
    """Rank every stored run, and judge nothing."""
    outputs.check(out)
    found, skipped = stored.read_all(runs)
    board = _rank(found, runs, skipped)
    if not board.boards and not board.attempts:
        raise UsageError(" ".join([f"There is no full verdict under {runs}.", *skipped[:3]]))
    outputs.write(board, found, out)
    return board


def from_tree(
    place: str,
    judge: Judge,
    out: Path,
    *,
    again: bool = False,
    against: str | None = None,
    least_change: float = gate.LEAST_CHANGE,
) -> Leaderboard:
    """Rank the solutions at `place` as they are now, with the batch and agent runs."""
    outputs.check(out)
    head = tree.read(place)
    if not head.solutions:
        nothing = f"There is no <problem>/<name>/solution.py in {place}."
        raise UsageError(" ".join([nothing, *head.skipped[:3]]))
    folder = Path(place) if os.path.isdir(place) else tree.FOLDER
    base = open_base(against, folder, judge, out) if against is not None else None

    earlier, skipped = stored.read_all(judge.runs)
    current = _of_tree(earlier, head)
    results: dict[Key, Result] = {}
    for key, solution in head.solutions.items():
        compared = base and key in base.solutions and not base.unchanged(solution)
        held = [run for run in current[key] if judge.holds(run)]
        if held and not again and not compared:
            results[key] = held[-1].entry
    due = [solution for key, solution in head.solutions.items() if key not in results]
    results |= {s.key: result for s, result in zip(due, judge.enter_all(due), strict=True)}
    changes = _changes(head, base, results, judge, least_change) if base else []

    shown = [run for run in earlier if run.entry.run]
    shown += [run for runs in current.values() for run in runs] + judge.new
    board = _rank(shown, judge.runs, head.skipped + skipped)
    board.not_judged = [result for result in results.values() if isinstance(result, NotJudged)]
    if len(board.not_judged) == len(results):
        for item in board.not_judged:  # A job that could judge nothing has not succeeded.
            item.exit_code = item.exit_code or MachineError.exit_code
    if against is not None:
        passed = not any(change.fails for change in changes)
        board.gate = Gate(
            base=label(against), least_change=least_change, passed=passed, changes=changes
        )
    outputs.write(board, shown, out)
    return board


def _of_tree(runs: list[Stored], head: Tree) -> dict[Key, list[Stored]]:
    """The runs, on any card, of each solution's present source and problem."""
    versions = {problem: version_of(problem) for problem in {key[0] for key in head.solutions}}
    wanted = {key: (s.sha256, versions.get(s.problem)) for key, s in head.solutions.items()}
    found = defaultdict(list)
    for run in runs:
        key = (run.contest.problem, run.entry.name)
        if not run.entry.run and wanted.get(key) == (run.entry.sha256, run.contest.version):
            found[key].append(run)
    return found


def _changes(
    head: Tree, base: Base, results: dict[Key, Result], judge: Judge, least: float
) -> list[Change]:
    def change(solution: Solution) -> Change:
        key, result = solution.key, results[solution.key]
        if key not in base.solutions:
            state = result.status if isinstance(result, Entry) else "not judged"
            return Change(problem=key[0], name=key[1], outcome="new", detail=state)
        if base.unchanged(solution):
            return Change(problem=key[0], name=key[1], outcome="unchanged")
        first = (base.result(key), result)
        return gate.check(key, first, lambda: (base.result(key), judge.enter(solution)), least)

    gone = [key for key in base.solutions if key not in head.solutions]
    changes = [change(solution) for solution in head.solutions.values()]
    changes += [Change(problem=problem, name=name, outcome="removed") for problem, name in gone]
    return sorted(changes, key=lambda item: not item.fails)


def _rank(shown: list[Stored], runs: Path, skipped: list[str]) -> Leaderboard:
    attempts, damaged = campaigns.attempts(shown, runs)
    curves, unread = campaigns.curves(shown)
    return Leaderboard(
        created=datetime.now(UTC),
        boards=ranking.boards(shown),
        curves=curves,
        attempts=attempts,
        skipped=skipped + damaged + unread,
    )
