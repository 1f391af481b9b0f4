"""The time that no solution which reads every input and weight can beat by much."""

import torch

from kbench.device import driver
from kbench.judge.bench import Bench
from kbench.schema.problem import Shape

# Dense 16-bit operations per multiprocessor and cycle, by compute capability.
_PEAK = {
    (7, 0): 1024,
    (7, 5): 1024,
    (8, 0): 2048,
    (8, 6): 1024,
    (8, 9): 1024,
    (9, 0): 4096,
    (10, 0): 8192,
}


def microseconds(bench: Bench, shape: Shape, moved_bytes: int) -> float | None:
    if not bench.clock.bytes_per_us:
        return None  # The CPU's small shapes stay in its caches.
    weights = sum(weight.value.nbytes for weight in bench.model.weights)
    moving = (moved_bytes + weights) / bench.clock.bytes_per_us
    card = torch.cuda.get_device_properties(0)
    if not shape.flops or (card.major, card.minor) not in _PEAK:
        return moving
    rate = _PEAK[card.major, card.minor] * card.multi_processor_count * driver.clock_hz()
    return max(moving, shape.flops / rate * 1e6)
