"""What `forward` returned, as a flat list with names."""

import dataclasses
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import torch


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


def as_tensor(leaf: object, device: str) -> Any:
    return torch.tensor(leaf, device=device) if isinstance(leaf, bool | int | float) else leaf
