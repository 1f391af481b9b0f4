"""The number, shapes and types of the outputs that a runner claims, against the reference's."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from kbench.device import Layout
from kbench.judge.failure import Failed, error

_RETURN_LIKE = "Return what the reference's forward returns, on the device of the inputs."


@dataclass(frozen=True)
class Leaf:
    name: str
    type: str
    window: Any
    layout: Layout


def read(claim: Any, expected: Mapping[str, torch.Tensor] | None) -> list[Leaf]:
    """The outputs under the reference's names. `ValueError` if the claim is malformed."""
    if not isinstance(claim, list) or not all(isinstance(leaf, dict) for leaf in claim):
        raise ValueError("a reply without outputs")
    for leaf in claim:
        if "other" in leaf:
            name, other = str(leaf.get("name"))[:100], str(leaf["other"])[:100]
            hint = "End forward with `return`." if other == "None" else _RETURN_LIKE
            raise _wrong(
                "wrong_return", f"`{name}` is {other}, not a tensor like the reference's.", hint
            )
    names = [str(leaf.get("name"))[:100] for leaf in claim]
    if expected is not None:
        if len(claim) != len(expected):
            message = f"forward returns {len(claim)} tensors; the reference returns {len(expected)}"
            raise _wrong("wrong_return", f"{message}: {', '.join(expected)}.", _RETURN_LIKE)
        if set(names) == set(expected):  # The keys of a mapping may come in any order.
            claim = [claim[names.index(name)] for name in expected]
        names = list(expected)
    leaves = [
        Leaf(
            name,
            str(leaf.get("type"))[:100],
            leaf.get("window"),
            Layout.from_json(leaf.get("layout")),
        )
        for name, leaf in zip(names, claim, strict=True)
    ]
    for output, tensor in zip(leaves, (expected or {}).values(), strict=False):
        _require_same(output, tensor)
    return leaves


def _require_same(leaf: Leaf, expected: torch.Tensor) -> None:
    got, want = leaf.layout, Layout.of(expected)
    if got.shape != want.shape:
        if sorted(got.shape) == sorted(want.shape):
            hint = "The same axes are in another order: permute them."
        elif [n for n in got.shape if n != 1] == [n for n in want.shape if n != 1]:
            hint = "Only axes of size 1 differ: check keepdim, squeeze and unsqueeze."
        else:
            hint = "Check how the output's size is computed."
        message = f"`{leaf.name}` has shape {list(got.shape)}; expected {list(want.shape)}."
        raise _wrong("wrong_shape", message, hint)
    if got.dtype != want.dtype:
        message = f"`{leaf.name}` has type {got.dtype}; expected {want.dtype}."
        raise _wrong("wrong_type", message, f"Allocate the output as torch.{want.dtype}.")


def _wrong(code: str, message: str, hint: str) -> Failed:
    return Failed("incorrect", error(code, message, hint))
