"""Explain a wrong output by making common mistakes with the reference, and seeing which fits."""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from kbench.judge.inputs import Inputs
from kbench.judge.patterns import Evidence, Pattern
from kbench.judge.reference import Reference

Mistake = tuple[Pattern, Callable[[], list[torch.Tensor]]]
_MOST_BYTES = 1 << 30  # Beyond this the runs would keep the author waiting.


def explain(reference: Reference, inputs: Inputs, position: int, e: Evidence) -> Pattern | None:
    """`position` is the wrong output's place among the outputs."""
    if inputs.bytes + e.expected.nbytes > _MOST_BYTES:
        return None
    for pattern, run in _mistakes(reference, inputs):
        with contextlib.suppress(Exception):  # A mistake that cannot be made is not the cause.
            if e.matches(e.actual, run()[position].to(e.actual.device)):
                return pattern
    return None


def _mistakes(reference: Reference, inputs: Inputs) -> Iterator[Mistake]:
    for _, forward in inspect.getmembers(reference.mistakes, inspect.isfunction):
        if forward.__module__ == reference.mistakes.__name__ and forward.__doc__:
            finding, _, hint = (inspect.getdoc(forward) or "").partition("\n\n")
            model = functools.partial(forward, reference.copy())
            yield Pattern(finding, hint), functools.partial(reference.run, model, inputs)
    if perturbed := [weight.name for weight in reference.weights if weight.perturbed]:
        yield (
            Pattern(
                f"It would be right if {', '.join(perturbed[:6])} still had their initial values.",
                "Weights that start as ones or zeros are given random values: apply them.",
            ),
            lambda: reference.run(reference.copy(stock_weights=True), inputs),
        )
    if any(isinstance(module, _BatchNorm) for module in reference.model.modules()):
        yield (
            Pattern(
                "It would be right with batch norm's running statistics.",
                "The model is in training mode: normalise by the statistics of the batch.",
            ),
            lambda: reference.run(reference.copy().eval(), inputs),
        )
    if "gelu" in reference.source.lower():
        yield (
            Pattern(
                "It would be right with GELU's other form: tanh's approximation in place of erf, "
                "or the reverse.",
                "Unless it says approximate='tanh', GELU is 0.5 * x * (1 + erf(x / sqrt(2))).",
            ),
            functools.partial(_run_with_other_gelu, reference, inputs),
        )
    widest = max(inputs.tensors, key=torch.Tensor.dim, default=torch.zeros(()))
    pairs = itertools.combinations(range(min(widest.dim(), 5)), 2)
    for i, j in sorted(pairs, key=lambda pair: pair[1] - pair[0]):  # Neighbours are likelier.
        shape = list(widest.shape)
        if shape[i] > 1 and shape[j] > 1:
            other = list(widest.transpose(i, j).shape)
            example = " ([B, H, T, D] for [B, T, H, D])" if (i, j, len(shape)) == (1, 2, 4) else ""
            yield (
                Pattern(
                    f"It would be right if the tensors had axes {i} and {j} swapped{example}.",
                    f"They are laid out as {shape}, but the kernel indexes them as {other}.",
                ),
                functools.partial(_run_swapped, reference, inputs, len(shape), i, j),
            )


class _OtherGelu(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func is torch.nn.functional.gelu:
            kwargs["approximate"] = "none" if kwargs.get("approximate") == "tanh" else "tanh"
        return func(*args, **kwargs)


def _run_with_other_gelu(reference: Reference, inputs: Inputs) -> list[torch.Tensor]:
    model = reference.copy()
    with _OtherGelu():
        return reference.run(model, inputs)


def _run_swapped(
    reference: Reference, inputs: Inputs, rank: int, i: int, j: int
) -> list[torch.Tensor]:
    misread = [
        x.reshape(x.transpose(i, j).shape).transpose(i, j).contiguous() if x.dim() == rank else x
        for x in inputs.tensors
    ]
    outputs = reference.run(reference.copy(), inputs.with_tensors(misread))
    return [y.transpose(i, j).reshape(y.shape) if y.dim() == rank else y for y in outputs]
