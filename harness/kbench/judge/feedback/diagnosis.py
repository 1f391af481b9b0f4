"""Put a failed check into words."""

import contextlib
import itertools
import traceback
import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

from kbench.judge.feedback import patterns
from kbench.judge.feedback.inquiry import Inquiry
from kbench.judge.feedback.patterns import Evidence, Pattern
from kbench.judge.plan import Trial
from kbench.judge.prepared import PreparedProblem
from kbench.judge.reruns import Reruns
from kbench.judge.workers.calls import Call
from kbench.judge.workers.model import RemoteModel
from kbench.numerics import compare
from kbench.numerics.decision import Output
from kbench.protocol.messages import Widening
from kbench.schema.feedback import error
from kbench.schema.verdict import Feedback

_PLAIN_TYPES = ("Tensor", "Parameter")
_REMEMBERED = 64  # Answers: more than the places that inputs take in turn.
_FEW = 256
MAX_RERUN_BYTES = 8 << 30  # Beyond this, running both sides again would keep the author waiting.
_RETURN_GRADIENTS = (
    "Return one from backward for each tensor that forward takes. A parameter needs the "
    "reference's own shape: pack or transpose it in forward, where autograd follows, "
    "not in __init__."
)
_DRAW_ALIKE = (
    "Draw new random numbers in each call, at the reference's rate and with its scale. Dropout "
    "divides by 1 - p, and its backward pass needs the forward pass's mask."
)
_BY_STRIDES = "Check that the incoming gradient is made contiguous, or is read by its strides."
_TRAINERS_HINTS: dict[Widening | None, str] = {
    "a strided gradient": _BY_STRIDES,
    "an expanded gradient": _BY_STRIDES,
    "two forward passes": "Check that what backward needs is in `ctx`, not in a workspace that "
    "calls share, that each output is new, and that `.grad` is added to instead of replaced.",
    "changed weights": "Check that every call reads the parameters, or packs them again.",
}
_STALE = (
    "Check that each call writes its output, and that no result is cached by `data_ptr()` or "
    "`id()`: an allocator hands out the same memory again."
)
_STATE = Pattern(
    "No call before it failed.", "Check what is kept from one call to the next, and its use."
)


class _Answer(NamedTuple):
    call: weakref.ref[Call]
    place: int
    values: dict[str, torch.Tensor]


class Diagnosis:
    def __init__(self, problem: PreparedProblem, reruns: Reruns, solution: RemoteModel) -> None:
        self._solution = solution
        self._problem, self._reruns, self._device = problem, reruns, problem.card.device
        self._earlier: deque[_Answer] = deque(maxlen=_REMEMBERED)

    def remember(self, call: Call) -> None:
        """A few values of the solution's answer, which a stale one would equal."""
        results = call.outputs | call.gradients
        few = {name: _few(y, y).clone() for name, y in results.items()}
        self._earlier.appendleft(_Answer(weakref.ref(call), call.place, few))

    def wrong_values(self, trial: Trial, output: Output, *, brief: bool = False) -> Feedback:
        subject, complaint = f"`{output.name}`", output.complaint
        if output.name in trial.expected.gradients and not output.is_gradient:
            return self._wrong_statistic(trial, output)
        if output.is_gradient and output.name not in trial.actual.leaves:
            message = (
                f"The backward pass gives no gradient for `{output.name.removesuffix('.grad')}`."
            )
            return error("no_gradient", message, _RETURN_GRADIENTS)
        if output.is_gradient:
            subject = f"The gradient of `{output.name.removesuffix('.grad')}`"
        message = f"{subject} is wrong on {trial}: {complaint or self.extent(output)}."
        if output.by_distribution:
            return error("wrong_distribution", message, _DRAW_ALIKE)
        if output.is_blank:
            message += " The problem's rule would let a constant pass too, so it does not decide."
        found: list[Pattern] = []
        with _optional():
            if stale := self._stale(trial, output):
                found = [stale]
            elif not (output.within_limit or brief):
                evidence = self._gather(trial, output)
                if complaint and trial.inputs.weights.described.has_checker:
                    # It may allow other answers, so a large difference from this one says nothing.
                    cause = patterns.plain_cause(evidence) or patterns.rounding(evidence)
                    found = [cause] if cause else []
                else:
                    message += f" {patterns.worst(evidence)}"
                    found = self._explain(trial, output, evidence)
        if trial.earlier and output.errors.wrong > max(output.errors.elements / 10, 1):
            # Were it not for the state, so wide an error would have shown at the first call.
            found = [_STATE, *(replace(pattern, hint=_STATE.hint) for pattern in found)]
        message = " ".join([message, *(pattern.finding for pattern in found)])
        hint = " ".join(dict.fromkeys(pattern.hint for pattern in found))
        general = "derivative of the reference's" if output.is_gradient else "reference's"
        hint = _TRAINERS_HINTS.get(trial.check.widening, hint)
        hint = hint or f"Compare each step with the {general} forward."
        return error("wrong_values", message, hint, next((p.line for p in found if p.line), None))

    @staticmethod
    def extent(output: Output) -> str:
        """Only the limits that were broken."""
        errors, limit = output.errors, output.limit.l2
        broken = []
        if errors.wrong:
            broken.append(f"{errors.wrong:,} of {errors.elements:,} elements are beyond the limit")
        if limit is not None and errors.l2 > limit:
            broken.append(f"the error as a whole is {errors.l2:.2g} (limit {limit:.2g})")
        return ", and ".join(broken)

    def _gather(self, trial: Trial, output: Output) -> Evidence:
        wrong = torch.zeros_like(output.expected, dtype=torch.bool)
        compare.measure(output.actual, output.expected, output.limit, self._device, mark=wrong)
        lookalikes = {f"input {n}, unchanged": x for n, x in enumerate(trial.inputs.tensors)}
        others = trial.expected.outputs | trial.expected.gradients
        lookalikes |= {f"the expected `{n}`": y for n, y in others.items() if n != output.name}
        sides = (output.actual, output.expected, wrong, output.limit, output.errors.l2)
        check, largest = trial.check, max(y.numel() for y in (*trial.inputs.tensors, output.actual))
        return Evidence(
            *sides,
            lookalikes,
            self._device,
            uneven=check.uneven,
            enlarged=check.has("large values", "outliers"),
            largest=largest,
        )

    def _stale(self, trial: Trial, output: Output) -> Pattern | None:
        got = _few(output.actual, output.actual)
        if got.numel() < 2 or compare.identical(got, got[:1].expand_as(got)):
            return None
        limit = replace(output.limit, members=None)
        if compare.measure(got, _few(output.expected, output.actual), limit).within(limit):
            return None  # These values may be the same in every call.
        before = itertools.dropwhile(lambda kept: kept.call() is not trial.actual, self._earlier)
        for age, (_, place, results) in enumerate(itertools.islice(before, 1, None)):
            earlier = results.get(output.name)
            if (
                earlier is not None
                and earlier.shape == got.shape
                and compare.identical(earlier, got)
            ):
                which = "an earlier call" if age else "the call before"
                if age and place == trial.actual.place:
                    which += ", whose inputs had the same address"
                finding = f"It equals its answer to {which}, in all {len(got)} values compared."
                return Pattern(finding, _STALE)
        return None

    def _wrong_statistic(self, trial: Trial, output: Output) -> Feedback:
        is_updated = output.name in trial.actual.leaves
        finding = f"is wrong: {self.extent(output)}" if is_updated else "is not updated"
        return error(
            "running_statistics",
            f"After a forward pass in training, `{output.name}` {finding}.",
            "Update it as the reference does. Without it the trained model is wrong in eval mode.",
        )

    def _explain(self, trial: Trial, output: Output, evidence: Evidence) -> list[Pattern]:
        if small := patterns.small_change(evidence, trial.inputs.tensors):
            return [small, *patterns.regions(evidence)]
        if output.name not in trial.expected.outputs:
            return patterns.find(evidence)
        if (kind := trial.actual.leaves[output.name].type) not in _PLAIN_TYPES:
            hint = "Only a tensor's memory counts: do the work in forward, and return a plain one."
            return [Pattern(f"It is a tensor subclass, {kind}.", hint)]
        if trial.inputs.bytes + output.expected.nbytes > MAX_RERUN_BYTES:
            return patterns.find(evidence)
        sides = (self._problem, self._reruns, self._solution)
        return Inquiry(*sides, trial, output, evidence).findings()


def _few(result: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """In the order of `like`'s memory, which needs no copy of the whole of that."""
    order = sorted(range(like.dim()), key=like.stride, reverse=True)
    return compare.thinned(result.permute(order), _FEW)


@contextlib.contextmanager
def _optional() -> Iterator[None]:
    """The verdict stands without an explanation. What went wrong goes to the daemon's log."""
    try:
        yield
    except (RuntimeError, ValueError, TypeError, LookupError, ArithmeticError):
        traceback.print_exc()
