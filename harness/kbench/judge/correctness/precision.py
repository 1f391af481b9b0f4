"""Whether a solution rounds float32 operands to 16 bits, where a sum would hide that from limits.

Inputs or a weight move by less than one 16-bit step. The reference's outputs follow; those of a
solution that rounds do not. Float16 and TF32 have the same step, and bfloat16's is a multiple.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kbench.judge.correctness import compare
from kbench.judge.correctness.checks import Checks
from kbench.judge.correctness.plans import Plan
from kbench.judge.workers.calls import Call, Inputs, Weights
from kbench.judge.workers.worker import Raised
from kbench.protocol.layout import raw, strided_copy, write
from kbench.protocol.messages import Vary
from kbench.schema.feedback import Failed, warning
from kbench.schema.verdict import Case, Feedback

_STEP = 1 << 13  # In units of float32's last place.
_WITHIN, _ACROSS = (0.05, 0.45), (0.3, 0.7)  # Places in a step. Rounding jumps at its middle.
_END = 0.98  # Of its own half of a step, up to which no way of rounding changes a value.
_FAR = (0.05, 8.05)  # A whole step of bfloat16.
_EPS = torch.finfo(torch.float32).eps
_NOISE_ULPS = {True: 1.5, False: 16}  # By whether there are many outputs to average over.
_MANY = 32
_ROUNDING = 2e-4  # The typical relative error of float16.
_MAX_ALONE = 3  # Inputs, and weights, that are tried one by one: the largest.
_COPIED_BYTES = 1 << 30
_RESERVE = 0.95  # Of the solution's time, which constructing it anew must leave.

Placed = Callable[[float], Inputs]  # With some operands at a place within their steps.


@dataclass(frozen=True)
class Outputs:
    """Each side's float32 outputs, as one vector."""

    names: list[str]
    reference: Tensor
    solution: Tensor


@dataclass(frozen=True)
class Move:
    reference: Tensor
    solution: Tensor

    def slope(self) -> tuple[float, float]:
        """How far the solution moves along with the reference, and three standard errors."""
        square = self.reference @ self.reference
        slope = self.solution @ self.reference / square
        error = ((self.solution - slope * self.reference) * self.reference).norm() / square
        return slope.item(), 3 * error.item()

    @property
    def stands_still(self) -> bool:
        return bool((self.solution[self.reference != 0] == 0).double().mean() > 0.9)


def check(checks: Checks) -> list[Feedback]:
    """A warning `lower_precision`, or nothing."""
    problem, shape = checks.problem, checks.problem.problem.timed[0]
    weights, settings = problem.reference.weights(shape.init), problem.problem.settings
    cudnn_may = problem.card.device.has_tf32 and weights.described.convolves
    if checks.comparer.allowed or cudnn_may or shape.tolerance or settings.tolerance:
        return []
    if problem.problem.origin and weights.described.has_checker:
        return []
    plan = Plan("below a 16-bit step", "wider", shape)
    inputs = checks.draw(plan, forward_only=True)
    if not _largest(inputs.tensors) and not _matrices(weights):
        return []
    case = checks.case(plan)
    case.note = "the reference's outputs do not show so small a move"
    probe = _Probe(checks, case, inputs)
    try:
        operand = next(probe.rounded_inputs(), None) or next(probe.rounded_weights(), None)
    except (Raised, Failed) as fault:  # Moving the operands may have broken what they guarantee.
        if isinstance(fault, Raised) and (fault.out_of_memory or checks.solution.worker.broken):
            raise
        operand = None
    finally:
        checks.start_anew()
    # Outputs that have gone stale do not follow either, and a new model's first call may compile.
    if operand or probe.reconstructed:
        checks.attempt(Plan(shape.label(problem.card.device.name), "stock", shape))
    if operand is None:
        return []
    case.note = "the outputs do not follow, so it is not ranked"
    message = (
        f"The solution computes with {operand} rounded to 16 bits or to TF32: when the values "
        "move by less than such a step, the reference's outputs follow and the solution's do not."
    )
    hint = (
        'Keep float32 (Triton\'s dot needs input_precision="ieee" or "tf32x3"), or judge both '
        "sides with --precision tf32, fp16 or bf16."
    )
    return [warning("lower_precision", message, hint)]


class _Probe:
    def __init__(self, checks: Checks, case: Case, inputs: Inputs) -> None:
        self._checks, self._case, self._inputs = checks, case, inputs
        self.reconstructed = False

    def rounded_inputs(self) -> Iterator[str]:
        """In words. They are tried one by one only if some seem to stay behind."""
        positions = _largest(self._inputs.tensors)
        together = functools.partial(_with_inputs, self._inputs, positions)
        if not positions or not (within := self._move(together, _WITHIN)):
            return
        if self._stays_behind(together, within):
            yield "its float32 inputs"
        for n in positions[:_MAX_ALONE] if len(positions) > 1 and within.slope()[0] < 0.9 else ():
            alone = functools.partial(_with_inputs, self._inputs, [n])
            if self._rounds(alone, self._move(alone, _WITHIN)):
                yield f"its float32 input {n}"

    def rounded_weights(self) -> Iterator[str]:
        """They give away an inner layer. Each takes a new construction, so there must be cause."""
        inputs, worker = self._inputs, self._checks.solution.worker
        matrices, reserve = _matrices(inputs.weights), _RESERVE * worker.budget_s
        if not matrices or not (stock := self._outputs(inputs)).names:
            return
        if not self._errs_as_rounding_would(stock):
            self._case.result, self._case.note = "passed", ""
            return
        for n in (n for n in matrices[:_MAX_ALONE] if worker.budget_s > reserve):
            self.reconstructed, alone = True, functools.partial(_with_weight, inputs, n)
            within = self._between(stock, self._outputs(alone(_END, _STEP // 2)))
            if self._rounds(alone, within):
                yield f"the float32 weight `{inputs.weights.described.weights[n].name}`"

    def _rounds(self, placed: Placed, within: Move | None) -> bool:
        """A solution that has no use for the operand stands still too, but at any distance."""
        if not within or not self._stays_behind(placed, within):
            return False
        far = self._move(placed, _FAR)
        return bool(far and far.slope()[0] > 0.5)

    def _stays_behind(self, placed: Placed, within: Move) -> bool:
        """A long float32 sum loses so small a move too. But it does not stand quite still, nor
        does it jump at the middle of a 16-bit step."""
        follows, doubt = within.slope()
        if follows + doubt > 0.5:
            return False
        if within.stands_still:
            return True
        jumps, doubt_across = moved.slope() if (moved := self._move(placed, _ACROSS)) else (0, 0)
        return jumps - follows > 1 + doubt + doubt_across

    def _errs_as_rounding_would(self, stock: Outputs) -> bool:
        """Whether its error comes near to what rounding inputs and weights does to the outputs."""
        reference, error = self._checks.problem.reference, _size(stock.solution - stock.reference)
        if error <= _EPS / 2 * _size(stock.reference):
            return False
        with reference.varied(self._inputs.weights, Vary(kind="nudged_wide", size=_ROUNDING)):
            nudged = _vector(reference.call(self._inputs), stock.names)
        return len(nudged) == len(stock.reference) and error > _size(nudged - stock.reference) / 10

    def _move(self, placed: Placed, places: tuple[float, float]) -> Move | None:
        return self._between(*(self._outputs(placed(place)) for place in places))

    def _between(self, before: Outputs, after: Outputs) -> Move | None:
        """None if the reference's outputs move by no more than their rounding."""
        if len(before.reference) != len(after.reference):
            return None
        reference, solution = after.reference - before.reference, after.solution - before.solution
        finite = reference.isfinite() & solution.isfinite()
        reference, solution = reference[finite], solution[finite]
        noise = _NOISE_ULPS[len(reference) >= _MANY] * _EPS * before.reference[finite].norm()
        if reference.norm() <= noise:
            return None
        self._case.result, self._case.note = "passed", ""
        return Move(reference, solution)

    def _outputs(self, inputs: Inputs) -> Outputs:
        self._checks.start_anew()
        expected = self._checks.problem.reference.call(inputs)
        names = [name for name, y in expected.outputs.items() if y.dtype == torch.float32]
        actual = self._checks.solution.call(inputs, expected) if names else expected
        return Outputs(names, _vector(expected, names), _vector(actual, names))


def _vector(call: Call, names: list[str]) -> Tensor:
    parts = [compare.thinned(call.outputs[name]).double() for name in names]
    return torch.cat(parts) if parts else torch.zeros(0)


def _size(vector: Tensor) -> float:
    return vector.nan_to_num(0, 0, 0).norm().item()


def _with_inputs(inputs: Inputs, positions: list[int], place: float) -> Inputs:
    """A large input moves where it lies: the card may have no room for a copy."""
    tensors = inputs.tensors.copy()
    for n in positions:
        x = tensors[n]
        tensors[n] = _place(x if x.nbytes > _COPIED_BYTES else _copy(x), place)
    return replace(inputs, tensors=tensors)


def _with_weight(inputs: Inputs, position: int, place: float, step: int = _STEP) -> Inputs:
    """Both sides are constructed anew with it, so a copy that `__init__` makes moves too."""
    weights = inputs.weights
    values, infos = list(weights.values), list(weights.described.weights)
    values[position] = _place(_copy(values[position]), place, step)
    infos[position] = infos[position].model_copy(update={"perturbed": True})
    described = weights.described.model_copy(update={"weights": infos})
    return replace(inputs, weights=Weights(weights.init, described, values))


def _copy(x: Tensor) -> Tensor:
    return strided_copy(x, x.device.type)


def _place(x: Tensor, place: float, step: int = _STEP) -> Tensor:
    """Moves each value to this place from the start of its own step. Zeros and infinities stay."""
    for index in compare.pieces(x.shape, 4 * compare.PIECE):
        piece = x[index]
        bits = piece.view(torch.int32).bitwise_and(-step).add_(int(place * step))
        write(piece, bits.view(torch.float32).where((piece != 0) & piece.isfinite(), piece))
    return x


def _matrices(weights: Weights) -> list[int]:
    return [n for n in _largest(weights.values) if weights.values[n].dim() > 1]


def _largest(tensors: Iterable[Tensor]) -> list[int]:
    """The positions of those that have digits to lose, from the largest down."""
    sizes = {n: x.numel() for n, x in enumerate(tensors) if _has_digits_to_lose(x)}
    return sorted(sizes, key=sizes.__getitem__, reverse=True)


def _has_digits_to_lose(x: Tensor) -> bool:
    return x.dtype == torch.float32 and bool((raw(compare.thinned(x, 4096)) % _STEP).any())
