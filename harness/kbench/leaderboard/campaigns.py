"""What batch and agent runs add to the boards: `fast_p`, and speedup by turn."""

import re
from collections import defaultdict
from pathlib import Path

from pydantic import ValidationError

from kbench.agent import trajectory
from kbench.batch import metrics
from kbench.errors import UsageError
from kbench.leaderboard.entries import conditions_of, label
from kbench.leaderboard.schema import Attempt, Conditions, Curve, Entry, Step
from kbench.leaderboard.stored import Stored, run_name
from kbench.problem import describe

_SAMPLE = re.compile(r"sample_(\d{1,9})")


def curves(runs: list[Stored]) -> list[Curve]:
    """One for each run and card, over the first sample of each problem that it has judged."""
    firsts: dict[tuple[str, Conditions], dict[tuple[str, str], Entry]] = defaultdict(dict)
    for run in runs:
        if run.entry.run:
            problems = firsts[run.entry.run, conditions_of(run.contest)]
            problem = (run.contest.problem, run.contest.version)
            if problem not in problems or _order(run.entry) <= _order(problems[problem]):
                problems[problem] = run.entry
    found = []
    for (name, conditions), problems in sorted(firsts.items(), key=lambda item: item[0][0]):
        speedups = [entry.speedup if entry.ranked else None for entry in problems.values()]
        found.append(
            Curve(
                run=name,
                conditions=conditions,
                speedups=speedups,
                fast_p={f"{p:g}": metrics.fast_p(speedups, p) for p in metrics.THRESHOLDS},
                geometric_mean=metrics.geometric_mean(speedups),
            )
        )
    return found


def attempts(runs: list[Stored], root: Path) -> tuple[list[Attempt], list[str]]:
    """The trajectories below `root`, and a line on each that is damaged."""
    by_id = {(run.entry.run, run.entry.id): run for run in runs}
    found, skipped = [], []
    for file in sorted(root.rglob(trajectory.TRAJECTORY)):
        try:
            told = trajectory.load(file)
            steps = [
                Step(turn=number, status=turn.status, speedup=turn.speedup, ranked=turn.ranked)
                for number, turn in enumerate(told.turns, 1)
            ]
        except UsageError as error:
            skipped.append(label(str(error), 1000))
        except ValidationError as error:
            skipped.append(label(f"{file} is damaged: {describe(error)}.", 1000))
        else:
            homes = (folder.parent for folder in file.parents if folder.name == "trajectories")
            name = run_name(next(homes, file.parent), root)
            kept = by_id.get((name, told.kept.id)) if told.kept else None
            attempt = Attempt(
                run=name, model=label(told.model), problem=label(told.problem.name), steps=steps
            )
            if kept:
                attempt.card, attempt.page = kept.contest.card, kept.entry.page
            found.append(attempt)
    return found, skipped


def _order(entry: Entry) -> tuple[int, str]:
    sample = _SAMPLE.search(entry.name)
    return int(sample[1]) if sample else 0, entry.name
