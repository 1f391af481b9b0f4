"""Which of the reference's tensors a solution is given, and with which values.

Constant weights would hide a kernel that ignores or misplaces them, so they are made random.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from kbench.worker import codes
from kbench.worker.dropout import STATISTICS
from kbench.worker.watch import Slot, is_constant, sample
from kbench.worker.weights import Weight

_BIAS_SIZE = 0.1
_TINY = 1e-4  # A layer scale starts below this, and hides its whole branch until it is trained.
_FEWEST_CODES = 8  # Fewer are sizes or settings, apart from the zero point beside codes.


def weights_of(slots: Mapping[str, Slot], given: Mapping[str, Tensor]) -> Iterator[Weight]:
    """Parameters, and the buffers that hold data. A mask is for a solution to make its way."""
    for name, slot in slots.items():
        tensor, values = slot.tensor, sample(slot.tensor)
        noisy = len(set(values)) > max(len(values) // 2, 2) and all(map(math.isfinite, values))
        statistic = name.endswith(STATISTICS)
        if name in given:
            yield Weight(name, given[name], values, perturbed=True, statistic=statistic)
        elif (
            isinstance(tensor, nn.Parameter)
            or slot.random
            or statistic
            or (noisy and tensor.is_floating_point() and not slot.blank)
        ):
            yield Weight(name, tensor.detach(), values, perturbed=False, statistic=statistic)
        elif tensor.dtype != torch.bool and _holds_codes(tensor) and not slot.is_placeholder:
            yield Weight(name, tensor.detach(), values, perturbed=False, table=True)


def perturb(weights: list[Weight], arguments: list[Any], learnt: Collection[str]) -> None:
    """`arguments` are the constructor's, and `learnt` the names of the weights with gradients."""
    given = [value for value in tree_leaves(arguments) if isinstance(value, float)]
    for weight in weights:
        if _holds_codes(weight.value) or not is_constant(weight.value):
            continue
        # A solution may well keep a constructor's argument as a plain number.
        first = sample(weight.value)[0]
        from_argument = any(math.isclose(first, number, rel_tol=1e-6) for number in given)
        if weight.name in learnt and weight.value.numel() > 1 and 0 < abs(first) <= _TINY:
            weight.value, weight.perturbed = _varied(weight.value.sign() * _BIAS_SIZE), True
        elif sum([weight.value.numel() == 1, from_argument, first not in (0, 1)]) < 2:
            weight.value, weight.perturbed = _varied(weight.value), True


def with_placeholders(
    model: nn.Module,
    slots: Mapping[str, Slot],
    weights: list[Weight],
    call: Callable[[Mapping[str, Tensor]], codes.Call],
    *,
    training: bool,
) -> list[Weight]:
    """`weights`, with random values for the constant buffers that a checkpoint would fill, such as
    codes and their scales. In `training`, those that a call changes are running statistics.

    `call` prepares a call of a copy of the model with other values.
    """
    offered = {weight.name: weight for weight in weights}
    known = {name: weight.value for name, weight in offered.items() if weight.perturbed}
    unfilled = _saved(model) - known.keys()
    empty = {n: slot for n, slot in slots.items() if n in unfilled and slot.is_placeholder}
    wanted, scales, plain = _sorted_out(empty, {p.shape for p in model.parameters() if p.dim() > 1})
    for whole, real in ((wanted, scales), ({}, plain)):
        values, changed = codes.draw(whole, real, lambda tried: call(known | tried))
        for name, value in values.items():
            offered[name] = Weight(name, value, sample(empty[name].tensor), perturbed=True)
        for name in changed & real.keys() if training else ():
            if not empty[name].blank:  # That is a workspace.
                x = empty[name].tensor.detach()
                offered[name] = Weight(name, x, sample(x), perturbed=False, statistic=True)
    return [offered[name] for name in slots if name in offered]


def _sorted_out(
    empty: Mapping[str, Slot], matrices: Collection[torch.Size]
) -> tuple[dict[str, Tensor], dict[str, Tensor], dict[str, Tensor]]:
    """The codes; values for the real numbers in their layers; and values for those elsewhere."""

    def is_weight(x: Tensor) -> bool:
        """A mask is one only if it has the shape of one."""
        return _holds_codes(x) and (x.dtype != torch.bool or x.shape in matrices)

    large = {name for name, slot in empty.items() if slot.tensor.numel() >= _FEWEST_CODES}
    layers = {name.rpartition(".")[0] for name in large if is_weight(empty[name].tensor)}
    wanted, scales, plain = (dict[str, Tensor]() for _ in range(3))
    for name, slot in empty.items():
        x, beside_codes = slot.tensor.detach(), name.rpartition(".")[0] in layers
        first = 0 if slot.blank else sample(x)[0]
        if is_weight(x) and beside_codes and (name in large or not first):
            wanted[name] = torch.zeros_like(x) if slot.blank else x
        elif not _holds_codes(x) and (beside_codes or (name in large and first in (0, 1))):
            value = _varied(torch.ones_like(x) if slot.blank else x)
            (scales if beside_codes else plain)[name] = value
    return wanted, scales, plain


def _saved(model: nn.Module) -> set[str]:
    """The keys of a `state_dict`, without the hooks that making one runs."""
    return {
        f"{prefix}.{name}".lstrip(".")
        for prefix, module in model.named_modules()
        for name, _ in (*module._parameters.items(), *module._buffers.items())
        if name not in getattr(module, "_non_persistent_buffers_set", ())
    }


def _holds_codes(tensor: Tensor) -> bool:
    return not tensor.is_floating_point() or tensor.itemsize == 1


def _varied(constant: Tensor) -> Tensor:
    if sample(constant)[0]:
        return constant * (0.5 + torch.rand_like(constant))
    fan_in = constant.numel() // len(constant) if constant.dim() > 1 else 1
    return torch.randn_like(constant) * min(_BIAS_SIZE, fan_in**-0.5)
