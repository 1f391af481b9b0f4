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
    saved, shapes = _saved(model), {p.shape for p in model.parameters() if p.dim() > 1}
    empty = {
        name: slot.tensor.detach()
        for name, slot in slots.items()
        if name in saved and slot.is_placeholder and not getattr(offered.get(name), "perturbed", 0)
    }
    coded = {
        name.rpartition(".")[0]
        for name, x in empty.items()
        if _holds_codes(x) and x.numel() >= _FEWEST_CODES
        if x.dtype != torch.bool or x.shape in shapes  # Any other mask is no weight.
    }
    wanted, scales, plain = (dict[str, Tensor]() for _ in range(3))
    for name, x in empty.items():
        is_blank, is_large = slots[name].blank, x.numel() >= _FEWEST_CODES
        is_coded, first = name.rpartition(".")[0] in coded, 0 if is_blank else sample(x)[0]
        if not _holds_codes(x):
            if is_coded or (is_large and first in (0, 1)):
                (scales if is_coded else plain)[name] = _varied(
                    torch.ones_like(x) if is_blank else x
                )
        elif is_coded and (x.shape in shapes if x.dtype == torch.bool else is_large or not first):
            wanted[name] = torch.zeros_like(x) if is_blank else x
    known = {name: weight.value for name, weight in offered.items() if weight.perturbed}
    for whole, real in ((wanted, scales), ({}, plain)):
        values, changed = codes.draw(whole, real, lambda tried: call(known | tried))
        for name, value in values.items():
            offered[name] = Weight(name, value, sample(empty[name]), perturbed=True)
        for name in changed & real.keys() if training else ():
            if not slots[name].blank:  # That is a workspace.
                x = empty[name]
                offered[name] = Weight(name, x, sample(x), perturbed=False, statistic=True)
    return [offered[name] for name in slots if name in offered]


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
