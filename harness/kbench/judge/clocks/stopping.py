"""When a shape has been timed for long enough."""

import math
from typing import Literal

from kbench.devices.base import Patience
from kbench.judge.clocks.agreement import Pair
from kbench.schema import stats

LEAST_CALLS = 20
MAX_CALLS = 2000
LONG_US = 20_000  # A call of this length needs no warming up.
VAGUE_S = 2.0  # The patience while the figure says next to nothing.
CLEARLY_SLOWER = 0.5  # Below this speedup there is no gain to forge, and no need for precision.
STEADY_CALLS = 8  # Enough for long calls whose times hardly vary.
_QUICK_S = 0.15  # After this long, an interval of `_FAIR` is good enough.
_FAIR = 0.015
_FEW_SHAPES = 4  # More share the time and the precision of these: their errors average out.
_VAGUE = 1.5  # The ratio of the ends of such an interval.

Reason = Literal["clearly slower", "precise", "out of patience"]


def crowd(shapes: int) -> float:
    """By how much each shape's share of the time is shorter than that of a lone one."""
    return max(shapes / _FEW_SHAPES, 1)


def reason(
    times: Pair,
    calls: int,
    spent_s: float,
    patience: Patience,
    offset_us: float,
    disturbed: bool,
    shapes: int = 1,
) -> Reason | None:
    """None: go on. A `disturbed` solution may only seem slow."""
    spent_s, fair = spent_s * crowd(shapes), _FAIR * math.sqrt(crowd(shapes))
    _, low, high = stats.speedup(times.reference, times.solution, offset_us)
    took_long, steady = spent_s > _QUICK_S, calls >= STEADY_CALLS
    if high < CLEARLY_SLOWER and (took_long or steady) and (spent_s > VAGUE_S or not disturbed):
        return "clearly slower"
    if calls < LEAST_CALLS:
        narrow = stats.narrow_enough(times.reference, times.solution, fair)
        return "precise" if took_long and steady and narrow else None
    close = low <= 1 <= high
    width = fair if took_long and not close else stats.NARROW
    if stats.narrow_enough(times.reference, times.solution, width):
        return "precise"
    most_s = VAGUE_S if high > _VAGUE * low else patience.close_s if close else patience.usual_s
    return "out of patience" if spent_s > most_s or calls >= MAX_CALLS else None
