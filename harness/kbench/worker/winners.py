"""Of several writes to one place, as in a scatter, torch lets any win. Here a chosen one does."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from kbench.protocol.messages import LAST

_WRITES = {
    "scatter": ("dim", "index", "src"),
    "index_copy": ("dim", "index", "source"),
    "index_put": ("indices", "values", "accumulate"),
    "put": ("index", "source", "accumulate"),
    "setitem": ("indices", "values"),
}


class Winners(TorchFunctionMode):
    """The write wins that is nearest to one of `answers`, or else the `FIRST` or the `LAST`."""

    def __init__(self, rule: int, answers: Sequence[Tensor]) -> None:
        super().__init__()
        self._rule, self._answers = rule, answers

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "").strip("_")
        result = func(*args, **kwargs)
        if name in _WRITES and args:
            target = args[0] if result is None else result
            if writes := _writes(name, target, *args[1:], **kwargs):
                self._pick(target.data, *writes)
        return result

    def _pick(self, target: Tensor, places: Tensor, values: Tensor) -> None:
        order = torch.arange(len(places), device=places.device)
        costs = [-order if self._rule == LAST else order]
        if answers := [y for y in self._answers if y.numel() == target.numel()]:
            gaps = (y.reshape(-1)[places].double() - values.double() for y in answers)
            costs = [gap.abs().nan_to_num(torch.inf) for gap in gaps]
        unique, group = places.unique(return_inverse=True)
        ranked = [
            (c, c.new_empty(len(unique)).scatter_reduce(0, group, c, "amin", include_self=False))
            for c in costs
        ]
        cost, least = min(ranked, key=lambda pair: float(pair[1].sum()))
        wins = cost == least[group]
        target[torch.unravel_index(places[wins], target.shape)] = values[wins]


def _writes(name: str, target: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor] | None:
    """The flat place and the value of each write, if some place may get several."""
    given = dict(zip(_WRITES[name], args, strict=False)) | kwargs
    values = given.get("src", given.get("source", given.get("values")))
    index = given.get("index", given.get("indices"))
    combines = given.get("accumulate") or given.get("reduce")
    by_tensor = any(isinstance(part, Tensor) for part in tree_leaves(index))
    if combines or not by_tensor or not isinstance(values, Tensor) or values.is_complex():
        return None
    numbers = torch.arange(target.numel(), device=target.device).view(target.shape)
    if name == "scatter":
        places = numbers.gather(given["dim"], given["index"])
        values = values[tuple(map(slice, places.shape))]
    elif name == "put":
        places, values = numbers.take(given["index"]).flatten(), values.flatten()
    elif name == "index_copy":
        places = numbers.index_select(given["dim"], given["index"])
    else:
        places = numbers[tuple(given["indices"]) if name == "index_put" else given["indices"]]
    values = values.detach().to(target.dtype)
    values = values.reshape(values.shape[-places.dim() :]) if places.dim() else values.reshape(())
    return places.flatten(), values.expand_as(places).flatten()
