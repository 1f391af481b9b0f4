"""Decide whether one solution got worse. It sees only entries, so plain numbers can test it."""

from collections.abc import Callable

from kbench.frontends.leaderboard.duel import time_ratio
from kbench.frontends.leaderboard.judging import Result, passed
from kbench.frontends.leaderboard.schema import Change, Entry, NotJudged, Outcome

# A verdict's interval covers the scatter within one run, and can be 0.1% wide, while two runs
# differ by 1 to 2%. This lies midway between no change and the 10% that must be caught.
LEAST_CHANGE = 0.05
ROUNDS = 3  # A suspect fails only if it is worse in each.

Round = tuple[Result, Result]  # The base, then the change.


def check(
    key: tuple[str, str], first: Round, again: Callable[[], Round], least: float = LEAST_CHANGE
) -> Change:
    """`again` judges both sides anew. It is called only while the change looks worse."""
    ratios: list[float] = []
    for number in range(ROUNDS):
        base, head = again() if number else first
        outcome, detail, ratio = _weigh(base, head, least)
        ratios += [] if ratio is None else [ratio]
        # One wrong answer is proof, even if a race makes the next one right.
        proven = isinstance(head, Entry) and head.status == "incorrect"
        if proven or outcome not in ("slower", "broken", "unranked"):
            break
    if len(ratios) > 1:
        detail += f" (by round: {', '.join(f'{ratio - 1:+.1%}' for ratio in ratios)})"
    return Change(problem=key[0], name=key[1], outcome=outcome, detail=detail, ratios=ratios)


def _weigh(base: Result, head: Result, least: float) -> tuple[Outcome, str, float | None]:
    if isinstance(head, NotJudged):
        # Else a change could leave the gate behind by claiming to be for another machine.
        return "not_compared" if passed(base) or head.exit_code else "elsewhere", head.reason, None
    if isinstance(base, NotJudged):
        return "not_compared" if base.exit_code else "new", f"The base: {base.reason}", None
    if head.status != "passed":
        outcome: Outcome = "broken" if base.status == "passed" else "still_failing"
        return outcome, f"{head.status}: {head.reason}", None
    if base.status != "passed":
        return "fixed", f"It was {base.status}.", None
    if base.ranked and not head.ranked:
        return "unranked", f"It is no longer ranked: {head.reason}.", None
    ratio = time_ratio(head, base)
    if ratio is None:
        return "not_compared", "One side has no times.", None
    detail = f"{ratio.value - 1:+.1%} in time, {base.time_us:.1f} µs to {head.time_us:.1f} µs"
    if ratio.value > 1 + least and ratio.low > 1:
        return "slower", detail, ratio.value
    if ratio.value < 1 / (1 + least) and ratio.high < 1:
        return "faster", detail, ratio.value
    if abs(ratio.value - 1) > least:
        detail += f", but the noise spans {ratio.low - 1:+.1%} to {ratio.high - 1:+.1%}"
    return "same", detail, ratio.value
