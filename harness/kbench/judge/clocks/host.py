"""Time on the host, which the card's clocks do not see: a pause hides it, so that launches are not
timed. In a model it counts, as soon as the card runs out of queued work."""

from collections.abc import Sequence

from kbench.judge.clocks.agreement import Pair, Samples

# Triton's launcher behind its autotuner, with an allocation. A C++ binding takes a fifth of it.
LAUNCHER_US = 60.0
PACE = 0.2  # By this share a host's pace changes within minutes, and with its other work.


def usual(samples: Sequence[float | None]) -> float | None:
    """The lower quartile, since a busy host only adds. None if most calls waited for the card."""
    known = sorted(sample for sample in samples if sample is not None)
    return known[len(known) // 4] if 2 * len(known) > len(samples) else None


def in_a_loop(samples: Samples) -> float | None:
    """As `usual`, but on a warm host if any calls were repeated in a loop."""
    alone = usual(samples.host)
    return alone and min([alone, *samples.loop])


def is_bound(samples: Sequence[float | None]) -> bool:
    """Whether the card had to wait for the host, so that a time follows the host's pace."""
    return usual(samples) is None


def excess(reference_us: float | None, solution_us: float | None) -> float:
    """Beyond the reference and an ordinary launcher. A side that waits has it in its time."""
    if reference_us is None or solution_us is None:
        return 0.0
    return max(solution_us - reference_us - LAUNCHER_US, 0)


def charged(times: Pair, excess_us: float) -> Pair:
    """Host and card work side by side, so the longer of the two counts."""
    return Pair(times.reference, [max(time, excess_us) for time in times.solution])
