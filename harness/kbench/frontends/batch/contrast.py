"""Two runs side by side, by problem: how much more often B is right, and how much faster."""

import math
from collections.abc import Callable, Iterable
from statistics import fmean
from typing import Literal

from kbench.errors import UsageError
from kbench.frontends.batch import metrics
from kbench.frontends.batch.samples import Run, Sample
from kbench.schema import stats
from kbench.schema.verdict import Record

Estimate = tuple[float, float, float]
"""A value, and the ends of its 95% interval."""


class Pair(Record):
    problem: str
    samples_a: int
    samples_b: int
    correct_a: int
    correct_b: int
    speedup_a: float | None
    """The geometric mean over the samples that count."""
    speedup_b: float | None
    ratio: float | None
    """B's speedup over A's."""
    ratio_low: float | None
    """With `ratio_high`, the 95% interval of the timing alone, for these very solutions."""
    ratio_high: float | None


class Difference(Record):
    counting: Literal["ranked", "all correct"]
    pass_a: float
    """pass@1 over the problems of both runs."""
    pass_b: float
    pass_gain: Estimate
    """B's less A's."""
    timed_problems: int
    """Those that have a speedup in both runs."""
    speed_ratio: Estimate | None
    """The geometric mean of their ratios."""
    problems: list[Pair]


class Contrast(Record):
    schema_version: Literal[1] = 1
    a: str
    b: str
    differences: list[Difference]
    warnings: list[str]


def build(a: Run, b: Run, level: int | None = None) -> Contrast:
    left, right = _by_problem(a, level), _by_problem(b, level)
    both = [problem for problem in left if problem in right]
    changed = [p for p in both if len({s.hashes[0] for s in left[p] + right[p]}) > 1]
    mixed = [p for p in both if len({s.backward for s in left[p] + right[p]}) > 1]
    if both and mixed == both:
        raise UsageError("One run was judged with --backward and one without: they do not compare.")
    pairs = [(left[p], right[p]) for p in both if p not in changed + mixed]
    apart = []
    if not all(ours[0].backward for ours, _ in pairs):
        apart = [ours[0].problem for ours, _ in pairs if ours[0].backward]
        pairs = [pair for pair in pairs if not pair[0][0].backward]
    if not pairs:
        what = "the same version of a problem" if both else "one problem"
        raise UsageError(f"{a.folder.path} and {b.folder.path} have not answered {what} in common.")
    left_out = {
        "only in A": [p for p in left if p not in right],
        "only in B": [p for p in right if p not in left],
        "judged in several versions": changed,
        "judged with the backward pass, unlike the rest": mixed + apart,
    }
    warnings = [*a.damaged.values(), *b.damaged.values()]
    warnings += [
        f"Left out, as {why}: {len(found)} ({', '.join(found[:10])})."
        for why, found in left_out.items()
        if found
    ]
    if missing := len(a.not_judged) + len(b.not_judged):
        warnings.append(f"Solutions without a verdict, which the figures lack: {missing}.")
    samples = [sample for ours, theirs in pairs for sample in ours + theirs]
    for what in ("rules", "precision", "mode", "card"):
        if len(values := sorted({getattr(sample, what) for sample in samples})) > 1:
            warnings.append(f"The verdicts differ in {what}: {', '.join(values)}.")
    differences = [_difference("all correct", pairs, lambda sample: sample.result.correctness)]
    if all(sample.mode == "full" for sample in samples):
        differences.insert(0, _difference("ranked", pairs, lambda sample: sample.ranked))
    if any(difference.timed_problems == 1 for difference in differences):
        warnings.append("With one problem, the interval of the speed covers its timing alone.")
    names = {"a": str(a.folder.path), "b": str(b.folder.path)}
    return Contrast(**names, differences=differences, warnings=warnings)


def _by_problem(run: Run, level: int | None) -> dict[str, list[Sample]]:
    run.require_verdicts()
    levels = [
        found for name, found in run.by_level().items() if not level or name == f"level{level}"
    ]
    return {problem: samples for found in levels for problem, samples in found.items() if samples}


def _difference(
    counting: Literal["ranked", "all correct"],
    groups: list[tuple[list[Sample], list[Sample]]],
    counts: Callable[[Sample], bool],
) -> Difference:
    pairs = [_pair(a, b, counts) for a, b in groups]
    shares = [(p.correct_a / p.samples_a, p.correct_b / p.samples_b) for p in pairs]
    ratios = [(p.ratio, p.ratio_low or 0, p.ratio_high or 0) for p in pairs if p.ratio]
    return Difference(
        counting=counting,
        pass_a=fmean(a for a, _ in shares),
        pass_b=fmean(b for _, b in shares),
        pass_gain=metrics.paired_gain([b - a for a, b in shares]),
        timed_problems=len(ratios),
        speed_ratio=_over_problems(ratios) if ratios else None,
        problems=pairs,
    )


def _pair(a: list[Sample], b: list[Sample], counts: Callable[[Sample], bool]) -> Pair:
    ours, theirs = _speed(filter(counts, a)), _speed(filter(counts, b))
    ratio = low = high = None
    if ours and theirs:
        inverse = (1 / ours[0], 1 / ours[2], 1 / ours[1])
        ratio, low, high = (mean**2 for mean in stats.combine([theirs, inverse]))
    return Pair(
        problem=a[0].problem,
        samples_a=len(a),
        samples_b=len(b),
        correct_a=sum(map(counts, a)),
        correct_b=sum(map(counts, b)),
        speedup_a=ours[0] if ours else None,
        speedup_b=theirs[0] if theirs else None,
        ratio=ratio,
        ratio_low=low,
        ratio_high=high,
    )


def _speed(samples: Iterable[Sample]) -> Estimate | None:
    timed = [(s.speedup, *(s.interval or (s.speedup, s.speedup))) for s in samples if s.speedup]
    return stats.combine(timed) if timed else None


def _over_problems(ratios: list[Estimate]) -> Estimate:
    """Student's interval over the problems, and never narrower than that of the timing."""
    mean, low, high = stats.combine(ratios)
    reach = math.exp(metrics.mean_reach([math.log(r[0]) for r in ratios])) if ratios[1:] else 1
    return mean, min(low, mean / reach), max(high, mean * reach)
