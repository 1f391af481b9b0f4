"""Parts of a result that are too small for a limit on the whole, and that its inputs point to:
an optimiser's step, or the members of a batch that are far smaller than the others."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.linalg import vector_norm

from kbench.devices.base import Device
from kbench.judge.correctness import compare
from kbench.judge.correctness.compare import Change, Limit, Members

_LEAST_ULPS = 40  # A smaller change drowns in the result's own rounding.
_GLANCE = 4096  # Elements, which rule most inputs out.
_SMALL_MEMBER = 0.03  # Of its input's RMS.


class Details:
    """One for each evaluation. What the first draw of a kind lacks is not looked for again."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._absent: set[tuple[str, str, object]] = set()

    def sharpened(
        self, limit: Limit, kind: str, name: str, expected: Tensor, inputs: Sequence[Tensor]
    ) -> Limit:
        """Draws of one `kind` have one distribution."""
        if limit.l2 is None or not expected.numel():
            return limit
        change = members = None
        key: tuple[str, str, object]
        if (key := ("change", kind, name)) not in self._absent:
            change = next(self._changes(expected, inputs, limit.l2 / compare.LOST), None)
            self._absent.update([key] * (change is None))
        if limit.small_rows and (key := ("members", kind, expected.shape)) not in self._absent:
            members = next(_small_members(expected.shape, inputs), None)
            self._absent.update([key] * (members is None))
        l2 = compare.LOST * change.size if change else limit.l2
        return replace(limit, l2=l2, change=change, members=members)

    def _changes(self, expected: Tensor, inputs: Sequence[Tensor], most: float) -> Iterator[Change]:
        """It takes a second input of that shape, such as a gradient. A norm or a tanh of one may
        be near it too, but all of that is computed, and so may be rounded more than once."""
        alike = {n: x for n, x in enumerate(inputs) if x.shape == expected.shape}
        if len(alike) < 2 or expected.itemsize < 4:
            return
        least = _LEAST_ULPS * torch.finfo(expected.dtype).eps
        start = next(compare.pieces(expected.shape, _GLANCE))
        for position, x in alike.items():
            if x.dtype != expected.dtype:
                continue
            glance = expected[start].to(x.device)
            if (x[start] - glance).norm() > 100 * most * glance.norm():
                continue
            errors = compare.measure(x, expected, Limit(None, 1), self._device)
            if least < errors.l2 < most and not errors.non_finite:
                yield Change(position, errors.l2)


def _small_members(shape: torch.Size, inputs: Sequence[Tensor]) -> Iterator[Members]:
    """Along an axis that a result shares with an input. Zeros are padding, and not small."""
    for x in (x for x in inputs if x.is_floating_point() and x.itemsize > 1):
        for axis, length in enumerate(x.shape):
            if length < 2 or length not in shape or x.numel() < compare.SHORTEST_MEMBER * length:
                continue
            others = [n for n in range(x.dim()) if n != axis]
            sizes = vector_norm(x, dim=others, dtype=torch.promote_types(x.dtype, torch.float32))
            small = (sizes > 0) & (sizes < _SMALL_MEMBER * sizes.norm() / length**0.5)
            if indices := tuple(small.nonzero().flatten().tolist()):
                same = shape[axis : axis + 1] == (length,)
                yield Members(axis if same else shape.index(length), indices)
