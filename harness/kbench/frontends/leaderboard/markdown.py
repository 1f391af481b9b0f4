"""The job summary. A stranger's text stands only in code spans, where nothing is markup."""

import re
from collections.abc import Iterator

from kbench.frontends.leaderboard import figures
from kbench.frontends.leaderboard.ranking import places
from kbench.frontends.leaderboard.schema import Board, Gate, Leaderboard
from kbench.schema import text

_MOST_ROWS = 50
_MOST_BYTES = 900_000  # GitHub drops a summary of more than 1 MiB.


def render(board: Leaderboard) -> str:
    kept, size = [], 0
    for line in _lines(board):
        size += len(line.encode()) + 1
        if size > _MOST_BYTES:
            kept += ["", "The rest is on the site."]
            break
        kept.append(line)
    return "\n".join(kept) + "\n"


def code(content: str) -> str:
    """One line of text as a code span in a table's cell."""
    if not content.strip():
        return ""
    fence = "`" * (1 + max(map(len, re.findall("`+", content)), default=0))
    return f"{fence} {content} {fence}".replace("|", "\\|")


def _lines(board: Leaderboard) -> Iterator[str]:
    yield "# kbench leaderboard"
    if board.gate:
        yield from _gate(board.gate)
    if board.skipped:
        yield from _table("Skipped files", ["why"], [[code(line)] for line in board.skipped])
    for one in board.boards:
        yield from _board(one)
    if board.curves:
        columns = ["run", "on", "problems", *(f"fast_{p}" for p in board.curves[0].fast_p)]
        rows = [
            [code(c.run), code(", ".join(figures.conditions(c.conditions))), str(c.problems)]
            + [f"{share:.0%}" for share in c.fast_p.values()]
            for c in board.curves
        ]
        yield from _table("Runs", columns, rows)
    if missing := board.missing:
        rows = [[code(f"{n.problem}/{n.name}"), code(n.reason)] for n in missing]
        yield from _table("Not judged here", ["solution", "why"], rows)


def _gate(gate: Gate) -> Iterator[str]:
    title = f"The gate {'passed' if gate.passed else 'failed'} against {code(gate.base)}"
    rows = [
        [
            code(f"{c.problem}/{c.name}"),
            f"**{c.outcome}**" if c.fails else c.outcome,
            code(c.detail),
        ]
        for c in gate.changes
        if c.outcome != "unchanged"
    ]
    yield from _table(title, ["solution", "outcome", "detail"], rows)
    yield from ("", f"Unchanged solutions: {len(gate.changes) - len(rows)}.")


def _board(board: Board) -> Iterator[str]:
    facts = ", ".join(figures.conditions(board.contest))
    columns = ["rank", "solution", "speedup", "95% interval", "time", "over the floor", "note"]
    rows = [
        [
            place,
            code(f"{e.run}/{e.name}" if e.run else e.name),
            f"**{figures.times(e.speedup)}**" if e.ranked else figures.times(e.speedup),
            figures.interval(e.interval),
            text.duration(e.time_us),
            figures.times(e.over_floor),
            "" if e.ranked else f"{e.status}, unranked: {code(e.reason or '')}",
        ]
        for place, e in zip(places(board.entries), board.entries, strict=True)
    ]
    yield from _table(f"{code(board.contest.problem)} on {code(facts)}", columns, rows)


def _table(title: str, columns: list[str], rows: list[list[str]]) -> Iterator[str]:
    yield from ("", f"## {title}", "")
    if rows:
        for row in (columns, ["---"] * len(columns), *rows[:_MOST_ROWS]):
            yield f"| {' | '.join(row)} |"
    if len(rows) > _MOST_ROWS:
        yield from ("", f"{len(rows) - _MOST_ROWS} more are on the site.")
