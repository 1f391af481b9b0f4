"""What only the reference's worker does: make weights and inputs, and vary the reference."""

import copy
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.modules.conv import _ConvNd

from kbench.protocol import messages as m
from kbench.protocol.layout import write
from kbench.worker import codes, dropout, mistakes, offer, setup, variants
from kbench.worker.call import Program, Template
from kbench.worker.errors import whose
from kbench.worker.flops import Flops
from kbench.worker.host import ModelHost, traced
from kbench.worker.inputs import Source
from kbench.worker.outputs import flatten
from kbench.worker.state import State
from kbench.worker.weights import named_tensors

_CHECKER = "check_outputs"


class ReferenceHost(ModelHost):
    _drawn: list[torch.Tensor]  # What the judge has been shown, kept until it has taken its copy.
    _steps: mistakes.OfTheSteps | None = None  # Of the last trace.

    def _load_problem(self, command: m.LoadProblem) -> None:
        super()._load_problem(command)
        self._loaded = command
        if command.note_globals:
            self._globals = State.of_modules(setup.modules_in(Path.cwd()).values())
        self._source = Source(self._problem, self._device.name, command.precision)

    def describe(self, command: m.Describe) -> m.Described:
        self._draft = self._new_draft(command.init)
        model, slots = self._draft.model, self._draft.slots()
        tensors = {name: slot.tensor for name, slot in slots.items()}
        weights = list(offer.weights_of(slots, self._given_weights(command.init, tensors)))
        learnt = {n for n, x in tensors.items() if isinstance(x, nn.Parameter) and x.requires_grad}
        if command.perturb_seed is not None:
            setup.seed(command.perturb_seed)
            offer.perturb(weights, self._init_arguments, learnt)
            call = functools.partial(self._trial_call, model, command)
            with whose(user=True):
                weights = offer.with_placeholders(
                    model, slots, weights, call, training=command.backward
                )
        in_cudnn = [x for x in model.modules() if isinstance(x, _ConvNd | nn.RNNBase)]
        rounded = {id(x) for module in in_cudnn for x in module.parameters()}
        return m.Described(
            weights=[
                m.WeightInfo(
                    name=w.name,
                    stock=w.stock,
                    perturbed=w.perturbed,
                    parameter=w.name in learnt,
                    table=w.table,
                    statistic=w.statistic,
                )
                for w in weights
            ],
            values=self._show([weight.value.to(self._device.name) for weight in weights]),
            training=dropout.needs_training_mode(model),
            attributes=list(setup.plain_attributes(model)),
            convolves=bool(in_cudnn),
            tf32_weights=[name for name, x in tensors.items() if id(x) in rounded],
            has_dropout=dropout.is_in(model),
            has_statistics=dropout.has_statistics(model) or any(w.statistic for w in weights),
            has_checker=callable(getattr(self._problem, _CHECKER, None)),
        )

    def _trial_call(
        self, draft: nn.Module, command: m.Describe, values: Mapping[str, torch.Tensor]
    ) -> codes.Call:
        model = copy.deepcopy(draft)
        for name, tensor in named_tensors(model).items():
            if name in values:
                write(tensor.detach(), values[name])
        setup.cast_attributes(
            setup.place(model, self._device.name, self._precision), self._precision, None
        )
        drawn, inputs = self._source.draw(m.Draw(arguments=command.arguments, seed=0))
        setup.seed(command.perturb_seed or 0)
        args, kwargs = Template.load(drawn.template).fill(inputs)
        return model, lambda: (
            [y for _, y in flatten(model(*args, **kwargs))],
            inputs,
        )

    def _given_weights(
        self, init: dict[str, Any], tensors: dict[str, torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        """What the problem's `get_weights` puts in place of the constructor's values."""
        if not callable(getattr(self._problem, "get_weights", None)):
            return {}
        with whose(user=True):
            given = dict(self._problem.get_weights(**init))
            for name, value in given.items():
                if name not in tensors or tensors[name].shape != value.shape:
                    shape = list(value.shape)
                    raise ValueError(f"get_weights gives {name} {shape}, which Model does not have")
            return {name: value.to(tensors[name].dtype) for name, value in given.items()}

    def construct(self, command: m.Construct) -> m.Constructed:
        self._drawn = []
        reply = super().construct(command)
        flat = [info for info in command.weights if len(set(info.stock)) == 1]
        self._stock = {info.name: info.stock[0] for info in flat if info.perturbed}
        self._dropout = command.dropout
        return reply

    def draw(self, command: m.Draw) -> m.Drawn:
        self._drop_shown()
        with whose(user=True):
            reply, tensors = self._source.draw(command)
        return reply.model_copy(update={"tensors": self._show(tensors)})

    def release(self, command: m.Release) -> None:
        self._drawn = []
        super().release(command)

    def arm(self, command: m.Arm) -> None:
        self._drawn = []
        self._state = State.of_model(self._model) if command.watch else None
        super().arm(command)

    def go(self, command: m.Go) -> m.Returned | m.Done:
        if self._armed.count_flops:
            with Flops() as flops:
                reply = super().go(command)
            return reply.model_copy(update={"flops": flops.count})
        if not self._state:
            return super().go(command)
        before = dropout.random_state()
        dropout.switch_functions(on=True)
        try:
            reply = super().go(command)
        finally:
            dropout.switch_functions(on=self._dropout != "off")
        drew = dropout.random_state() != before
        return reply.model_copy(update={"changed_state": self._state.has_changed(), "drew": drew})

    def check_globals(self, command: m.CheckGlobals) -> m.Globals:
        return m.Globals(changed=self._globals.has_changed())

    def vary(self, command: m.Vary) -> None:
        self._call = self._program = None
        self._program = self._null(command) if command.kind == "null" else self._variant(command)
        self._device.synchronize()  # The next inputs take the place of the tensors that it copies.

    def trace(self, command: m.Trace) -> m.Traced:
        if not self._is_reference:
            return super().trace(command)
        inputs = list(map(self._view, command.arguments.tensors))
        args, kwargs = Template.load(command.arguments.template).fill(inputs)
        model, self._steps = self._copy(), mistakes.OfTheSteps(inputs)
        setup.seed(command.arguments.seed)
        with whose(user=True), self._steps.recording.on(model):
            result = model(*args, **kwargs)
        found = list(flatten(result))
        return traced(self._steps.recording.leading_to(found[command.output][1]), found)

    def find_mistakes(self, command: m.FindMistakes) -> m.Mistakes:
        template, layouts = Template.load(command.arguments.template), command.arguments.tensors
        with whose(user=True):
            module = setup.execute(self._loaded.mistakes, Path.cwd() / "kbench_mistakes.py")
        self._mistakes = known = [
            *mistakes.of_the_problem(module),
            *mistakes.of_the_model(self._model, self._loaded.source, self._stock),
        ]
        always, shared = len(known), self._copy()
        known += mistakes.of_the_layout(template.names, [layout.shape for layout in layouts])

        def attempt(mistake: mistakes.Mistake) -> Any:
            args, kwargs = template.fill([self._view(layout).clone() for layout in layouts])
            setup.seed(command.arguments.seed)
            try:
                result = mistake.make(self._copy() if mistake.alters else shared)(*args, **kwargs)
                return torch.as_tensor(list(flatten(result))[command.output][1])
            except Exception:
                if not self._device.is_usable():
                    raise
                return None

        numbers = list(range(len(known)))
        if command.sketch:
            known += self._steps.mistakes(command.first_step) if self._steps else ()
            numbers = mistakes.search(known, attempt, command.sketch, command.within, always)
        return m.Mistakes(found=[(n, known[n].finding, known[n].hint) for n in numbers])

    def check_outputs(self, command: m.CheckOutputs) -> m.Checked:
        """A checker that raises on a solution's outputs alone refuses them."""

        def check(outputs: Any) -> object:
            tensors = [self._view(layout).clone() for layout in command.arguments.tensors]
            args, kwargs = Template.load(command.arguments.template).fill(tensors)
            sides = [[self._view(y).clone() for y in side] for side in (command.expected, outputs)]
            expected, actual = (side[0] if len(side) == 1 else tuple(side) for side in sides)
            answer = getattr(self._problem, _CHECKER)(kwargs or args, expected, actual)
            return answer if answer is None or isinstance(answer, str) else bool(answer)

        with whose(user=True):
            try:
                answer = check(command.actual)
            except Exception as error:
                answer = f"{type(error).__name__}: {error}".strip(": ")
            if answer in (None, True, ""):
                return m.Checked()
            if not self._device.is_usable():
                return m.Checked(complaint=str(answer), fatal=True)
            if (own := check(command.expected)) not in (None, True, ""):
                raise AssertionError(f"{_CHECKER} refuses the reference's own outputs ({own})")
        return m.Checked(complaint=str(answer or f"{_CHECKER} returned False"))

    def _variant(self, command: m.Vary) -> Program:
        kind = command.kind
        unaltered = kind in ("plain", "compile", "tf32", "rounded", "rounded_results")
        model = self._model if unaltered else self._copy()
        dropout.switch_functions(on=self._dropout != "off")
        forward: variants.Forward = model
        with whose(user=True):
            match kind:
                case "compile":
                    forward = torch.compile(model, dynamic=False)
                case "other_weight":
                    weight = named_tensors(model)[command.names[0]]
                    weight.mul_(0.5 + torch.rand_like(weight)).add_(0.1 * torch.randn_like(weight))
                case "dropout":
                    dropout.switch_functions(on=True)
                    dropout.switch_modules(model, "on", training=True)
                case "mistake":
                    forward = self._mistakes[command.number].make(model)
                case _:
                    forward = variants.of(
                        model, command, *(self._view(x).clone() for x in command.tensors)
                    )
        torch.backends.cudnn.allow_tf32 = kind != "float32"
        torch.backends.cuda.matmul.allow_tf32 = kind != "float32" and "tf32" in (
            kind,
            self._precision,
        )
        return Program.of(forward, model, self._parameters, self._statistics)

    def _null(self, command: m.Vary) -> Program:
        """It takes no time. Of its tensors, the first `number` are outputs, the rest gradients."""
        ready = [layout.empty(self._device.name) for layout in command.tensors]
        outputs = ready[: command.number]
        gradients = list(zip(command.names, ready[command.number :], strict=True))

        def answer(result: Any) -> Any:
            self._runner.tick()
            return result

        return Program(lambda *_, **__: answer(outputs), {}, lambda: answer(gradients))

    def _copy(self) -> nn.Module:
        with whose(user=True):
            model = copy.deepcopy(self._model)
        Program(model, {}, model=model, statistics=self._statistics).restart_statistics()
        return model

    def _drop_shown(self) -> None:
        """So that a draw can take the place of the last inputs or outputs."""
        self._call, self._drawn = None, []
        self._runner.drop_shared()

    def _show(self, tensors: list[torch.Tensor]) -> list[m.Leaf]:
        self._drawn = tensors
        leaves, _ = self._share([(str(n), tensor) for n, tensor in enumerate(tensors)])
        self._device.synchronize()
        return leaves
