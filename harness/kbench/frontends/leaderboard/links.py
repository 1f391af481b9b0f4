"""The site's addresses. Each follows from what it shows, so it outlasts a new judging."""

import hashlib
import json
import re
from collections.abc import Iterator

from kbench.frontends.leaderboard.schema import Board, Contest, Entry, Leaderboard
from kbench.frontends.leaderboard.stored import Stored

INDEX = "index.html"
# What an edit of the problem can change. A lasting address leaves it out.
_OF_VERSION = {"version", "matmul_tf32", "cudnn_tf32"}
_PAGE = re.compile(r"verdicts/[0-9a-f]{16}\.html")


def name_pages(placed: list[tuple[Contest, Entry]]) -> None:
    """From oldest to newest. A name's newest source and problem get its lasting address."""
    newest = {_lasting(*pair): _exact(*pair) for pair in placed}
    for contest, entry in placed:
        lasting, exact = _lasting(contest, entry), _exact(contest, entry)
        entry.page = lasting if newest[lasting] == exact else exact


def name_anchors(boards: list[Board]) -> None:
    """The board of a problem's newest version gets its lasting anchor."""
    taken = set()
    for board in sorted(boards, key=lambda b: -max(e.created.timestamp() for e in b.entries)):
        lasting = _digest(board.contest, _OF_VERSION)
        words = re.sub(r"\W+", "-", board.contest.problem, flags=re.A)[:60]
        board.anchor = f"{words}-{(_digest(board.contest) if lasting in taken else lasting)[:8]}"
        taken.add(lasting)


def moved(board: Leaderboard, runs: list[Stored], earlier: Leaderboard | None) -> dict[str, str]:
    """Where each address that an earlier site may have given out leads now."""
    shown = {entry.page: entry.page for _, entry in _entries(board)}
    pages = shown | {_exact(*pair): pair[1].page for pair in _entries(board)}

    def now(contest: Contest, entry: Entry) -> str:
        return pages.get(_exact(contest, entry)) or pages.get(_lasting(contest, entry), INDEX)

    found = {run.first_page: now(run.contest, run.entry) for run in runs if run.first_page}
    found |= {pair[1].page: now(*pair) for pair in (_entries(earlier) if earlier else ())}
    return {old: new for old, new in found.items() if old not in shown and _PAGE.fullmatch(old)}


def _entries(board: Leaderboard) -> Iterator[tuple[Contest, Entry]]:
    return ((one.contest, entry) for one in board.boards for entry in one.entries)


def _lasting(contest: Contest, entry: Entry) -> str:
    return f"verdicts/{_digest(contest, _OF_VERSION, entry.run, entry.own_name)}.html"


def _exact(contest: Contest, entry: Entry) -> str:
    return f"verdicts/{_digest(contest, None, entry.run, entry.own_name, entry.sha256)}.html"


def _digest(contest: Contest, without: set[str] | None = None, *more: str) -> str:
    # Without defaults, so that a condition which is added later moves no address.
    facts = contest.model_dump(exclude=without, exclude_defaults=True)
    return hashlib.sha256(json.dumps([facts, more], sort_keys=True).encode()).hexdigest()[:16]
