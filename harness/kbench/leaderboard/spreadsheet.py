"""The boards as CSV, one row for each entry."""

import csv
import io

from kbench.leaderboard.schema import Contest, Leaderboard

_OF_ENTRY = ("rank", "run", "name", "status", "reason", "time_us", "over_floor", "id", "speedup")


def render(board: Leaderboard) -> str:
    out = io.StringIO()
    writer = csv.writer(out, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow([*Contest.model_fields, *_OF_ENTRY, "low", "high"])
    for one in board.boards:
        contest = one.contest.model_dump().values()
        for entry in one.entries:
            own = [getattr(entry, field) for field in _OF_ENTRY]
            writer.writerow(map(_inert, [*contest, *own, *(entry.interval or (None, None))]))
    return out.getvalue()


def _inert(cell: object) -> object:
    """A spreadsheet runs a cell that starts like a formula, even in quotes."""
    formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if formula else cell
