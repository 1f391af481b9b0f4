"""The figures of a run."""

from collections import defaultdict
from pathlib import Path
from typing import Literal

from kbench.errors import UsageError
from kbench.frontends.batch import changes, exports, figures, scores, turns
from kbench.frontends.batch.changes import Comparison
from kbench.frontends.batch.exports import Problems
from kbench.frontends.batch.figures import Answer, Countings
from kbench.frontends.batch.folder import Listed
from kbench.frontends.batch.samples import PUBLISHED_SIZES, Run, Sample
from kbench.frontends.batch.scores import Score
from kbench.frontends.batch.turns import Step
from kbench.schema.verdict import Record, Status


class Level(Countings):
    """Of an agent's run, `ranked` and `all_correct` count the best of each sample's turns."""

    level: str
    backward: bool = False
    """Whether its verdicts cover the backward pass too."""
    problems: int
    """What `fast_p` divides by."""
    answered: int
    """Problems with a verdict."""
    samples: int
    first_turn: Step | None
    """Of an agent's run, as are the next two."""
    by_turn: list[Step]
    by_tokens: list[Step]


class Failure(Record):
    level: str
    status: Status
    cause: str
    count: int
    example: str
    message: str


class Solution(Record):
    level: str
    problem: str
    sample: int
    solution: str
    status: Status
    speedup: float | None
    ranked: bool
    summary: str
    id: str


class Report(Record):
    schema_version: Literal[1] = 1
    run: str
    rules: list[str]
    cards: list[str]
    levels: list[Level]
    failures: list[Failure]
    not_judged: list[Listed]
    warnings: list[str]
    comparison: Comparison | None
    solutions: list[Solution]
    scores: list[Score] = []  # noqa: RUF012
    """On problems of flashinfer-bench, SOL-ExecBench and GPU MODE."""


def build(
    run: Run,
    *,
    level: int | None = None,
    answered_only: bool = False,
    against: Path | None = None,
    baseline_author: str = scores.BASELINE_AUTHOR,
) -> Report:
    run.require_verdicts()
    levels, told = run.by_level(), turns.load(run.folder.path)
    if level is not None:
        if f"level{level}" not in levels:
            raise UsageError(f"The run has no level {level}. It has: {', '.join(levels)}.")
        levels = {f"level{level}": levels[f"level{level}"]}
    comparison = _comparison(run, levels, against)
    chosen = [s for problems in levels.values() for samples in problems.values() for s in samples]
    return Report(
        run=str(run.folder.path),
        rules=sorted({sample.rules for sample in chosen}),
        cards=sorted({sample.card for sample in chosen}),
        levels=[
            _level(name, problems, _divisor(run, name, problems, answered_only), told)
            for name, problems in levels.items()
        ],
        failures=_failures(chosen),
        not_judged=run.not_judged,
        warnings=_warnings(run, levels, chosen) + told.warnings,
        comparison=comparison,
        solutions=[_solution(sample) for sample in chosen],
        scores=scores.of(run.suite_verdicts() if level is None else [], baseline_author),
    )


def _divisor(run: Run, level: str, problems: Problems, answered_only: bool) -> int:
    if answered_only:
        return sum(map(bool, problems.values()))
    if whole := run.file_names(level):
        return len(whole.keys() | problems.keys())
    return max(PUBLISHED_SIZES.get(level, 0), len(problems))


def _level(name: str, problems: Problems, divisor: int, told: turns.Turns) -> Level:
    answered = [samples for samples in problems.values() if samples]
    answers = [
        [Answer(s.number, s.result.correctness, s.ranked, s.speedup) for s in samples]
        for samples in answered
    ]
    timed = all(sample.mode == "full" for samples in answered for sample in samples)
    by_turn, by_tokens = told.steps(problems, divisor)
    return Level(
        level=name,
        backward=any(sample.backward for samples in answered for sample in samples),
        problems=divisor,
        answered=len(answered),
        samples=sum(map(len, answered)),
        first_turn=by_turn[0] if by_turn else None,
        by_turn=by_turn,
        by_tokens=by_tokens,
        **dict(figures.count(answers, divisor, timed=timed)),
    )


def _failures(chosen: list[Sample]) -> list[Failure]:
    groups: dict[tuple[str, Status, str], list[Sample]] = defaultdict(list)
    for sample in chosen:
        if sample.cause:
            groups[sample.level, sample.status, sample.cause].append(sample)
    found = [
        Failure(
            level=level,
            status=status,
            cause=cause,
            count=len(group),
            example=f"{group[0].problem} {group[0].name}",
            message=group[0].summary,
        )
        for (level, status, cause), group in groups.items()
    ]
    return sorted(found, key=lambda failure: (failure.level, -failure.count))


def _comparison(run: Run, levels: dict[str, Problems], against: Path | None) -> Comparison | None:
    kept = run.folder.path / exports.EARLIER_RESULTS
    if against is None:
        try:
            usable = len(run.by_level()) == 1 and kept.is_file()
            return changes.compare(next(iter(levels.values())), kept) if usable else None
        except UsageError:
            return None  # It was not asked for, so it must not cost the report.
    if len(levels) > 1:
        raise UsageError(f"{against} holds one level, and the run has several. Pass --level.")
    return changes.compare(next(iter(levels.values())), against)


def _warnings(run: Run, levels: dict[str, Problems], chosen: list[Sample]) -> list[str]:
    found = list(run.damaged.values())
    if run.not_judged:
        found.append(
            f"Solutions without a verdict: {len(run.not_judged)}. The figures lack them until "
            "`kbench eval` has judged them."
        )
    groups = [samples for problems in levels.values() for samples in problems.values() if samples]
    if late := sum(samples[0].number > 0 for samples in groups):
        found.append(f"Problems with samples but no sample 0, which fast_p needs: {late}.")
    if mixed := [g[0].problem for g in groups if len({sample.hashes[0] for sample in g}) > 1]:
        found.append(f"Judged against several versions of the problem: {', '.join(mixed[:10])}.")
    for what in ("rules", "mode", "card"):
        if len(values := sorted({getattr(sample, what) for sample in chosen})) > 1:
            found.append(f"The verdicts differ in {what}: {', '.join(values)}.")
    return found


def _solution(sample: Sample) -> Solution:
    return Solution(
        level=sample.level,
        problem=sample.problem,
        sample=sample.number,
        solution=sample.name,
        status=sample.status,
        speedup=sample.speedup,
        ranked=sample.ranked,
        summary=sample.summary,
        id=sample.path.name,
    )
