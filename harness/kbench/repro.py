"""Run a failed solution and its reference again in this process, on the input that failed.

The `repro.py` in a stored run calls this. There is no sandbox, no judge and no worker.
"""

import contextlib
import functools
import hashlib
import sys
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from kbench import build
from kbench.build import architectures
from kbench.client import access
from kbench.devices import cards
from kbench.devices.registry import DEVICES
from kbench.errors import KbenchError, MachineError, UsageError
from kbench.formats import folders, replies, submission
from kbench.judge.correctness import writes
from kbench.judge.correctness.rules import Rules
from kbench.judge.feedback import patterns
from kbench.judge.feedback.diagnosis import Diagnosis
from kbench.judge.plan import Check, Trial
from kbench.judge.prepared import Setting, derive, gradient_noise
from kbench.judge.workers import calls, form, handout
from kbench.numerics import compare
from kbench.numerics.decision import Output, decide
from kbench.protocol import messages as m
from kbench.protocol.layout import Layout, copies_at_home
from kbench.schema.feedback import Failed
from kbench.schema.verdict import Draws, Verdict
from kbench.storage import store
from kbench.worker import outputs, setup
from kbench.worker.call import Call
from kbench.worker.errors import BuildFailed
from kbench.worker.origin import Origins
from kbench.worker.reference import ReferenceHost


def main(folder: Path) -> int:
    """0 once the solution has been changed and is right here. What it raises is passed on."""
    print("This runs the solution and the problem without the sandbox.", file=sys.stderr)
    folder = folder.absolute()
    try:
        verdict, task = store.load(folder), store.read(folder / store.TASK, store.Task)
        source, problem = folders.stored_source(folder), task.problem
        if problem.folder and folders.digests(problem.folder, problem.data) != problem.data:
            raise UsageError(f"The files in {problem.folder} have changed since. Submit it again.")
        with tempfile.TemporaryDirectory(prefix="kbench-") as scratch, architectures.apart({}):
            differences = _Session(verdict, task, source, Path(scratch)).differences()
    except Failed as failure:
        differences = [item.message for item in failure.feedback]
    except (KbenchError, replies.BadSource) as error:
        print(f"kbench: {getattr(error, 'message', error)}", file=sys.stderr)
        return 2
    if not differences and hashlib.sha256(source.encode()).hexdigest() == verdict.solution.sha256:
        differences = [f"This one plain call does not show what the judge found: {verdict.summary}"]
    print("\n".join(differences) or "The values agree here. Submit it again for a verdict.")
    return 1 if differences else 0


class _Session:
    def __init__(self, verdict: Verdict, task: store.Task, source: str, scratch: Path) -> None:
        problem, options, card = task.problem, task.options, cards.usable(verdict.machine.device)[0]
        granted = access.grant(problem, options.packages)
        self._verdict, self._device = verdict, card.device
        self._setting = setting = Setting(
            problem, granted, options.cast, options.rules, verdict.backward, frozenset()
        )
        self._draws = verdict.failed_draws or Draws(shape=problem.timed[0].name, labels=["first"])
        shapes = (*problem.timed, *problem.settings.check)
        listed = next(shape for shape in shapes if shape.name == self._draws.shape)
        self._shape = listed.at(self._draws.sizes)
        self._reference, self._solution = (_Side(card, scratch / side) for side in ("a", "b"))
        self._rules = Rules(setting, DEVICES[card.device](card.id))
        command = handout.complete(setting.load_command(), granted, frozenset(granted.own))
        self._reference.ask(command)
        self._solution.ask(command)
        self._solution.ask(
            m.LoadSolution(solution=submission.solution(source, problem.settings.entry))
        )
        init = self._shape.init
        described = self._reference.ask(setting.describe_command(self._device, init))
        values = [x.clone() for x in self._reference.shown]
        self._weights = calls.Weights(init, described, values, self._draws.dropout)

    def differences(self) -> list[str]:
        if any(item.code == "wrong_distribution" for item in self._verdict.feedback):
            raise UsageError("This run failed by its distribution, which one call cannot show.")
        stock = Check(self._shape.name, "stock", self._shape)
        if not (changes := self._draws.changes):
            return self._judge(stock, self._draws.labels)
        self._judge(stock, ["first"])  # The rule for wider inputs rests on such a call.
        wider = replace(stock, name=changes[-1][0], kind="wider", changes=tuple(changes))  # type: ignore[arg-type]
        return self._judge(wider, self._draws.labels)

    def _judge(self, check: Check, labels: list[str]) -> list[str]:
        """The last of the calls. A model with state has had others before it."""
        reference, policy = self._reference, self._setting.policy
        sequence = [self._draw(check, label) for label in labels]
        expected = reference.answer(sequence)
        expected.any_type = policy.any_type
        with _poisoned():
            actual = self._solution.answer(sequence, like=expected)
        *earlier, inputs = (drawn for drawn, _ in sequence)
        trial, complaint = Trial(check, inputs, earlier, expected, actual), None
        checker = functools.partial(reference.complaint, inputs, expected)
        if self._weights.described.has_checker and expected.outputs:
            complaint = checker(actual)

        def rerun(variant: m.Vary, *tensors: Tensor) -> dict[str, Tensor]:
            with contextlib.suppress(Exception):
                return reference.answer(sequence, variant, tensors).results_like(expected, inputs)
            return {}

        self._rules.why_undefined(check, expected.results(expected, inputs))
        rule = self._rules.of(check, inputs, expected, complaint, checker)
        decision = decide(*writes.compared(trial, policy), rule, rerun if policy.thorough else None)
        self._rules.learn(check, decision)
        faults = [fault.message for fault in writes.faults(trial, policy)]
        return [*map(_describe, decision.wrong), *faults]

    def _draw(self, check: Check, label: str) -> tuple[calls.Inputs, int | None]:
        """With the seed of the outputs' gradients, if there is a backward pass."""
        seed = derive(self._verdict.seed, f"{check.shape.name}/{label}")
        arguments = self._setting.arguments(check.shape, self._device)
        drawn = self._reference.ask(
            m.Draw(arguments=arguments, seed=seed, changes=[*check.changes])
        )
        late = derive(self._verdict.seed, f"gradients/{seed}") if self._verdict.backward else None
        inputs = calls.Inputs.of(self._weights, drawn, self._reference.shown)
        return self._setting.completed(inputs, seed, is_random=self._draws.random), late


def _describe(output: Output) -> str:
    words = f"`{output.name}`: {output.complaint or Diagnosis.extent(output)}."
    if output.within_limit:
        return words
    sides, wrong = (
        (output.actual, output.expected),
        torch.zeros_like(output.expected, dtype=torch.bool),
    )
    compare.measure(*sides, output.limit, mark=wrong)
    return f"{words} {patterns.worst(patterns.Evidence(*sides, wrong, output.limit, 0, {}))}"


@contextlib.contextmanager
def _poisoned() -> Iterator[None]:
    """In this mode, `torch.empty` fills memory with NaN."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*[Dd]eterministic")
        torch._C._set_deterministic_algorithms(True, warn_only=True)
        try:
            yield
        finally:
            torch._C._set_deterministic_algorithms(False)


class _NoJudge:
    @staticmethod
    def take_descriptors() -> list[int]:
        return []


class _Side(ReferenceHost):
    """A worker's host that keeps tensors in a list, and builds extensions itself."""

    def __init__(self, card: cards.Card, folder: Path) -> None:
        self._card, self._device = card, DEVICES[card.device](card.id)
        self._channel = _NoJudge()  # type: ignore[assignment]
        self._draft, self._is_reference, self._origins = None, True, Origins()
        self._folder, self._path, self._modules = folder, sys.path.copy(), dict[str, ModuleType]()
        self._taken: list[Tensor] = []
        self.shown: list[Tensor] = []
        folder.mkdir()

    def ask(self, command: m.Command) -> Any:
        with self._at_home():
            return self.obey(command)

    def answer(
        self,
        sequence: list[tuple[calls.Inputs, int | None]],
        variant: m.Vary | None = None,
        tensors: Sequence[Tensor] = (),
        like: calls.Call | None = None,
    ) -> calls.Call:
        """To the last of these calls, from a new model."""
        weights = sequence[0][0].weights
        self._taken = []
        self.ask(weights.command(self._take(weights.values)))
        if variant:
            self.ask(variant.model_copy(update={"tensors": self._take(tensors)}))
        with self._at_home():
            return [self._answer(*drawn, like) for drawn in sequence][-1]

    def complaint(
        self, inputs: calls.Inputs, expected: calls.Call, actual: calls.Call
    ) -> str | None:
        arguments = inputs.arguments(self._take(inputs.tensors))
        right, given = (self._take([*c.outputs.values()]) for c in (expected, actual))
        return self.ask(m.CheckOutputs(arguments=arguments, expected=right, actual=given)).complaint

    def _answer(
        self, inputs: calls.Inputs, seed: int | None, like: calls.Call | None
    ) -> calls.Call:
        assert self._program
        self._taken, device = [], self._device.name
        arguments = inputs.arguments(self._take(copies_at_home(inputs.tensors, inputs.homes)))
        arm = m.Arm(arguments=arguments, differentiate=seed is not None)
        call, answer = Call(self._program, arm, arguments, self._view), calls.Call()
        setup.seed(inputs.seed)
        call.forward()
        shared, _ = self._share(call.outputs(), call.inputs, self._weights)
        answer.leaves = form.outputs(shared, like)
        answer.outputs = {name: self._tensor(leaf) for name, leaf in answer.leaves.items()}
        if seed is not None:
            tracked = [
                (name, at, y.numel(), y.dtype)
                for at, (name, y) in enumerate(answer.outputs.items())
                if answer.leaves[name].tracked
            ]
            call.incoming = gradient_noise(tracked, seed, device)
            before = [values.clone() for _, _, values in call.incoming]
            call.backward()
            answer.overwritten = call.overwritten
            incoming = zip(call.incoming, before, strict=True)
            answer.spoiled = [n for (n, _, now), was in incoming if not compare.identical(now, was)]
            leaves = form.gradients(self._share(call.gradients(), call.inputs)[0], like)
            answer.gradients = {name: self._tensor(leaf) for name, leaf in leaves.items()}
            answer.leaves |= leaves
        self._device.synchronize()
        for position, (after, given) in enumerate(zip(call.inputs, inputs.tensors, strict=True)):
            if not compare.identical(after.detach(), given):
                answer.changed[position] = after.detach()
        return answer

    @contextlib.contextmanager
    def _at_home(self) -> Iterator[None]:
        """Each side has its own folder and modules, as it has in a worker."""
        outer, sys.path = sys.path, self._path
        sys.modules.update(self._modules)
        try:
            with contextlib.chdir(self._folder):
                yield
        finally:
            sys.path = outer
            own = setup.modules_in(self._folder)
            self._modules = {name: sys.modules.pop(name) for name in own}

    def _take(self, tensors: Sequence[Tensor]) -> list[Layout]:
        """Each one's offset is its place in the list, in steps that suit every type."""
        self._taken += tensors
        first = len(self._taken) - len(tensors)
        return [Layout.of(x, 16 * (first + n)) for n, x in enumerate(tensors)]

    def _share(
        self,
        found: Sequence[tuple[str, object]],
        inputs: Sequence[Tensor] = (),
        weights: dict[str, Tensor] | None = None,
    ) -> tuple[list[m.Leaf], bool]:
        described = outputs.describe(found, self._device.name, inputs, weights)
        return [
            m.Leaf(**fields, layout=None if y is None else self._take([y])[0])
            for fields, y in described
        ], False

    def _tensor(self, leaf: m.Leaf) -> Tensor:
        assert leaf.layout
        return self._view(leaf.layout).detach().clone()

    def _view(self, layout: Layout) -> Tensor:
        return self._taken[layout.offset // 16]

    def _drop_shown(self) -> None:
        self.shown = []

    def _show(self, tensors: list[Tensor]) -> list[m.Leaf]:
        self.shown = tensors
        return []

    def _request_build(self, spec: dict[str, Any]) -> str | None:
        parsed = build.BuildSpec.from_json(spec)
        result = build.build(parsed, arch=self._card.capability, sandboxed=False)
        if not result.ok:
            raise BuildFailed(f"Error building extension '{parsed.name}':\n{result.log}")
        if not result.library:
            raise MachineError(f"The extension '{parsed.name}' was not linked.")
        return str(result.library)
