"""Inputs beyond the problem's own distribution.

Each change multiplies, so zeros stay zero and triangles stay triangles. Symmetry is kept, and
integers are left alone, also where they are stored as floats (labels, masks).
"""

from collections.abc import Callable, Collection

import torch

from kbench.judge.inputs import Inputs

_OUTLIER_SHARE, _OUTLIER_SIZE = 1 / 1024, 128  # Large enough for exp to overflow in float32.
_PROBED = 4096

Change = Callable[[torch.Tensor], torch.Tensor | float]  # Gives the factors for a tensor.


def signs(x: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(x).fill_(1).masked_fill_(_chance(x, 0.5), -1)


def _row_scales(x: torch.Tensor) -> torch.Tensor:
    rows = torch.rand((*x.shape[:-1], 1) if x.dim() else (), device=x.device)
    return (2.0 ** (10 * rows - 6)).to(x.dtype)


def _outliers(x: torch.Tensor) -> torch.Tensor:
    share = max(_OUTLIER_SHARE, min(2 / max(x.numel(), 1), 0.5))
    return torch.empty_like(x).fill_(1).masked_fill_(_chance(x, share), _OUTLIER_SIZE)


def _chance(x: torch.Tensor, share: float) -> torch.Tensor:
    return torch.rand(x.shape, device=x.device) < share


RESCALINGS: dict[str, Change] = {
    "large values": lambda x: 16.0,
    "small values": lambda x: 1 / 256,
    "a scale per row": _row_scales,
    "outliers": _outliers,
}


def continuous(inputs: Inputs) -> list[int]:
    """The positions of the tensors that may be changed."""
    found = []
    for position, x in enumerate(inputs.tensors):
        if x.is_floating_point() and x.element_size() > 1 and x.numel():
            probe = x.reshape(-1)[:: max(x.numel() // _PROBED, 1) | 1].cpu()
            if not (probe == probe.round()).all():
                found.append(position)
    return found


def apply(inputs: Inputs, change: Change, positions: Collection[int]) -> Inputs:
    return inputs.with_tensors(
        [_changed(x, change) if n in positions else x for n, x in enumerate(inputs.tensors)]
    )


def _changed(x: torch.Tensor, change: Change) -> torch.Tensor:
    changed = torch.mul(x, change(x), out=torch.empty_like(x))
    if x.dim() >= 2 and x.shape[-1] == x.shape[-2] > 1 and torch.equal(x, x.mT):
        return changed.triu() + changed.triu(1).mT
    return changed
