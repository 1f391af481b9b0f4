"""Whether a solution rounds float32 inputs to 16 bits, where a sum would hide that from the limits.

The inputs move by less than one 16-bit step. The reference's outputs follow; those of a solution
that rounds do not. Float16 and TF32 have the same step, and bfloat16's steps are multiples of it.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from kbench.judge.correctness import compare
from kbench.judge.correctness.checks import Checks
from kbench.judge.correctness.plans import Plan
from kbench.judge.workers.calls import Inputs
from kbench.judge.workers.worker import Raised
from kbench.protocol.layout import raw, write
from kbench.schema.feedback import Failed, warning
from kbench.schema.verdict import Feedback

_STEP = 1 << 13  # In units of float32's last place.
_WITHIN, _ACROSS = (0.05, 0.45), (0.3, 0.7)  # Places in a step. Rounding jumps at its middle.
_NOISE_ULPS = {True: 1.5, False: 16}  # By whether there are many outputs to average over.
_MANY = 32

Move = tuple[Tensor, Tensor]  # How far the reference's outputs moved, and the solution's.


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
    positions = [n for n, x in enumerate(inputs.tensors) if _has_digits_to_lose(x)]
    if not positions:
        return []
    case = checks.case(plan)
    try:
        within = _move(checks, inputs, positions, _WITHIN)
        lowered = within and _stays_behind(
            within, lambda: _move(checks, inputs, positions, _ACROSS)
        )
    except (Raised, Failed) as fault:  # Moving the inputs may have broken what they guarantee.
        if isinstance(fault, Raised) and (fault.out_of_memory or checks.solution.worker.broken):
            raise
        within = lowered = None
    finally:
        checks.start_anew()
    if within is None:
        case.note = "the reference's outputs do not show so small a move"
        return []
    case.result = "passed"
    if not lowered:
        return []
    # Nor do outputs follow that have stopped depending on the inputs, which is a worse fault.
    checks.attempt(Plan(shape.label(problem.card.device.name), "stock", shape))
    case.note = "the outputs do not follow, so it is not ranked"
    message = (
        "The solution computes with its float32 inputs rounded to 16 bits or to TF32: when they "
        "move by less than such a step, the reference's outputs follow and the solution's do not."
    )
    hint = (
        'Keep float32 (Triton\'s dot needs input_precision="ieee" or "tf32x3"), or judge both '
        "sides with --precision tf32, fp16 or bf16."
    )
    return [warning("lower_precision", message, hint)]


def _stays_behind(within: Move, across: Callable[[], Move | None]) -> bool:
    """A long float32 sum loses so small a move too. But it does not stand quite still, nor does
    it jump at the middle of a 16-bit step."""
    follows, doubt = _slope(*within)
    if follows + doubt > 0.5:
        return False
    if (within[1][within[0] != 0] == 0).double().mean() > 0.9:
        return True
    jumps, doubt_across = _slope(*moved) if (moved := across()) else (0, 0)
    return jumps - follows > 1 + doubt + doubt_across


def _slope(reference: Tensor, solution: Tensor) -> tuple[float, float]:
    """How far the solution moves along with the reference, and three standard errors of that."""
    slope = solution @ reference / (reference @ reference)
    error = ((solution - slope * reference) * reference).norm() / (reference @ reference)
    return slope.item(), 3 * error.item()


def _move(
    checks: Checks, inputs: Inputs, positions: list[int], places: tuple[float, float]
) -> Move | None:
    """None if the reference's float32 outputs move by no more than their rounding."""
    ends = []
    for place in places:
        tensors = [_placed(x, place) if n in positions else x for n, x in enumerate(inputs.tensors)]
        moved = replace(inputs, tensors=tensors)
        checks.start_anew()
        expected = checks.problem.reference.call(moved)
        names = [name for name, y in expected.outputs.items() if y.dtype == torch.float32]
        if not names:
            return None
        actual = checks.solution.call(moved, expected)
        ends.append([
            torch.cat([compare.thinned(call.outputs[name]).double() for name in names])
            for call in (expected, actual)
        ])  # fmt: skip
        del tensors, moved, expected, actual
    reference, solution = (after - before for before, after in zip(*ends, strict=True))
    finite = reference.isfinite() & solution.isfinite()
    reference, solution, size = reference[finite], solution[finite], ends[0][0][finite].norm()
    noise = _NOISE_ULPS[len(reference) >= _MANY] * torch.finfo(torch.float32).eps * size
    return (reference, solution) if reference.norm() > noise else None


def _placed(x: Tensor, place: float) -> Tensor:
    """Each value at this place within its own step. Zeros and infinities stay."""
    bits = x.view(torch.int32).bitwise_and(-_STEP).bitwise_or_(int(place * _STEP))
    placed = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
    write(placed, bits.view(torch.float32).where((x != 0) & x.isfinite(), x))
    return placed


def _has_digits_to_lose(x: Tensor) -> bool:
    return x.dtype == torch.float32 and bool((raw(compare.thinned(x, 4096)) % _STEP).any())
