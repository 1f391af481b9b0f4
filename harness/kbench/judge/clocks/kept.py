"""Whether the reference's time that a prepared problem keeps can stand for the rest of a timing.

The first round beside the solution may decide. Once it stands, the reference only answers.
"""

from statistics import median
from typing import Literal

from kbench.devices.base import Clock
from kbench.judge.clocks import host, stopping
from kbench.judge.clocks.agreement import Samples

Standing = Literal["stands", "unused", "too slow"]


def standing(
    kept: Samples, live: Samples, solution: Samples, clock: Clock, *, shapes: int, ahead: bool
) -> Standing:
    """With `ahead`, the reference is so slow that it has answered the further rounds already."""
    now = min(live.stopwatch)
    if not host.is_bound(kept.host):
        # So small a drift averages out over many shapes. It would show in a lone one's figure.
        drift = clock.slack.share * now + 2 * clock.offset_us
        is_same = abs(now - median(kept.stopwatch)) <= drift
        return "stands" if is_same and stopping.crowd(shapes) > 1 else "unused"
    # A busy host would raise the speedup, unless it slows the solution too.
    if not ahead and host.is_bound(solution.host):
        return "unused"
    longest = (1 + max(clock.drift, 2 * host.PACE)) * now
    return "stands" if median(kept.stopwatch) <= longest else "too slow"
