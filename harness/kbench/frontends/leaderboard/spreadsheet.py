"""The boards as CSV, one row for each entry."""

import csv
import io

from kbench.frontends.leaderboard.schema import Contest, Leaderboard
from kbench.schema import text

_OF_CONTEST = [name for name in Contest.model_fields if name != "backward"]  # That comes last.
_OF_ENTRY = ("rank", "run", "name", "status", "reason", "time_us", "over_floor", "id", "speedup")


def render(board: Leaderboard) -> str:
    out = io.StringIO()
    writer = csv.writer(out, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow([*_OF_CONTEST, *_OF_ENTRY, "low", "high", "backward"])
    for one in board.boards:
        contest = [getattr(one.contest, field) for field in _OF_CONTEST]
        for entry in one.entries:
            own = [getattr(entry, field) for field in _OF_ENTRY]
            cells = [*contest, *own, *(entry.interval or (None, None)), one.contest.backward]
            writer.writerow(text.inert(cell) if isinstance(cell, str) else cell for cell in cells)
    return out.getvalue()
