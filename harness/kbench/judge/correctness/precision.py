"""Whether a solution rounds float32 operands to 16 bits, where a sum would hide that from limits.

Inputs or a weight move by less than one 16-bit step. The reference's outputs follow; those of a
solution that rounds do not. Float16 and TF32 have the same step, and bfloat16's is a multiple.

What the model computes on the way cannot be moved so. There the reference rounds a product's
operands instead, and a solution that does the same has the very same errors.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from kbench.judge.correctness.checks import Checks
from kbench.judge.plan import PRECISION, Check
from kbench.judge.workers.calls import Call, Inputs, Weights
from kbench.judge.workers.worker import Raised
from kbench.numerics import compare
from kbench.protocol.layout import raw, strided_copy, write
from kbench.protocol.messages import Vary
from kbench.schema.feedback import Failed, warning
from kbench.schema.verdict import Feedback

_STEP = 1 << 13  # In units of float32's last place.
_WITHIN, _ACROSS = (0.05, 0.45), (0.3, 0.7)  # Places in a step. Rounding jumps at its middle.
_END = 0.98  # Of its own half of a step, up to which no way of rounding changes a value.
_FAR = (0.05, 8.05)  # A whole step of bfloat16.
_EPS = torch.finfo(torch.float32).eps
_NOISE_ULPS = {True: 1.5, False: 16}  # By whether there are many outputs to average over.
_MANY = 32
_VISIBLE_ULPS = 4  # Smaller errors tell nothing of their cause.
_ROUNDING = 2e-4  # The typical relative error of float16.
_MAX_ALONE = 3  # Inputs, and weights, that are tried one by one: the largest.
_LOST_BITS = {13: "float16 or TF32", 16: "bfloat16"}
_ROUNDED: dict[Any, str] = {"rounded": "operands", "rounded_results": "results"}
_BEYOND_TF32 = 3  # Two sides' errors of TF32 add up to 1.4 of one, and bfloat16 gives 8.
_MOVES = (2**-18, 2**-6)  # Far below a step of float16, and beyond one of bfloat16.
_SERIAL = _EPS / 3  # Times the root of its length: thrice the error of a serial sum in float32.
_MAX_PRODUCTS = 8  # That are rounded one by one: the first.
_SAME_ERRORS = 4  # Draws. With few outputs, one may agree by chance.
_COPIED_BYTES = 1 << 30
_RESERVE = 0.5  # Of the time for this test, which constructing the solution anew must leave.
_KEEP_FLOAT32 = (
    'Keep float32 (Triton\'s dot needs input_precision="ieee" or "tf32x3"), or judge both '
    "sides with --precision tf32, fp16 or bf16."
)
_DOES_NOT_FOLLOW = (
    "The solution computes with {} rounded to 16 bits or to TF32: when the values move by less "
    "than such a step, the reference's outputs follow and the solution's do not."
)
_ERRS_ALIKE = (
    "The solution computes in {}: on several draws, its errors are those that the reference "
    "makes when it rounds the {} of {} to that."
)
_ERRS_IN_STEPS = (
    "The solution rounds to {} on the way: its errors are as large as that makes them, and they "
    "change in steps as the inputs move."
)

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


def check(checks: Checks, timeout: float) -> list[Feedback]:
    """A warning that costs the solution its rank, or nothing. The solution gets `timeout` seconds
    for this alone, so that being slow cannot spare it the test."""
    (planned,) = (check for check in checks.planned if check.name == PRECISION)
    if reason := planned.left_out or _needless(checks, planned):
        checks.skip(planned, reason)
        return []
    inputs, worker = checks.draw(planned, forward_only=True), checks.solution.worker
    inputs = replace(inputs, homes=())  # Inputs that share memory could not move apart.
    if not _largest(inputs.tensors) and not _matrices(inputs.weights):
        checks.skip(planned, "no input or weight has float32's digits to lose")
        return []
    checks.skip(planned, "the reference's outputs do not show so small a move")
    budget, worker.budget_s = worker.budget_s, timeout
    probe, case = _Probe(checks, planned, inputs), checks.case(planned)
    try:
        operands = itertools.chain(probe.rounded_inputs(), probe.rounded_weights())
        findings = itertools.chain(map(_DOES_NOT_FOLLOW.format, operands), probe.rounded_products())
        finding = next(findings, None)
    except (Raised, Failed) as fault:  # Moving the operands may have broken what they guarantee.
        if isinstance(fault, Raised) and (fault.out_of_memory or worker.broken):
            raise
        finding, case.result, case.note = None, "skipped", "the reference refuses the moved values"
        if isinstance(fault, Failed) or fault.worker is worker:
            probe.hindrance = f"it fails when its operands move by less than 0.1% ({fault})"
    finally:
        checks.start_anew()
    # Outputs that have gone stale do not follow either, and a new model's first call may compile.
    if finding or probe.reconstructed:
        checks.attempt(checks.planned[0])
    worker.budget_s = budget
    if finding:
        case.result, case.note = "failed", "it rounds to a lower precision, so it is not ranked"
        return [warning("lower_precision", finding, _KEEP_FLOAT32)]
    if probe.hindrance:
        case.result, case.note = "skipped", probe.hindrance[:500]
        message = f"The solution's precision could not be tested: {case.note}."
        return [
            warning("precision_untested", message, "Mend that, or raise --timeout if it is slow.")
        ]
    return []


def _needless(checks: Checks, planned: Check) -> str:
    problem, shape = checks.problem, planned.shape
    described = problem.reference.weights(shape.init).described
    if checks.rules.arithmetic:
        return f"{checks.rules.arithmetic[0]} is allowed"
    if checks.randomness.is_own:
        return "the solution's own random numbers hide so small a move"
    is_stated = shape.tolerance or problem.problem.settings.tolerance
    if is_stated or (problem.setting.policy.foreign and described.has_checker):
        return "the problem's own rule decides about precision"
    return ""


class _Probe:
    def __init__(self, checks: Checks, check: Check, inputs: Inputs) -> None:
        self._checks, self._check, self._inputs = checks, check, inputs
        self._case = checks.case(check)
        self.reconstructed = False
        described = inputs.weights.described
        # cuDNN may round a convolution's operands to TF32, but no other's, and no further.
        self._beside_tf32 = checks.problem.card.device.has_tf32 and described.convolves
        self._may_round = described.tf32_weights if self._beside_tf32 else []
        self.hindrance = ""  # How the solution has kept the test from ending.

    def rounded_inputs(self) -> Iterator[str]:
        """In words. They are tried one by one only if some seem to stay behind."""
        positions = _largest(self._inputs.tensors)
        together = functools.partial(_with_inputs, self._inputs, positions)
        if self._beside_tf32 or not positions or not (within := self._move(together, _WITHIN)):
            return
        if self._stays_behind(together, within):
            yield "its float32 inputs"
        if len(positions) > 1 and within.slope()[0] < 0.9:
            for n in positions[:_MAX_ALONE]:
                alone = functools.partial(_with_inputs, self._inputs, [n])
                if self._rounds(alone, self._move(alone, _WITHIN)):
                    yield f"its float32 input {n}"

    def rounded_weights(self) -> Iterator[str]:
        """They give away an inner layer. Each takes a new construction, so there must be cause."""
        inputs, worker = self._inputs, self._checks.solution.worker
        infos, reserve = inputs.weights.described.weights, _RESERVE * worker.budget_s
        matrices = [n for n in _matrices(inputs.weights) if infos[n].name not in self._may_round]
        if not matrices or not (stock := self._unmoved).names:
            return
        if not self._errs_as_rounding_would(stock):
            self._case.result, self._case.note = "passed", ""
            return
        for n in matrices[:_MAX_ALONE]:
            if worker.budget_s < reserve:
                self.hindrance = "constructing it anew with other weights takes too long"
                return
            self.reconstructed, alone = True, functools.partial(_with_weight, inputs, n)
            within = self._between(stock, self._outputs(alone(_END, _STEP // 2)))
            if self._rounds(alone, within):
                yield f"the float32 weight `{infos[n].name}`"

    def rounded_products(self) -> Iterator[str]:
        """A sentence. Nothing is tried unless the solution's errors so far are of that size."""
        stock = (case for case in self._checks.cases if case.kind == "stock")
        error = max((y.l2_error or 0 for case in stock for y in case.outputs), default=0)
        if error < _VISIBLE_ULPS * _EPS or self._inputs.bytes > _COPIED_BYTES:
            return
        rounded = self._rounded_error()
        if not 0 < (_BEYOND_TF32 * rounded if self._beside_tf32 else rounded / 10) < error:
            return
        found = self._unmoved
        lost = [max(_LOST_BITS)] if self._beside_tf32 else _LOST_BITS
        for kind, bits, number in itertools.product(_ROUNDED, lost, range(1 + _MAX_PRODUCTS)):
            variant = Vary(kind=kind, size=bits, number=number)
            moved = self._varied(variant, self._inputs, found.names, found.reference)
            again = (self._errs_again(variant) for _ in range(_SAME_ERRORS - 1))
            if _errs_by(found, moved) and all(again):
                which = f"its matrix product number {number}" if number else "its matrix products"
                yield _ERRS_ALIKE.format(_LOST_BITS[bits], _ROUNDED[kind], which)
        if self._errs_in_steps(found, (_BEYOND_TF32 if self._beside_tf32 else 1) * rounded):
            yield _ERRS_IN_STEPS.format("bfloat16" if self._beside_tf32 else "16 bits or TF32")

    def _errs_in_steps(self, found: Outputs, least: float) -> bool:
        """Errors of float32 change at the least move of the inputs, and those of an approximate
        formula hardly at all. Those of a narrower type last for a part of its step.

        A long serial sum rounds its terms as coarsely, so its errors must be too small as well.
        """
        positions, errors = _largest(self._inputs.tensors), found.solution - found.reference
        if not positions or len(errors) < _MANY:
            return False
        changes = []
        for move in _MOVES:
            moved = self._outputs(_moved(self._inputs, positions, move))
            if len(moved.reference) != len(errors):
                return False
            changes.append(_size(moved.solution - moved.reference - errors) / math.sqrt(2))
        (near, far), scale = changes, _size(found.reference)
        if not far > max(2 * near, _size(errors) / 2, least * scale):
            return False
        with self._checks.problem.reference.held() as model:
            terms = max((value.terms for value in model.trace(self._inputs, 0).values), default=0)
        return far > _SERIAL * math.sqrt(terms) * scale

    @functools.cached_property
    def _unmoved(self) -> Outputs:
        return self._outputs(self._inputs)

    def _rounded_error(self) -> float:
        problem = self._checks.problem
        with problem.reference.held():
            if problem.rounded_error is None:
                self._checks.start_anew()
                inputs = problem.draw(self._check.shape, problem.seed, "rounded", forward_only=True)
                expected = problem.reference.call(inputs)
                plain = _vector(expected, names := _float32_names(expected))
                del expected
                variants = [Vary(kind="rounded", size=min(_LOST_BITS))]
                if self._beside_tf32:  # Where cuDNN has rounded already, only not rounding shows.
                    variants.append(Vary(kind="float32"))
                moved = max(_size(self._varied(v, inputs, names, plain)) for v in variants)
                problem.rounded_error = moved / (_size(plain) or 1)
        return problem.rounded_error

    def _errs_again(self, variant: Vary) -> bool:
        inputs = self._checks.draw(self._check, forward_only=True)
        found = self._outputs(inputs)
        return _errs_by(found, self._varied(variant, inputs, found.names, found.reference))

    def _varied(self, variant: Vary, inputs: Inputs, names: list[str], plain: Tensor) -> Tensor:
        """How the reference's outputs move. Empty, if they change their sizes."""
        reference = self._checks.problem.reference
        with reference.varied(inputs.weights, variant):
            varied = _vector(reference.call(inputs), names)
        return varied - plain if len(varied) == len(plain) else plain[:0]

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
        error = _size(stock.solution - stock.reference)
        if error <= _EPS / 2 * _size(stock.reference):
            return False
        nudged = Vary(kind="nudged_wide", size=_ROUNDING)
        moved = self._varied(nudged, self._inputs, stock.names, stock.reference)
        return len(moved) == len(stock.reference) and error > _size(moved) / 10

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
        names = _float32_names(expected)
        actual = self._checks.solution.call(inputs, expected) if names else expected
        return Outputs(names, _vector(expected, names), _vector(actual, names))


def _errs_by(found: Outputs, moved: Tensor) -> bool:
    """Whether `moved` is in the solution's errors at its full size, and makes up much of them."""
    if len(moved) != len(found.reference):
        return False
    errors, moved = (y.nan_to_num(0, 0, 0) for y in (found.solution - found.reference, moved))
    if _size(moved) <= _VISIBLE_ULPS * _EPS * _size(found.reference):
        return False
    slope = Move(moved, errors).slope()[0]
    return abs(slope - 1) < 0.25 and _size(errors - moved) < 0.85 * _size(errors)


def _float32_names(call: Call) -> list[str]:
    return [name for name, y in call.outputs.items() if y.dtype == torch.float32]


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


def _moved(inputs: Inputs, positions: list[int], move: float) -> Inputs:
    """Each value moves by up to this share of itself."""
    tensors = inputs.tensors.copy()
    for n in positions:
        x, noise = _copy(tensors[n]), torch.Generator(tensors[n].device).manual_seed(n)
        write(x, x * torch.empty_like(x).uniform_(1 - move, 1 + move, generator=noise))
        tensors[n] = x
    return replace(inputs, tensors=tensors)


def _with_weight(inputs: Inputs, position: int, place: float, step: int = _STEP) -> Inputs:
    """Both sides are constructed anew with it, so a copy that `__init__` makes moves too."""
    weights = inputs.weights
    values, infos = list(weights.values), list(weights.described.weights)
    values[position] = _place(_copy(values[position]), place, step)
    infos[position] = infos[position].model_copy(update={"perturbed": True})
    described = weights.described.model_copy(update={"weights": infos})
    return replace(inputs, weights=replace(weights, described=described, values=values))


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
