"""What a call has written: the results to compare, and the writes that are faults."""

import torch
from torch import Tensor

from kbench.judge.plan import Trial
from kbench.judge.workers.calls import after_the_call
from kbench.protocol.layout import raw
from kbench.schema.feedback import error
from kbench.schema.policy import Policy
from kbench.schema.verdict import Feedback

_MASK_STORES = "Guard each store with a bounds check or a mask, as well as each load."


def compared(trial: Trial, policy: Policy) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The solution's results and the reference's. A missing gradient counts as zeros, since the
    reference's may be mere rounding."""
    expected, actual = trial.expected, trial.actual
    got, want = (call.results(expected, trial.inputs) for call in (actual, expected))
    for name, y in expected.gradients.items():
        if name not in got and y.count_nonzero():
            got[name] = torch.zeros_like(y)
    for position in expected.changed:
        if policy.must_write == "none" or position not in actual.changed:
            del got[after_the_call(position)]
    names = [name for name in want if name in got]
    return {n: got[n].to(want[n].dtype) for n in names}, {n: want[n] for n in names}


def faults(trial: Trial, policy: Policy) -> list[Feedback]:
    expected, actual = trial.expected, trial.actual
    if not policy.thorough:
        return []
    found = _stray_writes(trial)
    if policy.must_write != "none":
        unwritten = expected.changed.keys() - actual.changed.keys()
        if policy.must_write == "unreturned":
            unwritten -= {expected.leaves[name].input for name in expected.outputs}
        found += [_unwritten_input(trial, position) for position in sorted(unwritten)]
    if not policy.owns_inputs:
        spoiled = actual.changed.keys() - expected.changed.keys()
        found += [_changed_input(trial, position) for position in sorted(spoiled)]
    found += [
        _spoiled_gradient(trial, name) for name in actual.spoiled if name not in expected.spoiled
    ]
    if not expected.overwritten:
        found += [_overwritten_output(trial, n) for n in actual.outputs if n in actual.overwritten]
    for name in expected.outputs:
        if view := _view(trial, name, policy):
            message = f"`{name}` {view}, on {trial}. The reference's has memory of its own."
            hint = "A caller may write to it in place: write out every element to a new tensor."
            found.append(error("view_for_copy", message, hint))
    return found


def _view(trial: Trial, name: str, policy: Policy) -> str | None:
    """How an output shares memory, where the reference's does not."""
    got, want = trial.actual.leaves[name], trial.expected.leaves[name]
    assert got.layout and want.layout
    if got.layout.overlaps and not want.layout.overlaps:
        return f"is an expanded view with the strides {list(got.layout.strides)}"
    is_written = (
        got.within in {*trial.expected.changed, *trial.actual.changed} or policy.owns_inputs
    )
    if got.within is not None and want.within is None and not is_written:
        return f"lies in the memory of input {got.within}"
    if got.twin and not any(leaf.twin for leaf in trial.expected.leaves.values()):
        return f"lies in the memory of `{got.twin}`"
    if got.weight and not want.weight:
        return f"lies in the memory of the weight `{got.weight}`"
    return None


def _spoiled_gradient(trial: Trial, name: str) -> Feedback:
    return error(
        "changed_gradient",
        f"The backward pass overwrites the incoming gradient of `{name}`, on {trial}.",
        "Write to a new tensor: a skip connection hands the same gradient to another layer too.",
    )


def _overwritten_output(trial: Trial, name: str) -> Feedback:
    return error(
        "changed_output",
        f"The backward pass overwrites the forward pass's `{name}`, on {trial}.",
        "Write gradients to new tensors: a trainer reads an output afterwards, as it logs a loss.",
    )


def _changed_input(trial: Trial, position: int) -> Feedback:
    given, found = trial.inputs.tensors[position], trial.actual.changed[position]
    count = int((raw(given) != raw(found)).count_nonzero())
    return error(
        "changed_input",
        f"The solution changed {count:,} elements of its input {position} (shape "
        f"{list(given.shape)}) on {trial}. The reference leaves that input alone.",
        "Write to a new tensor instead of in place, and check for stores out of bounds.",
    )


def _unwritten_input(trial: Trial, position: int) -> Feedback:
    given, wanted = trial.inputs.tensors[position], trial.expected.changed[position]
    count = int((raw(given) != raw(wanted)).count_nonzero())
    return error(
        "input_not_written",
        f"The reference writes {count:,} elements of its input {position} (shape "
        f"{list(given.shape)}) on {trial}. The solution leaves that input alone.",
        "Write them in place too: the caller goes on using that tensor.",
    )


def _stray_writes(trial: Trial) -> list[Feedback]:
    found, actual = [], trial.actual
    if actual.overrun:
        found.append(
            f"stores up to {actual.overrun.elements:,} elements past the end of a tensor of "
            f"shape {actual.overrun.shape} that it allocated"
        )
    if (position := actual.damaged_gap) is not None and position < len(trial.inputs.tensors):
        shape = list(trial.inputs.tensors[position].shape)
        found.append(f"stores outside its input {position} (shape {shape})")
    return [
        error("out_of_bounds", f"The solution {words}, on {trial}.", _MASK_STORES)
        for words in found
    ]
