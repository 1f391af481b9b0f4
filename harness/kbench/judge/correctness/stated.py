"""A tolerance or a checker that the problem states. It decides in place of kbench's limits."""

import math

from torch import Tensor

from kbench.judge.correctness import compare
from kbench.judge.correctness.plans import Trial
from kbench.judge.prepared import PreparedProblem
from kbench.schema import rules
from kbench.schema.problem import Tolerance


def complaints(problem: PreparedProblem, trial: Trial, names: list[str]) -> dict[str, str | None]:
    """For each of `names` that the problem has a rule for: what is wrong, or None."""
    found: dict[str, str | None] = {}
    tolerance = rules.tolerance(problem.problem, trial.plan.shape, problem.setting.rules)
    if tolerance:
        sides = [
            call.results(trial.expected, trial.inputs) for call in (trial.actual, trial.expected)
        ]
        checked = trial.expected.outputs if trial.inputs.weights.described.has_checker else ()
        for name in (name for name in names if name not in checked):
            found[name] = breach(sides[0][name], sides[1][name], tolerance)
    if trial.inputs.weights.described.has_checker and trial.expected.outputs:
        complaint = problem.reference.complaint(trial.inputs, trial.expected, trial.actual)
        first, *others = trial.expected.outputs
        found |= dict.fromkeys(others)
        found[first] = complaint and f"the problem's checker says: {complaint[:1000]}"
    return found


def breach(actual: Tensor, expected: Tensor, tolerance: Tolerance) -> str | None:
    """How the output breaks the tolerance, if it does."""
    count, total = compare.beyond_tolerance(actual, expected, tolerance), expected.numel()
    if total - count < tolerance.matching * total:
        needed = f", of which {tolerance.matching:.2%} must match" * (tolerance.matching < 1)
        return (
            f"{count:,} of {total:,} elements{needed} are beyond the problem's tolerance "
            f"(rtol {tolerance.rtol:g}, atol {tolerance.atol:g})"
        )
    if count or tolerance.cap is not None:
        largest = compare.largest_errors(actual, expected)[0]
        if math.isinf(largest) and tolerance.non_finite != "counted":
            return "it has NaN or infinity where the reference has not, or the reverse"
        if tolerance.cap is not None and largest > tolerance.cap:
            return f"an error of {largest:.3g} is above the problem's cap of {tolerance.cap:g}"
    if tolerance.non_finite in ("negative", "refused") or tolerance.refuse_zeros:
        size, others = compare.survey(actual)
        if others and tolerance.non_finite == "negative":
            parts = (compare.widen(actual[index]) for index in compare.pieces(actual.shape))
            others -= sum(int(part.isneginf().sum()) for part in parts)
        if others and tolerance.non_finite in ("negative", "refused"):
            return f"{others:,} elements are NaN or infinite, which these rules never allow"
        if tolerance.refuse_zeros and not size and not _any(actual) and _any(expected):
            return "it is all zero, and the reference's is not"
    return None


def _any(tensor: Tensor) -> bool:
    return any(compare.widen(tensor[index]).any() for index in compare.pieces(tensor.shape))
