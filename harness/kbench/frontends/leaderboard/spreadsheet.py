"""The boards as CSV, one row for each entry."""

import csv
import io

from kbench.frontends.leaderboard.schema import Contest, Leaderboard
from kbench.schema import text

_OF_ENTRY = ("rank", "run", "name", "status", "reason", "time_us", "over_floor", "id", "speedup")


def render(board: Leaderboard) -> str:
    out = io.StringIO()
    writer = csv.writer(out, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow([*Contest.model_fields, *_OF_ENTRY, "low", "high"])
    for one in board.boards:
        contest = one.contest.model_dump().values()
        for entry in one.entries:
            own = [getattr(entry, field) for field in _OF_ENTRY]
            cells = [*contest, *own, *(entry.interval or (None, None))]
            writer.writerow(text.inert(cell) if isinstance(cell, str) else cell for cell in cells)
    return out.getvalue()
