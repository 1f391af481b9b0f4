"""The problem inside the judge: its weights, and runs of its model that no runner takes part in."""

import copy
import math
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from kbench.device.cpu import HostRegion
from kbench.device.region import pack
from kbench.errors import ProblemError
from kbench.judge.inputs import Inputs
from kbench.model import setup
from kbench.model.outputs import as_tensor, flatten
from kbench.model.watch import sample
from kbench.model.weights import Draft, Weight, named_tensors
from kbench.schema.problem import Problem
from kbench.wire import Message

_BIAS_SIZE = 0.1
_STATISTICS = ("running_mean", "running_var")


class Reference:
    def __init__(self, problem: Problem, scratch: Path, device: str, precision: str) -> None:
        self.source, self.device, self._precision = problem.source, device, precision
        setup.set_flags(precision)
        setup.seed(setup.WEIGHT_SEED)
        try:
            self.module = setup.execute(problem.source, scratch / setup.PROBLEM_FILE)
            for name in ("Model", "get_inputs", "get_init_inputs"):
                if not callable(getattr(self.module, name, None)):
                    raise ProblemError(f"The problem {problem.name} defines no {name}.")
            self.mistakes = setup.execute(problem.mistakes, scratch / "kbench_mistakes.py")
            self._arguments = setup.init_arguments(self.module)
            draft = Draft(lambda: self.module.Model(*self._arguments))
            self.model = draft.model
            self.training = setup.needs_training_mode(self.model)
        except ProblemError:
            raise
        except (Exception, SystemExit) as error:
            raise ProblemError(f"The problem {problem.name} does not load: {error!r}.") from error
        self.weights = list(_offered(draft.tensors()))
        self._stock: dict[str, float] = {}

    def perturb(self) -> None:
        """Constant weights hide a kernel that ignores or misplaces them, so make them random."""
        given = [value for value in tree_leaves(self._arguments) if isinstance(value, float)]
        for weight in self.weights:
            value, first = weight.value, weight.stock[0]
            if len(set(weight.stock)) > 1 or not (value == first).all():
                continue
            # A solution may well keep a constructor's argument as a plain number.
            from_argument = any(math.isclose(first, number, rel_tol=1e-6) for number in given)
            reasons_to_keep = [value.numel() == 1, from_argument, first not in (0, 1)]
            if sum(reasons_to_keep) >= 2:
                continue
            if first == 0:
                fan_in = value.numel() // len(value) if value.dim() > 1 else 1
                value.copy_(torch.randn(value.shape) * min(_BIAS_SIZE, fan_in**-0.5))
            else:
                value.mul_(0.5 + torch.rand(value.shape))
            weight.perturbed, self._stock[weight.name] = True, first

    def share_weights(self) -> tuple[Message, int]:
        """The message that constructs a runner's model, and the descriptor that goes with it."""
        layouts, size = pack([weight.value for weight in self.weights])
        region, descriptor = HostRegion.create(size)
        for weight, layout in zip(self.weights, layouts, strict=True):
            region.put(layout, weight.value)
        described = [
            [weight.name, layout.to_json(), weight.stock, weight.perturbed]
            for weight, layout in zip(self.weights, layouts, strict=True)
        ]
        return {"size": region.size, "weights": described, "training": self.training}, descriptor

    def copy(self, *, stock_weights: bool = False) -> nn.Module:
        """The model as the runners have it, on the device."""
        model = copy.deepcopy(self.model)
        for name, tensor in named_tensors(model).items():
            if stock_weights and name in self._stock:
                tensor.fill_(self._stock[name])
        return setup.place(model, self.device, self._precision, training=self.training)

    def run(
        self,
        model: Callable[..., object],
        inputs: Inputs,
        convert: Callable[[torch.Tensor], torch.Tensor] = torch.clone,
    ) -> list[torch.Tensor]:
        """`convert` is applied to each floating-point input, and must return a new tensor."""
        placed = (tensor.to(self.device) for tensor in inputs.tensors)
        arguments = inputs.rebuild(
            [convert(x) if x.is_floating_point() else x.clone() for x in placed]
        )
        setup.seed(setup.WEIGHT_SEED)
        return [as_tensor(leaf, self.device) for _, leaf in flatten(model(*arguments))]


def _offered(tensors: dict[str, torch.Tensor]) -> Iterator[Weight]:
    """Parameters, and the buffers that hold data. A mask is for a solution to make its way."""
    for name, tensor in tensors.items():
        values = sample(tensor)
        noisy = len(set(values)) > max(len(values) // 2, 2) and all(map(math.isfinite, values))
        if isinstance(tensor, nn.Parameter) or noisy or name.endswith(_STATISTICS):
            yield Weight(name, tensor.detach(), values, perturbed=False)
