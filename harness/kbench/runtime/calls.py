"""A call of a module: the form in which the judge makes it, its signature, and its output."""

import inspect
import types
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from kbench.runtime import Unfit, functions

Key = tuple[Any, ...]
Form = tuple[Any, ...]  # Arguments without their tensors' sizes and values.
_CONSTANTS = (bool, int, float, str, torch.dtype)


def signature(module: nn.Module) -> inspect.Signature:
    """Of its class's `forward`, without `self`."""
    if isinstance(module, functions.Function):
        return inspect.signature(functions.behind(module.function, type(module).__name__))
    return inspect.signature(types.MethodType(type(module).forward, module))


def positional_names(module: nn.Module) -> list[str]:
    """The arguments of `forward` that can be given by position or by name."""
    parameters = signature(module).parameters.values()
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


@torch.compiler.assume_constant_result
def is_exporting() -> bool:
    """Asked outside the trace, in which torch 2.11 says yes under `torch.compile` too."""
    return torch.compiler.is_exporting()


def split(value: Any, found: list[Tensor]) -> Form:
    """Its form. Its tensors are added to `found`. A compiler traces this."""
    kind = type(value)
    if isinstance(value, Tensor):
        found.append(value)
        plain = kind is Tensor or kind is nn.Parameter or is_exporting()
        return ("tensor", str(value.dtype), value.dim()) if plain else ("other",)
    if kind is tuple or kind is list:
        return ("tuple" if kind is tuple else "list", tuple([split(x, found) for x in value]))
    if kind is dict:
        return ("dict", tuple([(n, split(value[n], found)) for n in sorted(value, key=str)]))
    if kind is torch.dtype:
        return ("dtype", str(value))
    if kind is bool:
        return ("flag", value)
    if value is None or kind is str or kind is int or kind is float:
        return ("real" if kind is float else "plain", value)
    return ("other",)


def join(form: Form, found: Iterator[Tensor]) -> Any:
    """The value that `split` was given."""
    match form:
        case ("tensor", *_):
            return next(found)
        case ("tuple" | "list" as kind, parts):
            return (tuple if kind == "tuple" else list)(join(part, found) for part in parts)
        case ("dict", parts):
            return {name: join(part, found) for name, part in parts}
        case ("dtype", name):
            return getattr(torch, name.removeprefix("torch."))
    return form[1]


def outline(form: Form) -> str:
    """A form as text, without the numbers that a compiler may not know."""
    if form[0] == "tensor":
        return f"{form[1][len('torch.') :]}[{', '.join(['?'] * form[2])}]"
    if form[0] == "dict":
        return ", ".join([f"{name}={outline(part)}" for name, part in form[1]])
    if form[0] in ("tuple", "list"):
        return f"({', '.join([outline(part) for part in form[1]])})"
    return "None" if form[-1] is None else "?"


def make(function: Any, arguments: Any) -> Any:
    return function(**arguments) if isinstance(arguments, dict) else function(*arguments)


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


def skeleton(output: Any) -> Form | str | None:
    """An output without its tensors."""
    if isinstance(output, Tensor):
        return "contiguous" if output.is_contiguous() else "strided"
    if output is None:
        return None
    if type(output) in (tuple, list):
        return (type(output).__name__, tuple(map(skeleton, output)))
    if type(output) is dict and all(isinstance(name, str) for name in output):
        return ("dict", tuple((name, skeleton(part)) for name, part in output.items()))
    raise Unfit(f"it returns a {type(output).__name__}, not tensors in tuples, lists or dicts")


def rebuild(form: Any, leaves: Iterator[Any]) -> Any:
    """The judge lets a solution return other containers and strides. The model's code may not."""
    if form is None:
        return None
    if isinstance(form, str):
        return next(leaves).contiguous() if form == "contiguous" else next(leaves)
    if form[0] == "dict":
        return {name: rebuild(part, leaves) for name, part in form[1]}
    parts = [rebuild(part, leaves) for part in form[1]]
    return parts if form[0] == "list" else tuple(parts)
