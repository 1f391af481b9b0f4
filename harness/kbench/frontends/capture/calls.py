"""A call of a module: the form in which the judge makes it, its signature, and its output."""

import inspect
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from kbench.frontends.capture import Unfit

Key = tuple[Any, ...]
_CONSTANTS = (bool, int, float, str, torch.dtype)


def positional_names(module: nn.Module) -> list[str]:
    """The arguments of `forward` that can be given by position or by name."""
    parameters = list(inspect.signature(type(module).forward).parameters.values())[1:]
    named = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    return [] if any(p.kind is p.POSITIONAL_ONLY for p in parameters) else named


def by_keyword(names: Sequence[str], args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The judge passes all arguments by position, or all by name."""
    if len(args) > len(names):
        raise Unfit("it is given both keyword arguments and arguments without names")
    return dict(zip(names, args, strict=False), **kwargs)


def key(values: Iterable[Any]) -> Key:
    """Equal for arguments that differ in the values of their tensors alone. It runs in every call
    of a swapped module, so it is written for speed."""
    found: list[Any] = []
    for x in values:
        kind = type(x)
        if kind is Tensor or kind is nn.Parameter:
            found.append(
                (x.shape, x.dtype, x.device, x.is_contiguous() or x.stride(), x.data_ptr() & 15)
            )
        elif x is None:
            found.append(None)
        elif kind is tuple or kind is list:
            found.append((kind, key(x)))
        elif kind in _CONSTANTS:
            found.append((kind, x))
        elif kind is dict:
            found.append((kind, key(x.values()), tuple(x)))
        else:
            raise Unfit(f"it is given a {kind.__name__}, which is no tensor, number or text")
    return tuple(found)


def spell(parts: Key, names: Sequence[str] = ()) -> str:
    """A key as text, without the devices and the alignment of its tensors."""
    spelled = [_spelled(part) for part in parts]
    if names:
        spelled = sorted(f"{name}={text}" for name, text in zip(names, spelled, strict=True))
    return ", ".join(spelled)


def _spelled(part: Any) -> str:
    if part is None:
        return "None"
    if isinstance(part[0], torch.Size):
        strides = "" if part[3] is True else f" with strides {list(part[3])}"
        return f"{str(part[1]).removeprefix('torch.')}{list(part[0])}{strides}"
    if part[0] in (tuple, list, dict):
        return {tuple: "({})", list: "[{}]", dict: "{{{}}}"}[part[0]].format(spell(*part[1:]))
    return repr(part[1])


def autocast() -> tuple[str, str] | None:
    """The device and the type of the autocast that is in force."""
    for device in ("cuda", "cpu"):
        if torch.is_autocast_enabled(device):
            return device, str(torch.get_autocast_dtype(device))
    return None


def tensors(value: Any) -> Iterator[Tensor]:
    """In the order in which the judge compares them."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from tensors(part)


def skeleton(output: Any) -> Any:
    """An output without its tensors, as JSON."""
    if isinstance(output, Tensor):
        return "contiguous" if output.is_contiguous() else "strided"
    if output is None:
        return None
    if type(output) in (tuple, list):
        return {type(output).__name__: [skeleton(part) for part in output]}
    if type(output) is dict and all(isinstance(name, str) for name in output):
        return {"dict": {name: skeleton(part) for name, part in output.items()}}
    raise Unfit(f"it returns a {type(output).__name__}, not tensors in tuples, lists or dicts")


def rebuild(form: Any, leaves: Iterator[Any]) -> Any:
    """The judge lets a solution return other containers and strides. The model's code may not."""
    if form is None:
        return None
    if isinstance(form, str):
        return next(leaves).contiguous() if form == "contiguous" else next(leaves)
    if "dict" in form:
        return {name: rebuild(part, leaves) for name, part in form["dict"].items()}
    if "list" in form:
        return [rebuild(part, leaves) for part in form["list"]]
    return tuple([rebuild(part, leaves) for part in form["tuple"]])
