"""A few numbers that stand for a tensor, so that two processes can tell whether theirs agree.

Each is a sum of elements under pseudo-random weights. So the distance between two sketches is about
that between their tensors, however few elements differ. Sketches serve feedback, never a status.
"""

import math
from collections.abc import Sequence

import torch

from kbench.protocol.messages import Value

SIZE = 127  # A prime, so that it lines up with no tile.
_ROWS = 1 << 16  # At a time.
_SAMPLED, _STRIDE = 2048, 2654435761  # A prime again.
_HUGE = 1e30  # Masks use such values for infinity.
_NAN = 1e40


def sketch(tensor: torch.Tensor) -> list[float]:
    packed = tensor.dtype == torch.float4_e2m1fn_x2  # Torch cannot convert it.
    flat = (tensor.view(torch.uint8) if packed else tensor.detach()).reshape(-1)
    total = torch.zeros(SIZE, dtype=torch.float64, device=flat.device)
    for number, piece in enumerate(flat.split(_ROWS * SIZE)):
        piece = (piece.real + piece.imag if piece.is_complex() else piece).double()
        piece = piece.masked_fill(piece.abs() > _HUGE, 0).nan_to_num_(_NAN)
        rows = torch.nn.functional.pad(piece, (0, -len(piece) % SIZE)).view(-1, SIZE)
        index = torch.arange(len(rows), dtype=torch.float64, device=flat.device) + number * _ROWS
        total += (index * index).cos() @ rows
    return total.tolist()


def sample(tensor: torch.Tensor) -> torch.Tensor:
    """Elements from all over it, at places that follow from its size alone."""
    count = tensor.numel()
    places = torch.arange(min(count, _SAMPLED), device=tensor.device) * _STRIDE % max(count, 1)
    return tensor.detach().reshape(-1)[places].real.double()


def distance(got: Sequence[float], want: Sequence[float]) -> float:
    """Relative to `want`. Zeros agree with nothing, since they are no evidence."""
    size = math.hypot(*want)
    return math.dist(got, want) / size if size and len(got) == len(want) else math.inf


def ancestry(values: Sequence[Value], numbers: set[int]) -> set[int]:
    """Those values of a trace, and all that they were made of."""
    found = set(numbers)
    for number in reversed(range(len(values))):
        found |= set(values[number].parents) if number in found else set()
    return found
