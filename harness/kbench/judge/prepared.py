"""A problem as the judge keeps it between evaluations.

All that is kept follows from the problem and the machine alone, never from a solution or from an
evaluation's seed. So a verdict is the same whether or not its problem was prepared already.
"""

import contextlib
import functools
import hashlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from kbench.errors import Cancelled, HarnessError, ProblemError
from kbench.judge.clocks.agreement import Baseline
from kbench.judge.sharing.card import SharedCard
from kbench.judge.sharing.turns import Evicted, Gate
from kbench.judge.workers.calls import Call, Inputs
from kbench.judge.workers.handout import Handout
from kbench.judge.workers.loading import Loading
from kbench.judge.workers.reference import Changes, Reference
from kbench.judge.workers.supply import Purpose, Supply, Wrapper
from kbench.judge.workers.worker import Raised, Worker
from kbench.numerics.compare import Errors
from kbench.protocol import messages as m
from kbench.protocol.layout import Layout
from kbench.protocol.session import Access
from kbench.schema.policy import Policy
from kbench.schema.problem import Problem, Shape
from kbench.schema.verdict import PrecisionName, Rules

Randomness = Literal["optional", "required"]  # Of a solution, where the reference has some.

_LARGE_BYTES = 1 << 30
_COPIES_OF_INPUTS = 8  # Two in each worker and four in the judge, if the outputs are as large.
_SLOW_LOAD_S = 1.5
_KEPT_SHARE = 0.15  # Of the card's memory, for problems that no evaluation uses.


@dataclass(frozen=True)
class Setting:
    """All of a request that bears on the reference."""

    problem: Problem
    access: Access
    precision: PrecisionName
    rules: Rules
    backward: bool
    guards: frozenset[str]
    low_memory: bool = False

    @functools.cached_property
    def key(self) -> str:
        choices = (self.precision, self.rules, self.backward, sorted(self.guards), self.low_memory)
        return repr((self.problem.fingerprint, self.access, choices))

    @functools.cached_property
    def policy(self) -> Policy:
        return Policy.of(self.problem, self.rules)

    def describe_command(self, device: str, init: dict[str, Any]) -> m.Describe:
        shapes = (*self.problem.timed, *self.problem.settings.check)
        return m.Describe(
            init=init,
            perturb_seed=derive(self.problem.sha256, "weights") if self.policy.thorough else None,
            arguments=self.arguments(next(s for s in shapes if s.init == init), device),
            backward=self.backward,
        )

    def completed(self, inputs: Inputs, seed: int, *, is_random: bool) -> Inputs:
        """Of the inputs that were drawn with `seed`. Other harnesses copy each input apart."""
        return replace(
            inputs,
            homes=inputs.homes if self.policy.thorough else (),
            seed=derive(str(seed), "noise") if is_random else inputs.seed,
        )

    def arguments(self, shape: Shape, device: str) -> dict[str, Any]:
        """Of `get_inputs`."""
        constants = {"kbench_constants": True} if self.policy.constant_inputs else {}
        return shape.arguments(device) | constants

    def reference_worker(self, supply: Supply) -> Worker:
        start = functools.partial(supply.worker, self.guards)
        own = {"mistakes": self.problem.mistakes, "note_globals": True}
        command = self.load_command().model_copy(update=own)
        return Handout(self.access, command, start).for_reference()

    def solution_worker(
        self, supply: Supply, *, purpose: Purpose = "run", wrapper: Wrapper | None = None
    ) -> Worker:
        """One that has run the problem's file, whose names a solution sees."""
        start = functools.partial(supply.worker, self.guards, purpose=purpose, wrapper=wrapper)
        shapes = [*self.problem.timed, *self.problem.settings.check]
        inits = list({repr(shape.init): shape.init for shape in shapes}.values())
        return Handout(self.access, self.load_command(), start).for_solution(self.key, inits)

    def load_command(self) -> m.LoadProblem:
        problem = self.problem
        return m.LoadProblem(source=problem.source, precision=self.precision, files=problem.files)


def derive(secret: str, label: str) -> int:
    """Each draw has a seed of its own, and none can be worked out from another."""
    return int.from_bytes(hashlib.sha256(f"{secret}/{label}".encode()).digest()[:8]) >> 1


def gradient_noise(
    tracked: list[tuple[str, int, int, torch.dtype]], seed: int, device: str
) -> list[tuple[str, int, torch.Tensor]]:
    """For each output's name, position, size and type."""
    noise = torch.Generator(device).manual_seed(seed)
    return [
        (name, position, torch.randn(count, dtype=dtype, device=device, generator=noise))
        for name, position, count, dtype in tracked
    ]


class PreparedProblem:
    def __init__(self, setting: Setting, card: SharedCard, supply: Supply) -> None:
        self.setting, self.problem, self.card, self._supply = setting, setting.problem, card, supply
        self.seed = setting.problem.sha256  # For the draws by which the problem itself is studied.
        self.reference = Reference(
            functools.partial(setting.reference_worker, supply),
            card,
            functools.partial(setting.describe_command, card.device.name),
            low_memory=setting.low_memory,
        )
        self.preparing, self._first_load = Gate(card.turns), Gate(card.turns)
        self._has_loaded = not (setting.access.own or setting.access.environment)
        self.users = 0
        self._ahead: list[Loading] = []
        # What `correctness.audit.prepare` finds.
        self.audit: list[str] | None = None
        self.sequence_length = 0  # How many calls a model with state gets from each start.
        self.randomness: Randomness | None = None
        self.footprint = 0  # The bytes that an evaluation is expected to need.
        # What is worked out when it is first needed.
        self.usual_errors: dict[str, dict[str, Errors]] = {}
        self.rounded_error: float | None = None  # With the operands of all products in float16.
        self.baselines: dict[str, Baseline] = {}
        self._forms: dict[str, m.Form] = {}
        self._tracked: dict[str, list[tuple[str, int, int, torch.dtype]]] = {}

    @property
    def is_slow_to_load(self) -> bool:
        return bool(self._ahead)

    @property
    def resident_bytes(self) -> int:
        return (
            self.card.device.worker_bytes * (1 + len(self._ahead)) + 2 * self.reference.weight_bytes
        )

    def draw(
        self,
        shape: Shape,
        secret: str,
        label: str,
        changes: Changes = (),
        *,
        forward_only: bool = False,
    ) -> Inputs:
        weights, arguments = (
            self.reference.weights(shape.init),
            self.setting.arguments(shape, self.card.device.name),
        )
        seed = derive(secret, f"{shape.name}/{label}")
        inputs = self.reference.draw(weights, arguments, seed, changes)
        if secret == self.seed and not changes and shape.name not in self._forms:
            layouts = list(map(Layout.of, inputs.tensors))
            self._forms[shape.name] = m.Form(
                init=shape.init,
                arguments=m.Arguments(template=inputs.template, tensors=layouts),
                training=weights.described.training,
            )
        is_random = self.randomness is not None
        inputs = replace(self.setting.completed(inputs, seed, is_random=is_random), label=label)
        if self.setting.backward and not forward_only:
            inputs = self._with_output_gradients(inputs, shape, derive(secret, f"gradients/{seed}"))
        return inputs

    def forms(self, shapes: list[Shape]) -> list[m.Form]:
        """From the problem's own draws, so they tell nothing of an evaluation's."""
        if unknown := [shape for shape in shapes if shape.name not in self._forms]:
            with self.admitted():
                for shape in unknown:
                    self.draw(shape, self.seed, "form", forward_only=True)
        return [self._forms[shape.name] for shape in shapes]

    def for_timing(self, inputs: Inputs, shape: Shape) -> Inputs:
        if not self.setting.low_memory:
            return inputs
        return replace(inputs, spare=self.draw(shape, self.seed, "spare"))

    def guess_footprint(self) -> int:
        """From the size of its inputs, which the judge need not hold for that."""
        self.reference.weights((shape := self.problem.timed[0]).init)  # A model precedes any draw.
        arguments = self.setting.arguments(shape, self.card.device.name)
        return _COPIES_OF_INPUTS * self.reference.input_bytes(arguments)

    def note_size(self, inputs: Inputs, call: Call) -> None:
        """Both workers and the judge hold each tensor, and a second hearing holds more."""
        peak = max(filter(None, call.peak_bytes), default=call.bytes)
        copies = 6 if inputs.bytes <= _LARGE_BYTES else 4
        need = copies * inputs.bytes + 3 * call.bytes + 2 * peak + 2 * inputs.weights.bytes
        self.footprint = max(self.footprint, need)

    @contextlib.contextmanager
    def admitted(self, at_least: int = 0) -> Iterator[None]:
        """Wait for room on the card. Afterwards, large buffers go unless another needs them."""
        with self.card.memory.hold(max(self.footprint, at_least)):
            try:
                yield
            except BaseException:
                self.tidy(always=True)
                raise
            self.tidy(always=False)

    def tidy(self, *, always: bool) -> None:
        if self.footprint > _LARGE_BYTES and (always or self.users == 1):
            with contextlib.suppress(Cancelled, Evicted):  # While it waits for another user.
                self.reference.release()
            self.card.device.empty_cache()

    @contextlib.contextmanager
    def next_worker(self) -> Iterator[Callable[[], Worker]]:
        """Gives the function that waits for a solution's worker. If the problem is slow to load,
        another is started for the solution after this one."""

        def load() -> Worker:
            if not self._has_loaded:  # The first finds out which files it needs, for all.
                with self._first_load.hold():
                    if not self._has_loaded:
                        worker = self.setting.solution_worker(self._supply)
                        self._has_loaded = True
                        return worker
            return self.setting.solution_worker(self._supply)

        def start() -> Loading:
            return Loading(load, self.card.turns)

        def take() -> Worker:
            worker = loading.take()
            if worker.channel.hung_up():
                worker.close()
                raise HarnessError("A worker was killed before it was used.")
            if worker.load_s > _SLOW_LOAD_S and not self._ahead:
                self._ahead.append(start())
            return worker

        try:
            loading = self._ahead.pop()
        except IndexError:
            loading = start()
        try:
            yield take
        finally:
            loading.drop()

    def close(self) -> None:
        self.reference.close()
        while self._ahead:
            self._ahead.pop().drop()

    def _with_output_gradients(self, inputs: Inputs, shape: Shape, seed: int) -> Inputs:
        inputs = replace(inputs, differentiate=True)
        if shape.name not in self._tracked:
            self._tracked[shape.name] = self._find_tracked(inputs)
        device = self.card.device.name
        late = gradient_noise(self._tracked[shape.name], seed, device)
        storage = "cpu" if self.setting.low_memory else device
        return replace(inputs, output_gradients=[(n, at, y.to(storage)) for n, at, y in late])

    def _find_tracked(self, inputs: Inputs) -> list[tuple[str, int, int, torch.dtype]]:
        with self.differentiable():
            call = self.reference.call(inputs)
        tracked = [
            (name, position, max(y.numel(), 1), y.dtype if y.itemsize > 1 else torch.float32)
            for position, (name, y) in enumerate(call.outputs.items())
            if call.leaves[name].tracked
        ]
        if not tracked:
            raise self._not_differentiable("no output depends on a floating-point input or weight")
        return tracked

    @contextlib.contextmanager
    def differentiable(self) -> Iterator[None]:
        """Around calls that worked without gradients."""
        try:
            yield
        except Raised as fault:
            if fault.out_of_memory or not fault.error.by_user:
                raise
            raise self._not_differentiable(str(fault)[:500]) from None

    def _not_differentiable(self, why: str) -> ProblemError:
        return ProblemError(
            f"The problem {self.problem.name} cannot be differentiated ({why}). "
            "Judge it without --backward."
        )


class PreparedProblems:
    """Those that are in use, and as many of the latest others as the card's memory allows."""

    def __init__(self, card: SharedCard, supply: Supply) -> None:
        self._card, self._supply = card, supply
        self._mutex = threading.Lock()
        self._problems: dict[str, PreparedProblem] = {}

    def has(self, setting: Setting) -> bool:
        return setting.key in self._problems

    @contextlib.contextmanager
    def use(self, setting: Setting) -> Iterator[PreparedProblem]:
        with self._mutex:
            problem = self._problems.pop(setting.key, None)
            problem = problem or PreparedProblem(setting, self._card, self._supply)
            self._problems[setting.key] = problem
            problem.users += 1
        try:
            yield problem
        finally:
            self._leave(problem)
            self._trim(int(_KEPT_SHARE * self._card.total_bytes))

    def clear(self) -> None:
        """Close all that are unused, and give their memory back."""
        if self._trim(0):
            self._card.device.empty_cache()

    def _leave(self, problem: PreparedProblem) -> None:
        """The last user may have failed before it was admitted, with the buffers kept for it."""
        with self._mutex:
            if problem.users > 1:
                problem.users -= 1
                return
        try:
            problem.tidy(always=False)
        finally:
            with self._mutex:
                problem.users -= 1

    def _trim(self, kept_bytes: int) -> bool:
        """Close unused problems, the oldest first. True if there was one to close."""
        with self._mutex:
            unused = [(key, p) for key, p in reversed(self._problems.items()) if not p.users]
            slow = [pair for pair in unused if pair[1].is_slow_to_load][:1]
            unused = slow + [pair for pair in unused if pair not in slow]  # That one stays longest.
            dropped, count = [], 0
            for key, problem in unused:
                kept_bytes, count = kept_bytes - problem.resident_bytes, count + 1
                ready = problem.audit is not None
                if kept_bytes < 0 or count > self._card.device.max_problems or not ready:
                    dropped.append(self._problems.pop(key))
        for problem in dropped:
            problem.close()
        return bool(dropped)
