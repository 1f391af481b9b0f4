"""Give a model the reference's weights while it is being constructed.

A first construction shows which tensor is which. In the second, each gets its value as it is
initialised, so that whatever the constructor then makes of it, such as a packed copy, is right too.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from kbench.protocol.layout import raw, write
from kbench.protocol.seeds import WEIGHT_SEED
from kbench.worker.errors import whose
from kbench.worker.setup import plain_attributes, seed
from kbench.worker.watch import Sample, Slot, Watch, holds_weights, sample


@dataclass(eq=False)
class Weight:
    name: str
    value: torch.Tensor
    stock: Sample  # Of its value before any perturbation.
    perturbed: bool
    parameter: bool = True
    # As in `WeightInfo`:
    table: bool = False
    statistic: bool = False


Rule = tuple[Sequence[Slot], Callable[[Slot, Weight], bool]]  # Candidates, and a test.


def named_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """Parameters, buffers and plain attributes, under every name that they have."""
    found = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        # In a TorchScript module the first two are no dictionaries, but they do have items.
        for name, value in (
            *module._parameters.items(),
            *module._buffers.items(),
            *vars(module).items(),
        ):
            if holds_weights(value):
                found[f"{prefix}.{name}".lstrip(".")] = value
    return found


def float_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    return {name: x for name, x in named_tensors(model).items() if x.is_floating_point()}


class Draft:
    """The first construction. It needs no weights. Large tensors are made on `device`."""

    def __init__(self, construct: Callable[[], nn.Module], device: str | None = None) -> None:
        self._construct, self._device = construct, device
        self.model, self._slots = self._run(lambda index, slot: None)
        self._watched = len(self._slots)
        # Copies made by `deepcopy` appear without being registered.
        self._names = named_tensors(self.model)
        seen = {id(slot.tensor) for slot in self._slots}
        late = {id(t): t for t in self._names.values() if id(t) not in seen}
        self._slots += [Slot(tensor, False, [sample(tensor)]) for tensor in late.values()]

    def slots(self) -> dict[str, Slot]:
        """Each once, under its tensor's first name, in the order of their creation."""
        names = {id(tensor): name for name, tensor in reversed(self._names.items())}
        return {names[id(s.tensor)]: s for s in self._slots if id(s.tensor) in names}

    def finish(self, weights: Sequence[Weight]) -> tuple[nn.Module, dict[str, str]]:
        """The model with these weights, and its own name for each that it has a place for.

        That name is empty where the constructor kept only what it made of the weight.
        """
        matches = self._match(weights)
        names = {id(slot.tensor): name for name, slot in self.slots().items()}
        places: dict[str, str] = {}
        for slot, weight in matches.items():
            places[weight.name] = places.get(weight.name) or names.get(id(slot.tensor), "")
        plan = {
            index: (matches[slot], step)
            for index, slot in enumerate(self._slots)
            if slot in matches and (step := _last_step(slot, matches[slot])) is not None
        }
        if all(_in_place_already(self._slots[i], weight) for i, (weight, _) in plan.items()):
            return self.model, places

        def give(index: int, slot: Slot) -> None:
            if index in plan and index < self._watched and len(slot.history) <= plan[index][1] + 1:
                _assign(slot.tensor, plan[index][0])

        final = {id(self._slots[i].tensor): w for i, (w, step) in plan.items() if step == math.inf}
        by_name = {name: final[id(t)] for name, t in self._names.items() if id(t) in final}
        del self.model, self._slots, self._names, matches
        model, _ = self._run(give)
        for name, tensor in named_tensors(model).items():
            if name in by_name:
                _assign(tensor, by_name[name])
        return model, places

    def _run(self, on_change: Callable[[int, Slot], None]) -> tuple[nn.Module, list[Slot]]:
        watch = Watch(on_change, self._device)
        seed(WEIGHT_SEED)
        try:
            with watch.constructing(), whose(user=True):
                model = self._construct()
                if not isinstance(model, nn.Module):
                    raise TypeError(f"{type(model).__name__} must be a subclass of torch.nn.Module")
        except (RuntimeError, TypeError):
            if not watch.moved:
                raise
        else:
            for module, key in plain_attributes(model).values():
                if any(moved() is vars(module)[key] for moved in watch.moved):
                    vars(module)[key].data = vars(module)[key].cpu()  # `Module.to` leaves it there.
            return model, watch.slots
        self._device = None  # The constructor may need its tensors on the host.
        return self._run(on_change)

    def _match(self, weights: Sequence[Weight]) -> dict[Slot, Weight]:
        """By name; then by value, which the shared seed gives; then by order and shape."""
        slot_of = {id(slot.tensor): slot for slot in self._slots}
        matches: dict[Slot, Weight] = {}
        # `norm_bias` stands for `norm.bias`, as in a module that has absorbed its layers.
        taken = {weight.name for weight in weights}
        alike = {n.replace(".", "_"): t for n, t in self._names.items() if n not in taken}
        left: list[Weight] = []
        for weight in weights:
            tensor = self._names.get(weight.name, alike.get(weight.name.replace(".", "_")))
            slot = slot_of.get(id(tensor))
            fits = slot is not None and _same_shape(slot.shape, weight.value.shape)
            if weight.table:
                if slot and fits and slot.is_placeholder:
                    matches.setdefault(slot, weight)
                continue
            if slot and fits and (not slot.derived or slot.history[-1] == weight.stock):
                matches.setdefault(slot, weight)
            if not slot or not fits or slot.derived:
                left.append(weight)  # A derived tensor is right once its source is.
        free = [slot for slot in self._slots if slot not in matches and not slot.derived]
        parameters = [slot for slot in free if isinstance(slot.tensor, nn.Parameter)]
        # A running mean of zeros must not take the place of a bias, so such buffers choose last.
        first = [weight for weight in left if weight.parameter or not _flat(weight.stock)]
        first = left if _in_step(parameters, left) else first
        by_value = [(parameters, _has_been), (free, _has_been)]
        by_shape = [(parameters, _equally_flat), (parameters, lambda slot, weight: True)]
        pairs = _pair(first, by_value)
        if len(pairs) < len(first) and _in_step(parameters, first):
            pairs = dict(zip(parameters, first, strict=True))
        return matches | _pair(left, by_value + by_shape, _pair(first, by_shape, pairs))


def _in_step(slots: Sequence[Slot], weights: Sequence[Weight]) -> bool:
    return len(slots) == len(weights) and all(
        _fits(slot, weight) for slot, weight in zip(slots, weights, strict=True)
    )


def _pair(
    weights: Sequence[Weight], rules: Sequence[Rule], pairs: dict[Slot, Weight] | None = None
) -> dict[Slot, Weight]:
    """Rule by rule, give each weight the first free slot of its shape that fits."""
    pairs = dict(pairs or {})
    for slots, fits in rules:
        for weight in [weight for weight in weights if weight not in pairs.values()]:
            for slot in slots:
                if slot not in pairs and _fits(slot, weight) and fits(slot, weight):
                    pairs[slot] = weight
                    break
    return pairs


def _has_been(slot: Slot, weight: Weight) -> bool:
    return weight.stock in slot.history[slot.initialised :]


def _equally_flat(slot: Slot, weight: Weight) -> bool:
    return _flat(slot.history[-1]) == _flat(weight.stock)


def _last_step(slot: Slot, weight: Weight) -> float | None:
    """Until which change the slot is overwritten. Later ones are the constructor's own work."""
    for step in range(slot.initialised, len(slot.history)):
        if slot.history[step] == weight.stock:
            return step if step < len(slot.history) - 1 else math.inf
    return None if _same_draw(slot.history[-1], weight.stock) else math.inf


def _same_draw(values: Sample, stock: Sample) -> bool:
    """Whether the values are the reference's random ones, already scaled, rounded or transposed."""
    if _flat(stock) or not stock[0] or not values[0]:
        return False
    factor = values[0] / stock[0]
    scaled = all(
        math.isclose(a, b * factor, rel_tol=0.02) for a, b in zip(values, stock, strict=True)
    )
    return factor == 1 or (scaled and len(stock) >= 8)


def _in_place_already(slot: Slot, weight: Weight) -> bool:
    if weight.perturbed or weight.stock not in slot.history:
        return False
    if slot.history[-1] != weight.stock or slot.tensor.shape != slot.shape:  # It is transformed.
        return True
    tensor = slot.tensor.detach().to(weight.value.device, weight.value.dtype)
    return torch.equal(raw(tensor.reshape(weight.value.shape)), raw(weight.value))


def _assign(tensor: torch.Tensor, weight: Weight) -> None:
    if _same_shape(tensor.shape, weight.value.shape) and 0 not in tensor.stride():
        write(tensor.detach(), weight.value.reshape(tensor.shape))


def _fits(slot: Slot, weight: Weight) -> bool:
    same_kind = slot.tensor.is_floating_point() == weight.value.is_floating_point()
    return same_kind and _same_shape(slot.shape, weight.value.shape)


def _same_shape(a: torch.Size, b: torch.Size) -> bool:
    return [n for n in a if n != 1] == [n for n in b if n != 1]


def _flat(values: Sample) -> bool:
    return len(set(values)) == 1
