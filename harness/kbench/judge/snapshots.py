"""The judge's own copies of a runner's outputs."""

from collections.abc import Collection

import torch

from kbench.judge.compare import identical, raw

_MOST_TENSORS = 64  # Their launches must fit into a queue that is held back.
_MOST_BYTES = 1 << 30


def take(view: torch.Tensor, home: str) -> torch.Tensor:
    if home == "cuda" and _has_kernel(view):
        # A kernel, since a copy engine could run while the solution is still computing.
        return torch.add(raw(view), 0).view(view.dtype)
    return view.to(home, copy=True)


class Early:
    """Copies from where the last outputs lay, which the card takes as soon as the flag is raised.

    If they equal the real outputs, those were complete by then, however slowly the hosts talked.
    """

    def __init__(self, last: Collection[torch.Tensor], stand_ins: Collection[torch.Tensor]) -> None:
        """Without `last`, it copies `stand_ins`: every round must cost the judge the same time."""
        self._real, self._views = bool(last), list(last or stand_ins)
        if (
            len(self._views) > _MOST_TENSORS
            or sum(view.nbytes for view in self._views) > _MOST_BYTES
            or not all(map(_has_kernel, self._views))
        ):
            self._real, self._views = False, []
        # Allocating or loading a kernel later could block behind the wait for the flag.
        self._copies = [take(view, view.device.type) for view in self._views]

    def queue(self) -> None:
        for view, copy in zip(self._views, self._copies, strict=True):
            torch.add(raw(view), 0, out=raw(copy))

    def confirm(self, outputs: Collection[torch.Tensor]) -> bool:
        forms = [[(x.shape, x.dtype) for x in xs] for xs in (self._copies, outputs)]
        return self._real and forms[0] == forms[1] and all(map(identical, self._copies, outputs))


def _has_kernel(view: torch.Tensor) -> bool:
    return view.element_size() <= 8
