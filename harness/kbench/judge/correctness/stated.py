"""A tolerance or a checker that the problem states. It decides in place of kbench's limits."""

from kbench.judge.correctness import compare
from kbench.judge.correctness.plans import Trial
from kbench.judge.prepared import PreparedProblem


def complaints(problem: PreparedProblem, trial: Trial, names: list[str]) -> dict[str, str | None]:
    """For each of `names` that the problem has a rule for: what is wrong, or None."""
    found: dict[str, str | None] = {}
    if tolerance := trial.plan.shape.tolerance or problem.problem.settings.tolerance:
        sides = [
            call.results(trial.expected, trial.inputs) for call in (trial.actual, trial.expected)
        ]
        for name in names:
            count = compare.beyond_tolerance(sides[0][name], sides[1][name], tolerance)
            total, found[name] = sides[1][name].numel(), None
            if total - count < tolerance.matching * total:
                needed = f", of which {tolerance.matching:.2%} must match" * (
                    tolerance.matching < 1
                )
                found[name] = (
                    f"{count:,} of {total:,} elements{needed} are beyond the problem's tolerance "
                    f"(rtol {tolerance.rtol:g}, atol {tolerance.atol:g})"
                )
    if trial.inputs.weights.described.has_checker and trial.expected.outputs:
        complaint = problem.reference.complaint(trial.inputs, trial.expected, trial.actual)
        first, *others = trial.expected.outputs
        found |= dict.fromkeys(others)
        found[first] = complaint and f"the problem's checker says: {complaint[:1000]}"
    return found
