"""Common mistakes, made with the reference. The judge sees which one gives a wrong output."""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from kbench.worker import variants
from kbench.worker.outputs import flatten
from kbench.worker.variants import Forward
from kbench.worker.weights import named_tensors


@dataclass(frozen=True)
class Mistake:
    finding: str
    hint: str
    make: Callable[[nn.Module], Forward]  # From a copy of the model.


def of_the_problem(module: ModuleType) -> Iterator[Mistake]:
    for _, forward in inspect.getmembers(module, inspect.isfunction):
        if forward.__module__ == module.__name__ and forward.__doc__:
            finding, _, hint = (inspect.getdoc(forward) or "").partition("\n\n")
            yield Mistake(finding, hint, functools.partial(functools.partial, forward))


def of_the_model(model: nn.Module, source: str, stock: Mapping[str, float]) -> Iterator[Mistake]:
    """`stock` holds the initial value of each weight that was perturbed."""
    if stock:
        yield Mistake(
            f"It would be right if {', '.join(list(stock)[:6])} still had their initial values.",
            "Weights that start as ones or zeros are given random values: apply them.",
            functools.partial(_with_values, stock),
        )
    if any(isinstance(module, _BatchNorm) for module in model.modules()):
        yield Mistake(
            "It would be right with batch norm's running statistics.",
            "The model is in training mode: normalise by the statistics of the batch.",
            nn.Module.eval,
        )
    if "gelu" in source.lower():
        yield Mistake(
            "It would be right with GELU's other form: tanh's approximation in place of erf, "
            "or the reverse.",
            "Unless it says approximate='tanh', GELU is 0.5 * x * (1 + erf(x / sqrt(2))).",
            lambda model: variants.within(model, _OtherGelu),
        )


def of_the_layout(shapes: Sequence[Sequence[int]]) -> Iterator[Mistake]:
    shape = max(map(list, shapes), key=len, default=list[int]())
    pairs = itertools.combinations(range(min(len(shape), 5)), 2)
    for i, j in sorted(pairs, key=lambda pair: pair[1] - pair[0]):  # Neighbours are likelier.
        if shape[i] > 1 and shape[j] > 1:
            other = shape.copy()
            other[i], other[j] = shape[j], shape[i]
            example = " ([B, H, T, D] for [B, T, H, D])" if (i, j, len(shape)) == (1, 2, 4) else ""
            hint = (
                f"They are laid out as {shape}, but the kernel indexes them as {other}."
                if other != shape
                else f"Exchange the strides of axes {i} and {j}."
            )
            for outputs_too, which in ((True, "tensors had"), (False, "inputs had")):
                yield Mistake(
                    f"It would be right if the {which} axes {i} and {j} swapped{example}.",
                    hint,
                    functools.partial(_swapped, len(shape), i, j, outputs_too),
                )


def _with_values(values: Mapping[str, float], model: nn.Module) -> nn.Module:
    for name, tensor in named_tensors(model).items():
        if name in values:
            tensor.fill_(values[name])
    return model


class _OtherGelu(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func is torch.nn.functional.gelu:
            kwargs["approximate"] = "none" if kwargs.get("approximate") == "tanh" else "tanh"
        return func(*args, **kwargs)


def _swapped(rank: int, i: int, j: int, outputs_too: bool, model: nn.Module) -> Forward:
    def misread(x: Tensor) -> Tensor:
        if x.dim() != rank:
            return x
        return x.reshape(x.transpose(i, j).shape).transpose(i, j).contiguous()

    def miswritten(y: Tensor) -> Tensor:
        return y.transpose(i, j).reshape(y.shape) if outputs_too and y.dim() == rank else y

    def forward(*args: Any, **kwargs: Any) -> object:
        args, kwargs = tree_map_only(Tensor, misread, (args, kwargs))
        return tree_map_only(Tensor, miswritten, [y for _, y in flatten(model(*args, **kwargs))])

    return forward
