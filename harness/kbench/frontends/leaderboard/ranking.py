"""Sort entries into boards, and rank each board."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from kbench.formats.datasets import natural
from kbench.frontends.leaderboard import links
from kbench.frontends.leaderboard.schema import Board, Contest, Entry, Interval
from kbench.frontends.leaderboard.stored import Stored


def boards(runs: list[Stored]) -> list[Board]:
    """From runs that come oldest first. A solution's newest verdict stands, never its luckiest."""
    flagged = {_without_flags(run.contest): run.contest for run in runs if run.reached_problem}
    newest: dict[Contest, dict[tuple[str, str, str], Entry]] = defaultdict(dict)
    placed = []
    for run in runs:
        guess = None if run.reached_problem else flagged.get(_without_flags(run.contest))
        placed.append((guess or run.contest, run.entry))
    links.name_pages(placed)
    for contest, entry in placed:
        newest[contest][entry.run, entry.name, entry.sha256] = entry
    # A batch brings hundreds of boards, so those that hold nothing else come last.
    of_runs = {contest for contest, keys in newest.items() if all(name for name, _, _ in keys)}
    order = sorted(
        newest, key=lambda c: (c in of_runs, c.device == "cpu", c.card, natural(c.problem))
    )
    found = [Board(contest=c, entries=rank(_told_apart(list(newest[c].values())))) for c in order]
    links.name_anchors(found)
    return found


def rank(entries: Iterable[Entry]) -> list[Entry]:
    """By their own times, since each has timed the reference anew and would carry its noise."""
    ordered = sorted(entries, key=lambda e: (not e.ranked, e.time_us or math.inf, e.name, e.run))
    # One bar for all, since not every entry was judged where the same libraries were installed.
    bar_us = min((e.gain * e.time_us for e in ordered if e.gain and e.time_us), default=None)
    result = []
    intervals = (e.time_interval_us if e.ranked and e.time_us else None for e in ordered)
    for entry, place in zip(ordered, ranks(intervals), strict=True):
        standing: dict[str, object] = {"rank": None}
        if place is not None and entry.time_us:
            standing = {"rank": place, "over_best": entry.time_us / (ordered[0].time_us or 1)}
        if bar_us and entry.time_us:
            standing["gain"] = bar_us / entry.time_us
        result.append(entry.model_copy(update=standing))
    return result


def ranks(intervals: Iterable[Interval | None], first: int = 1) -> Iterator[int | None]:
    """Of times in ascending order. One without an interval gets none.

    A time ties with the fastest of the group above it if their intervals overlap. Ties do not
    chain: else a board of many close entries would be one tie from end to end.
    """
    place, leader_high = 0, 0.0
    for position, interval in enumerate(intervals, first):
        if interval and interval[0] > leader_high:
            place, leader_high = position, interval[1]
        yield place if interval else None


def places(entries: list[Entry]) -> list[str]:
    """Each entry's rank as it is shown: `=2` for a tie, and a dash for none."""
    sharing = Counter(entry.rank for entry in entries)
    return [f"{'=' if sharing[e.rank] > 1 else ''}{e.rank}" if e.rank else "–" for e in entries]


def _without_flags(contest: Contest) -> Contest:
    return contest.model_copy(update={"matmul_tf32": False, "cudnn_tf32": False})


def _told_apart(entries: list[Entry]) -> list[Entry]:
    """Different sources under one name get the start of their hash."""
    count = Counter((entry.run, entry.name) for entry in entries)
    return [
        e.model_copy(update={"name": e.name + e.hash_suffix}) if count[e.run, e.name] > 1 else e
        for e in entries
    ]
