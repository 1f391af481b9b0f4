"""What `forward` returned, as a flat list with names."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch

from kbench.protocol.layout import Layout


class NoGradient:
    """Stands for a gradient that the backward pass did not give."""


def flatten(value: object, name: str = "output") -> Iterator[tuple[str, object]]:
    """Leaves in order. None inside a container is left out."""
    if isinstance(value, Mapping):
        parts = [(f"{name}.{key}", part) for key, part in value.items()]
    elif isinstance(value, tuple | list):
        parts = [(f"{name}[{index}]", part) for index, part in enumerate(value)]
    elif isinstance(value, SimpleNamespace) or dataclasses.is_dataclass(type(value)):
        parts = [(f"{name}.{key}", part) for key, part in vars(value).items()]
    else:
        yield name, value
        return
    for part_name, part in parts:
        if part is not None:
            yield from flatten(part, part_name)


def describe(
    found: Sequence[tuple[str, object]],
    device: str,
    inputs: Sequence[torch.Tensor],
    weights: Mapping[str, torch.Tensor] | None = None,
) -> list[tuple[dict[str, Any], torch.Tensor | None]]:
    """With `weights`, it also says which outputs lie in those, or in each other."""
    described = [_describe(*leaf, device, inputs) for leaf in found]
    if weights is not None:
        filled = [(fields, y) for fields, y in described if y is not None and y.numel()]
        filled.sort(key=lambda pair: pair[1].data_ptr())
        outputs, kept = dict[str, range](), {n[:200]: _memory(x) for n, x in weights.items()}
        for fields, y in filled:
            for kind, memories in (("twin", outputs), ("weight", kept)):
                fields[kind] = next((n for n, at in memories.items() if y.data_ptr() in at), None)
            outputs[fields["name"]] = _memory(y)
    return described


def _memory(x: torch.Tensor) -> range:
    """The addresses that surely are its own. Another tensor may lie in its gaps."""
    is_dense = x.is_contiguous() or Layout.of(x).span == x.nbytes
    return range(x.data_ptr(), x.data_ptr() + (x.nbytes if is_dense else 1))


def _describe(
    name: str, leaf: object, device: str, inputs: Sequence[torch.Tensor]
) -> tuple[dict[str, Any], torch.Tensor | None]:
    """The fields of a `Leaf`, and the leaf itself if it is a tensor with memory on the device."""
    if isinstance(leaf, bool | int | float):
        leaf = torch.tensor(leaf, device=device)
    fields: dict[str, Any] = {"name": name[:200], "type": type(leaf).__name__[:100]}
    if not isinstance(leaf, torch.Tensor):
        return fields | {"other": "None" if leaf is None else f"a {fields['type']}"}, None
    if leaf.device.type != device:
        return fields | {"other": f"a tensor on {leaf.device.type}"}, None
    if leaf.layout != torch.strided or (leaf.numel() and not leaf.data_ptr()):
        return fields | {"other": "a tensor without dense memory of its own"}, None
    for position, x in enumerate(inputs):
        if (x.data_ptr(), x.nbytes) == (leaf.data_ptr(), leaf.nbytes):
            fields["input"] = position
        if leaf.numel() and 0 <= leaf.data_ptr() - x.data_ptr() < x.untyped_storage().nbytes():
            fields["within"] = position
    return fields | {"tracked": leaf.requires_grad}, leaf.resolve_conj().resolve_neg()
