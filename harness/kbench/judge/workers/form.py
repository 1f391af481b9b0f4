"""The number, shapes and types of what a worker claims to return, against the reference's."""

from collections.abc import Sequence

import torch

from kbench.judge.workers.calls import Call
from kbench.protocol.layout import Layout
from kbench.protocol.messages import Leaf
from kbench.schema.feedback import Failed, error

_RETURN_LIKE = "Return what the reference's forward returns, on the device of the inputs."
_FAMILIES = ({"float64", "float32", "float16", "bfloat16"}, {"int64", "int32", "int16", "int8"})
_USE_A_FUNCTION = (
    "Call the kernel from a torch.autograd.Function whose backward gives its gradients, "
    "or use torch.library's register_autograd."
)


def outputs(claim: Sequence[Leaf], like: Call | None) -> dict[str, Leaf]:
    """The outputs under the reference's names. A reference that works in place may have none."""
    if not like.outputs if like else [(x.layout, x.other) for x in claim] == [(None, "None")]:
        return {}
    for leaf in claim:
        if leaf.layout is None:
            hint = "End forward with `return`." if leaf.other == "None" else _RETURN_LIKE
            message = f"`{leaf.name}` is {leaf.other}, not a tensor like the reference's."
            raise _wrong("wrong_return", message, hint)
    by_name = {leaf.name: leaf for leaf in claim}
    if like is None:
        return by_name
    if len(claim) != len(like.outputs):
        message = f"forward returns {len(claim)} tensors; the reference returns {len(like.outputs)}"
        raise _wrong("wrong_return", f"{message}: {', '.join(like.outputs)}.", _RETURN_LIKE)
    if by_name.keys() == like.outputs.keys():  # The keys of a mapping may come in any order.
        claim = [by_name[name] for name in like.outputs]
    leaves = dict(zip(like.outputs, claim, strict=True))
    for name, leaf in leaves.items():
        _require_same(name, leaf, like.outputs[name], like.any_type)
        if name in like.leaves and like.leaves[name].tracked and not leaf.tracked:
            message = f"Autograd knows nothing of `{name}`, so no gradient can flow through it."
            raise _wrong("no_gradient", message, _USE_A_FUNCTION)
    return leaves


def gradients(claim: Sequence[Leaf], like: Call | None) -> dict[str, Leaf]:
    """Those that are None are left out."""
    leaves = {leaf.name: leaf for leaf in claim if leaf.layout}
    if like is None:
        return leaves
    for name in (name for name in like.gradients if name in leaves):
        _require_same(name, leaves[name], like.gradients[name])
    return {name: leaves[name] for name in like.gradients if name in leaves}


def _require_same(name: str, leaf: Leaf, expected: torch.Tensor, any_type: bool = False) -> None:
    got, want = leaf.layout, Layout.of(expected)
    assert got
    if got.shape != want.shape:
        if sorted(got.shape) == sorted(want.shape):
            hint = "The same axes are in another order: permute them."
        elif [n for n in got.shape if n != 1] == [n for n in want.shape if n != 1]:
            hint = "Only axes of size 1 differ: check keepdim, squeeze and unsqueeze."
        else:
            hint = "Check how the output's size is computed."
        message = f"`{name}` has shape {list(got.shape)}; expected {list(want.shape)}."
        raise _wrong("wrong_shape", message, hint)
    related = any_type and any({got.dtype, want.dtype} <= family for family in _FAMILIES)
    if got.dtype != want.dtype and not related:
        message = f"`{name}` has type {got.dtype}; expected {want.dtype}."
        raise _wrong("wrong_type", message, f"Allocate the output as torch.{want.dtype}.")


def _wrong(code: str, message: str, hint: str) -> Failed:
    return Failed("incorrect", error(code, message, hint))
