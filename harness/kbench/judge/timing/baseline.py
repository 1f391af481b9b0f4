"""What timing needs of the reference alone: its undisturbed time, and an empty round."""

import contextlib
import time
from collections.abc import Collection, Iterator
from dataclasses import replace
from statistics import median

import torch

from kbench.judge.clocks import host
from kbench.judge.clocks.agreement import Baseline, NullCallOverhead, Samples
from kbench.judge.prepared import PreparedProblem
from kbench.judge.workers.calls import Call, Inputs
from kbench.judge.workers.worker import Raised
from kbench.protocol.layout import Layout
from kbench.protocol.messages import Vary
from kbench.schema.feedback import note, warning
from kbench.schema.problem import Shape
from kbench.schema.verdict import Baseline as BaselineName
from kbench.schema.verdict import Feedback

_CALLS, _BUDGET_S = 12, 0.1
_KEPT_CALLS = 8  # Of a reference that is bound by the host, whose time stands for later verdicts,
_KEPT_S = 2.0  # as far as they fit into this.
_LATE_PROBES = 21  # A program must be seen in most, since fewer rounds move no median.
_INDICES = (torch.int32, torch.int64)


@contextlib.contextmanager
def card_alone(problem: PreparedProblem, ahead: Collection[str]) -> Iterator[list[Feedback]]:
    """Gives a warning if the card is not idle even so. At the shapes in `ahead`, the kept times
    will stand for the reference's."""
    with (
        problem.reference.held(),
        problem.card.alone(own_solution_too=not is_prepared(problem)) as idle,
    ):
        _prepare(problem, ahead, idle=idle)
        yield [] if idle else [_busy("before")]


def others_on_the_card(problem: PreparedProblem) -> list[Feedback]:
    """After a timing, once the solution has left. The kept times may be of that timing too."""
    idle = sum(problem.card.clock.device_is_idle() for _ in range(_LATE_PROBES))
    if idle > _LATE_PROBES / 2:
        return []
    for name, known in problem.baselines.items():
        problem.baselines[name] = replace(known, disturbed=True)
    return [_busy("after")]


def _busy(when: str) -> Feedback:
    return warning(
        "card_busy",
        f"The card did not seem idle {when} the timing, so the times may be disturbed.",
        "End other programs that use it, and leave no kernel running after forward returns.",
    )


def _prepare(problem: PreparedProblem, ahead: Collection[str], *, idle: bool) -> None:
    """The caller has the card to itself. Times from a busy card last until it is `idle`."""
    for shape in problem.problem.timed:
        known = problem.baselines.get(shape.name)
        least = _KEPT_CALLS if shape.name in ahead else 2
        if not known or (idle and known.disturbed):
            inputs, first = _first_call(problem, shape)
            undisturbed = _time(problem, inputs, first, least=least, shape=shape)
            if known and host.is_bound(undisturbed.host):  # A busy host only adds.
                undisturbed = min(undisturbed, known.undisturbed, key=lambda s: median(s.stopwatch))
            tensors = [*first.outputs.values(), *first.gradients.values()]
            null = Vary(
                kind="null",
                number=len(first.outputs),
                names=list(first.gradients),
                tensors=list(map(Layout.of, tensors)),
            )
            with problem.reference.varied(inputs.weights, null):
                like = Call(first.outputs, first.gradients)
                empty = _time(problem, inputs, like, least=2 if inputs.spare else 8, null=True)
            overhead = NullCallOverhead.of(empty)
            problem.baselines[shape.name] = Baseline(
                overhead,
                undisturbed,
                _read_bytes(problem, shape, inputs, first),
                first.bytes,
                not idle,
                first.flops,
            )
        elif idle and len(known.undisturbed.readings) < least // 2:
            again = time_reference(problem, shape, least)
            problem.baselines[shape.name] = replace(known, undisturbed=again)


def _read_bytes(problem: PreparedProblem, shape: Shape, inputs: Inputs, first: Call) -> int | None:
    """What any solution must read. None if indices may pick a small part of it, unless the
    problem has asked for a roofline by stating its operations."""
    has_others = len(inputs.tensors) > 1 or inputs.weights.bytes
    if has_others and not shape.flops and any(x.dtype in _INDICES for x in inputs.tensors):
        return None
    is_written = problem.setting.policy.owns_inputs
    return max(inputs.bytes - (first.bytes if is_written else 0), 0) + inputs.weights.bytes


def is_prepared(problem: PreparedProblem) -> bool:
    return all(shape.name in problem.baselines for shape in problem.problem.timed)


def time_reference(problem: PreparedProblem, shape: Shape, least: int = 2) -> Samples:
    return _time(problem, *_first_call(problem, shape), least=least, shape=shape)


def time_others(
    problem: PreparedProblem, shape: Shape, names: tuple[BaselineName, ...]
) -> tuple[dict[str, float], list[Feedback]]:
    """The medians of the other forms of the reference that were asked for."""
    medians, remarks = dict[str, float](), []
    for name in names:
        inputs, first = _first_call(problem, shape)
        try:
            with problem.reference.varied(inputs.weights, Vary(kind=name)):
                problem.reference.call(inputs)
                medians[name] = median(
                    _time(problem, inputs, first, least=2, varied=True).stopwatch
                )
        except Raised as error:
            remarks.append(note("baseline_failed", f"The {name} baseline failed: {error}"))
    return medians, remarks


def record(samples: Samples, call: Call, *, low_memory: bool) -> None:
    if call.stopwatch_us:
        samples.stopwatch.append(sum(call.stopwatch_us))
        samples.passes.append(call.stopwatch_us)
        samples.host.append(None if None in call.host_us else sum(filter(None, call.host_us)))
    if call.loop_us:
        samples.loop.append(call.loop_us)
    if reading := call.reading:
        # With little memory the judge's copies cross the bus, and vary too much to say anything.
        samples.readings.append(type(reading)(reading.call_us) if low_memory else reading)
    samples.copied += call.copied


def _first_call(problem: PreparedProblem, shape: Shape) -> tuple[Inputs, Call]:
    inputs = problem.for_timing(problem.draw(shape, problem.seed, "alone"), shape)
    with problem.reference.held() as model:
        if problem.sequence_length:
            model.reset()
    return inputs, problem.reference.call(inputs, count_flops=problem.setting.policy.foreign)


def _time(
    problem: PreparedProblem,
    inputs: Inputs,
    like: Call | None,
    *,
    least: int,
    shape: Shape | None = None,
    null: bool = False,
    varied: bool = False,
) -> Samples:
    """With `shape`, times that will be kept are of new draws: they may follow the values."""
    samples, start, is_kept = Samples(), time.monotonic(), False
    may_be_kept = problem.card.clock.own_rounds or least >= _KEPT_CALLS
    for number in range(-1, max(_CALLS, least)):
        if shape and is_kept:
            inputs = problem.for_timing(problem.draw(shape, problem.seed, f"kept {number}"), shape)
            like = None
        with problem.reference.held() as model:
            if 0 < problem.sequence_length <= model.calls and not null:
                if varied and samples.stopwatch:
                    break  # Constructing it anew would end the variant.
                model.reset()
        call = problem.reference.call(inputs, like, timed=True, by_judge=number % 2 == 1)
        if number >= 0:
            record(samples, call, low_memory=problem.setting.low_memory)
        del call
        is_kept = may_be_kept and number >= 0 and host.is_bound(samples.host)
        budget_s = _KEPT_S if is_kept and number + 1 < _KEPT_CALLS else _BUDGET_S
        if number + 1 >= least and time.monotonic() - start > budget_s:
            break
    return samples
