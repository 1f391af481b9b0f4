"""What the reference itself gets wrong, and where it is unstable. Both take further runs of it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kbench.devices.base import Device
from kbench.judge.correctness import compare
from kbench.judge.correctness.compare import Errors, Limit
from kbench.judge.correctness.plans import Plan, Trial
from kbench.judge.prepared import PreparedProblem
from kbench.judge.workers.calls import Call, Inputs
from kbench.judge.workers.worker import Raised
from kbench.protocol.messages import Vary

FEW = 256  # With fewer elements, one draw says little about an output's usual error or size.
RARE = 0.01  # At most this share of an output's elements can be excused as unstable.
MEANINGLESS = 0.1  # With an error above this, the reference cannot serve as one.
NOISE = Errors(FEW, 0, 40.0, 250.0)  # Where the right answer is 0 and the reference gives noise.
_GROSS = Limit(None, 0.1)
_ROW_SHARE = 0.2
_USUAL_DRAWS = 2
_LEAST_FOR_USUAL = 16  # Elements.


class Calibration:
    def __init__(self, problem: PreparedProblem, *, last_resort: bool) -> None:
        """Unless it is the `last_resort`, a run that lacks memory ends the attempt: with more
        room it might work, and a verdict must not depend on who else is on the card."""
        self._problem, self._reference, self._last_resort = problem, problem.reference, last_resort
        self._device = problem.card.device

    def run(
        self,
        variant: Vary,
        inputs: Inputs,
        expected: Call,
        earlier: Sequence[Inputs] = (),
        tensors: Sequence[Tensor] = (),
    ) -> dict[str, Tensor] | None:
        """The variant's results under the names of `expected`'s. None if it cannot run."""
        try:
            with self._reference.varied(inputs.weights, variant, tensors):
                for before in earlier:
                    self._reference.call(before)
                call = self._reference.call(inputs)
        except Raised as fault:
            if fault.out_of_memory and not self._last_resort:
                raise
            return None
        if len(call.outputs) != len(expected.outputs):
            return None
        results, wanted = call.results(expected, inputs), expected.results(expected, inputs)
        return {name: y for name, y in results.items() if y.shape == wanted[name].shape}

    def rerun(self, variant: Vary, trial: Trial, *tensors: Tensor) -> dict[str, Tensor] | None:
        return self.run(variant, trial.inputs, trial.expected, trial.earlier, tensors)

    def exact(
        self, inputs: Inputs, expected: Call, earlier: Sequence[Inputs] = ()
    ) -> tuple[dict[str, Tensor], str]:
        """The reference's results by better arithmetic, and a note if that is not float64."""
        if truth := self.run(Vary(kind="float64"), inputs, expected, earlier):
            return truth, ""
        if truth := self.run(Vary(kind="float32"), inputs, expected, earlier):
            return truth, "float64 cannot run, so the limit comes from plain float32"
        return {}, "float64 cannot run, so the limit is the base tolerance alone"

    def usual_errors(self, plan: Plan) -> dict[str, Errors]:
        """The least errors of the reference on draws that are fixed for the problem.

        They spare most calls a float64 run. An ill-conditioned draw raises no other's limit.
        """
        problem = self._problem
        if problem.sequence_length or plan.rescaled:
            return {}
        with self._reference.held():
            if plan.key not in problem.usual_errors:
                first, *others = (self._own_errors(plan, n) for n in range(_USUAL_DRAWS))
                problem.usual_errors[plan.key] = {
                    name: min(errors, *(o.get(name, Errors(0)) for o in others), key=lambda e: e.l2)
                    for name, errors in first.items()
                }
        return problem.usual_errors[plan.key]

    def _own_errors(self, plan: Plan, number: int) -> dict[str, Errors]:
        inputs = self._problem.draw(plan.shape, self._problem.seed, f"usual {number}", plan.changes)
        try:
            expected = self._reference.call(inputs)
        except Raised as fault:
            if fault.out_of_memory:
                raise
            return {}
        truth, wanted = self.exact(inputs, expected)[0], expected.results(expected, inputs)
        found = {name: own_errors(wanted[name], y, self._device) for name, y in truth.items()}
        return {
            name: errors
            for name, errors in found.items()
            if errors is NOISE or (errors.elements >= _LEAST_FOR_USUAL and errors.l2 <= MEANINGLESS)
        }


def own_errors(expected: Tensor, truth: Tensor, device: Device | None) -> Errors:
    """The reference's errors, without the rare elements that fell on the other side of a step."""
    if compare.is_exact(expected):
        return Errors(expected.numel())
    errors = compare.measure(truth, expected, _GROSS, device)
    if 0 < errors.wrong <= RARE * errors.elements:
        gross = torch.zeros_like(expected, dtype=torch.bool)
        compare.measure(truth, expected, _GROSS, device, mark=gross)
        errors = compare.measure(truth, expected, _GROSS, device, excused=with_their_rows(gross))
    if errors.l2 > MEANINGLESS:
        where = device.name if device else None
        true_size, size = (compare.survey(y, where)[0] for y in (truth, expected))
        return NOISE if true_size < size / 2 else errors
    return errors


def with_their_rows(mask: Tensor) -> Tensor:
    """In place. A token that went to another expert differs in all of its row, if less in parts."""
    for index in compare.pieces(mask.shape) if mask.dim() > 1 else ():
        piece = mask[index]
        piece |= piece.sum(-1, keepdim=True) >= _ROW_SHARE * piece.shape[-1]
    return mask


def mark_reached(
    mask: Tensor, want: Tensor, got: Tensor, moved: Tensor, size: float, device: Device
) -> None:
    """Mark the elements that a nudge of the relative `size` has moved as far as `got` is off."""
    for index in compare.pieces(want.shape):
        if compare.is_exact(want):
            mask[index] |= moved[index] == got[index]
            continue
        e, s, m = (compare.widen(t[index], device.name) for t in (want, got, moved))
        swing = (m - e).abs()
        ordinary = 4 * max(size, torch.finfo(want.dtype).eps) * e.abs()
        mask[index] |= ((swing > ordinary) & ((s - e).abs() <= 2 * swing)).to(mask.device)
