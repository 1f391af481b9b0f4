"""The parts of a report as flat rows, and as CSV."""

import csv
import io
from typing import Any, Literal

from kbench.errors import UsageError
from kbench.frontends.batch import metrics
from kbench.frontends.batch.changes import Change
from kbench.frontends.batch.report import Failure, Report, Solution
from kbench.schema import text

Section = Literal["levels", "failures", "changes", "solutions"]
Row = dict[str, Any]


def level_rows(report: Report) -> list[Row]:
    """Two rows for each timed level, all with the same columns."""
    ks = sorted({k for level in report.levels for k in level.all_correct.pass_at_k}, key=int)
    rows = []
    for level in report.levels:
        for counting, figures in (("ranked", level.ranked), ("all correct", level.all_correct)):
            if figures:
                shares = figures.fast_p or {}
                rows.append(
                    {"level": level.level, "counting": counting}
                    | level.model_dump(include={"problems", "answered", "samples"})
                    | {"correct": figures.correct}
                    | {f"fast_{p:g}": shares.get(str(p)) for p in metrics.THRESHOLDS}
                    | {"geometric_mean": figures.geometric_mean}
                    | {f"pass@{k}": figures.pass_at_k.get(k) for k in ks}
                )
    return rows


def as_csv(report: Report, section: Section) -> str:
    if section == "levels":
        rows = level_rows(report)
        columns = list(rows[0])
    elif section == "failures":
        rows, columns = [f.model_dump() for f in report.failures], list(Failure.model_fields)
    elif section == "solutions":
        rows, columns = [s.model_dump() for s in report.solutions], list(Solution.model_fields)
    elif report.comparison:
        rows = [change.model_dump() for change in report.comparison.changes]
        columns = list(Change.model_fields)
    else:
        raise UsageError("There is nothing to compare with. Pass --against.")
    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    writer.writerows([columns, *([_cell(row[column]) for column in columns] for row in rows)])
    return output.getvalue()


def _cell(value: object) -> object:
    return text.printable(text.inert(value)) if isinstance(value, str) else value
