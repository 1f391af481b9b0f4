"""A cache of transformers, as the two tensors that one layer reads and extends."""

from typing import Any

from torch import Tensor, nn

from kbench.frontends.capture import Unfit

INDEX = "layer_idx"
STAND_IN = '''class LayerCache:
    """One layer's part of the model's cache of keys and values."""

    def __init__(self, keys=None, values=None):
        self.keys, self.values = keys, values

    def update(self, keys, values, *_, **__):
        if self.keys is not None:
            keys = torch.cat([self.keys, keys], dim=-2)
            values = torch.cat([self.values, values], dim=-2)
        self.keys, self.values = keys, values
        return keys, values'''
FORWARD = '''def forward(self, *, {name}=None, **others):
    """`{name}` is (keys, values), or () while it is empty. Both are returned, extended."""
    if {name} is None:
        return self.compute(**others)
    {name} = LayerCache(*{name})
    return self.compute({name}={name}, **others), {name}.keys, {name}.values'''


def is_cache(value: Any) -> bool:
    return type(value).__name__ == "DynamicCache" and not getattr(value, "offloading", False)


def layer_index(module: nn.Module) -> int:
    found = {vars(part).get(INDEX) for part in module.modules()} - {None}
    if len(found) != 1:
        raise Unfit("it is given the cache of more than one layer")
    return found.pop()  # type: ignore[return-value]


def read(cache: Any, index: int) -> tuple[Tensor, ...]:
    if not is_cache(cache):
        raise Unfit(f"it is given a {type(cache).__name__}, and only a DynamicCache is supported")
    if index >= len(cache.layers):
        return ()
    layer = cache.layers[index]
    if type(layer).__name__ not in ("DynamicLayer", "DynamicSlidingWindowLayer"):
        raise Unfit(f"it is given a cache with a {type(layer).__name__}, not a DynamicLayer")
    if getattr(layer, "record_past", False):
        raise Unfit("it is given a cache that keeps more than its window")
    return (layer.keys, layer.values) if layer.get_seq_length() else ()


def write(
    cache: Any, index: int, earlier: tuple[Tensor, ...], keys: Tensor, values: Tensor
) -> None:
    """`earlier` is what `read` gave, and the others are those two, extended."""
    if earlier and type(layer := cache.layers[index]).__name__ == "DynamicLayer":
        layer.keys, layer.values = keys, values
    else:
        known = earlier[0].shape[-2] if earlier else 0
        cache.update(keys[..., known:, :], values[..., known:, :], index)
