"""What both sides do alike: load the problem, construct a model, and call it."""

import base64
import contextlib
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median
from time import perf_counter_ns
from typing import Any

import torch

from kbench.devices.base import Device, Region
from kbench.protocol import messages as m
from kbench.protocol.channel import Channel, Message
from kbench.protocol.layout import Layout
from kbench.protocol.sketch import sketch
from kbench.schema.solution import MODEL_CLASS, Solution
from kbench.worker import (
    dropout,
    entry,
    extensions,
    guards,
    jit_cache,
    outputs,
    probe,
    rehearsal,
    setup,
    state,
    tuning,
)
from kbench.worker.call import Call, Program
from kbench.worker.errors import BuildFailed, whose
from kbench.worker.flow import Flow
from kbench.worker.origin import Origins
from kbench.worker.trail import Trail
from kbench.worker.weights import Draft, Weight, named_tensors

_REGISTERS_BACKWARD = re.compile(r"\bregister_autograd\(|autograd::Function\s*<")


class ModelHost:
    """A command is answered by the method of its name: `LoadProblem` by `load_problem`."""

    _tuner: tuning.Tuner | None = None  # Of a solution that came with its archive.

    def __init__(self, channel: Channel, device: Device) -> None:
        self.spin_s = 0.0
        self._channel, self._device = channel, device
        self._runner = device.runner(channel)
        self._arena: Region | None = None
        self._call: Call | None = None
        self._draft: Draft | None = None
        self._program: Program | None = None
        self._is_reference, self._isolated = True, False
        self._origins = Origins()

    @property
    def parts(self) -> tuple[object, ...]:
        return self, self._channel, self._device, self._runner, self._origins

    def obey(self, command: m.Command) -> Message | None:
        self.spin_s = 0.0
        if self._tuner and not isinstance(command, m.Go):
            timed = isinstance(command, m.Arm) and command.timed
            self._tuner.hook()
            self._tuner.may_ask = self._asides and not timed
            self._tuner.skims = isinstance(command, m.Probe) and not command.tune
        name = re.sub(r"(?<=.)(?=[A-Z])", "_", type(command).__name__).lower()
        return getattr(self, name)(command)

    def load_problem(self, command: m.LoadProblem) -> m.ProblemLoaded:
        with entry.watching(command.links if command.watch else {}) as opened:
            self._load_problem(command)
        return m.ProblemLoaded(opened=sorted(opened))

    def _load_problem(self, command: m.LoadProblem) -> None:
        self._precision = command.precision
        os.environ.update(command.environment)
        setup.set_flags(command.precision)
        dropout.switch_functions(on=False)
        extensions.install(self._request_build)
        if command.files or command.links:
            entry.write({name: content.encode() for name, content in command.files.items()})
            entry.link(command.links)
            entry.import_from(Path.cwd())
        setup.seed(m.WEIGHT_SEED)
        with whose(user=True):
            self._problem = setup.execute(command.source, Path.cwd() / setup.PROBLEM_FILE)
        for name in ("Model", "get_inputs", "get_init_inputs"):
            if not callable(getattr(self._problem, name, None)):
                with whose(user=True):
                    raise AttributeError(f"it defines no {name}")
        self._class = self._problem.Model
        for init in command.try_inits:
            self._new_draft(init)

    def load_solution(self, command: m.LoadSolution) -> m.Loaded:
        self._origins.watch()
        for descriptor in self._channel.take_descriptors():
            self._open_archive(descriptor).may_ask = self._asides = bool(command.search_s)
        if command.search_s:  # Then Helion ends a search with its best so far.
            os.environ["HELION_AUTOTUNE_BUDGET_SECONDS"] = str(command.search_s)
        synchronize = torch.cuda.synchronize
        own, found = self._import(command.solution)
        with whose(user=True):
            backward = any(map(setup.has_own_backward, own))
        return m.Loaded(
            found=found,
            defines_backward=backward or bool(_REGISTERS_BACKWARD.search(command.solution.text)),
            triton_variants=tuning.triton_variants(),
            replaces_synchronize=torch.cuda.synchronize is not synchronize,
        )

    def rehearse(self, command: m.Rehearse) -> None:
        def construct(form: m.Form) -> torch.nn.Module:
            with torch.device("cuda"):
                model = self._class(*setup.init_arguments(self._problem, form.init))
            return setup.place(model.train(form.training), "cuda", self._precision)

        self._open_archive(*self._channel.take_descriptors()).skims = True
        extensions.install(lambda _: None)
        jobs = rehearsal.find_jobs(command, lambda: self._import(command.solution), construct)
        rehearsal.run_side_by_side(jobs, command.processes, self._channel.post)
        self._archive.save()

    def read_jit_cache(self, command: m.ReadJitCache) -> None:
        self._archive.read()

    def save_jit_cache(self, command: m.SaveJitCache) -> None:
        with contextlib.suppress(OSError):  # A compiler's thread may still move its files.
            self._archive.save()

    def _open_archive(self, descriptor: int) -> tuning.Tuner:
        self._archive = jit_cache.Archive(descriptor)
        self._tuner = tuning.Tuner(self._channel, self._device, self._archive)
        self._tuner.hook()
        return self._tuner

    def _import(self, solution: Solution) -> tuple[list[object], bool]:
        """What it defines, and whether its entry point is among that. As in KernelBench, a
        `ModelNew` sees the problem's names."""
        self._is_reference = False
        names = {k: value for k, value in vars(self._problem).items() if k != solution.entry}
        names = names if solution.entry == MODEL_CLASS else {}
        with whose(user=True):
            module = entry.load(solution, names)
            found: Any = getattr(module, solution.entry, None)
        is_model = solution.entry == MODEL_CLASS or isinstance(found, type)
        function = (solution, module, self._problem)
        self._class = found if is_model else lambda *_: entry.Function(*function)
        return [value for name, value in vars(module).items() if name not in names], callable(found)

    def construct(self, command: m.Construct) -> m.Constructed:
        self._call = self._program = None
        offered = [
            Weight(value=self._view(layout), **dict(info))
            for info, layout in zip(command.weights, command.values, strict=True)
        ]
        draft, self._draft = self._draft or self._new_draft(command.init), None
        model, places = draft.finish(offered)
        self._statistics = {
            w.name: (places.get(w.name), w.value.to(setup.CASTS.get(self._precision), copy=True))
            for w in offered
            if w.statistic and w.value.is_floating_point()
        }
        keep = None if self._is_reference else command.attributes
        with whose(user=True):
            dropout.switch_functions(on=command.dropout != "off")
            dropout.switch_modules(model, command.dropout, training=command.training)
            setup.place(model, self._device.name, self._precision)
            setup.cast_attributes(model, self._precision, keep)
            self._device.synchronize()  # The judge overwrites what was offered.
        self._model = model
        # Those with the reference's names, which no buffer for an output has by chance.
        self._weights = {n: x for n, x in named_tensors(model).items() if places.get(n) == n}
        self._parameters = {
            info.name: (places.get(info.name), layout.shape)
            for info, layout in zip(command.weights, command.values, strict=True)
            if info.parameter
        }
        self._program = Program.of(model, model, self._parameters, self._statistics)
        missing = [w.name for w in offered if w.name not in places and not w.table]
        return m.Constructed(missing=missing)

    def load_kernels(self, command: m.LoadKernels) -> None:
        self._runner.load(base64.b64decode(command.binary))

    def attach(self, command: m.Attach) -> None:
        self._detach()
        (descriptor,) = self._channel.take_descriptors()
        self._arena = self._device.region(command.size)
        self._arena.map(descriptor, command.size)
        os.close(descriptor)
        if self._isolated:  # initcheck does not see what the judge writes there.
            self._arena.bytes(0, command.size).zero_()
            self._device.synchronize()

    def keep_inputs(self, command: m.KeepInputs) -> None:
        assert self._arena and self._program
        if self._program.model is not None:
            start = self._arena.bytes(0, 1).data_ptr()
            with whose(user=True):
                state.move_out(self._program.model, range(start, start + self._arena.size))
                self._device.synchronize()

    def release(self, command: m.Release) -> None:
        self._detach()
        self._runner.release()

    def arm(self, command: m.Arm) -> None:
        assert self._arena and self._program
        self._armed, self._call, self._bands = command, None, None  # Both hold memory.
        self._runner.arm(self._arena, command)
        spent = [self._repeat(command) for _ in range(command.repeats if command.warm_up else 0)]
        self._loop_us = median(spent[1:]) if len(spent) > 1 else None
        if spent:
            with whose(user=True):
                self._device.synchronize()
        self._call = Call(self._program, command, command.arguments, self._view)
        if self._call.has_destinations:
            self._device.synchronize()
        self._bands = guards.Bands() if command.guarded and guards.possible() else None
        setup.seed(command.arguments.seed)
        self.spin_s = self._runner.spin_s

    def _repeat(self, command: m.Arm) -> float:
        """Make the last call again. Gives its microseconds on the host."""
        assert self._program and command.warm_up
        passes = Call(self._program, command, command.warm_up, self._view).passes
        with whose(user=True):
            began = perf_counter_ns()
            for work in passes:
                work()
            return (perf_counter_ns() - began) / 1e3

    def go(self, command: m.Go) -> m.Returned | m.Done:
        call, bands, self._call = self._call, self._bands, None
        if call is None:  # The judge sent both passes at once, and the first has failed.
            return m.Done()
        work: Callable[[], None] = call.backward if command.backward else call.forward
        with whose(user=True):
            stopwatch = self._runner.run(bands.around(work) if bands else work, command)
            found = call.gradients() if command.backward else call.outputs()
            weights = None if command.backward else self._weights
            leaves, copied = self._share(found, call.inputs, weights)
            stopwatch_us = stopwatch()
            overrun = bands.overrun() if bands else None
        self._call, self.spin_s = call, 0 if command.last else self._runner.spin_s
        peak, added = (None, None) if self._armed.timed else self._runner.memory()
        return m.Returned(
            outputs=leaves,
            stopwatch_us=stopwatch_us,
            host_us=self._runner.host_us,
            loop_us=self._loop_us,
            copied=copied,
            peak_bytes=peak,
            added_bytes=added,
            overrun=overrun,
            overwritten=call.overwritten,
        )

    def profile(self, command: m.Profile) -> m.Profiled:
        assert self._call
        own = [*extensions.loaded, *self._origins.libraries]
        with whose(user=True):
            launches = self._runner.trace(self._call.passes, command.repeatable, own)
        symbols = filter(None, {launch.symbol for launch in launches or ()})
        made = set(filter(self._origins.made, symbols))
        return m.Profiled(
            launches=launches
            and [
                x.model_copy(update={"origin": "solution"}) if x.symbol in made else x
                for x in launches
            ]
        )

    def follow(self, command: m.Follow) -> m.Followed:
        assert self._program
        if not guards.possible():
            return m.Followed(reaches_a_result=True)
        call = Call(self._program, command.arm, command.arm.arguments, self._view)
        incoming = [values for _, _, values in call.incoming]
        flow = Flow([*call.inputs, *incoming, *named_tensors(self._model).values()])
        with whose(user=True), flow:
            for work in call.passes:
                work()
        self._device.synchronize()
        results = [
            y
            for _, y in (*call.outputs(), *call.gradients())
            if not isinstance(y, outputs.NoGradient)
        ]
        reached = any(
            not isinstance(y, torch.Tensor) or flow.has_reached(y)
            for y in (*results, *call.inputs)
            if y is not None
        )
        return m.Followed(reaches_a_result=reached, numbers=flow.numbers.hexdigest())

    def list_jit_kernels(self, command: m.ListJitKernels) -> m.JitKernels:
        kernels = jit_cache.loaded_kernels(self._origins.made)
        return m.JitKernels(kernels=kernels[: m.MAX_JIT_KERNELS])

    def isolate(self, command: m.Isolate) -> None:
        self._isolated = True
        self._device.isolate_allocations()

    def probe(self, command: m.Probe) -> m.Probed:
        assert self._program
        return probe.run(command, self._program, self._view, self._device)

    def trace(self, command: m.Trace) -> m.Traced:
        assert self._program
        arguments, trail = command.arguments, Trail()
        call = Call(self._program, m.Arm(arguments=arguments), arguments, self._view)
        setup.seed(arguments.seed)
        with whose(user=True), trail.on(self._model, call.inputs):
            call.forward()
        self._device.synchronize()
        return traced(trail.values, call.outputs())

    def _new_draft(self, init: dict[str, Any]) -> Draft:
        with whose(user=True):
            self._init_arguments = arguments = setup.init_arguments(self._problem, init)
        device = self._device.name if self._device.is_accelerator else None
        return Draft(lambda: self._class(*arguments), device)

    def _share(
        self,
        found: Sequence[tuple[str, object]],
        inputs: Sequence[torch.Tensor] = (),
        weights: dict[str, torch.Tensor] | None = None,
    ) -> tuple[list[m.Leaf], bool]:
        with torch._C.DisableTorchFunction():
            described = outputs.describe(found, self._device.name, inputs, weights)
            places, copied = self._runner.share([t for _, t in described if t is not None])
        for fields, _ in reversed([pair for pair in described if pair[1] is not None]):
            fields["window"], fields["layout"] = places.pop()
        return [m.Leaf(**fields) for fields, _ in described], copied

    def _view(self, layout: Layout) -> torch.Tensor:
        assert self._arena
        return self._arena.view(layout)

    def _detach(self) -> None:
        self._call = self._bands = None
        if self._arena:
            self._arena.close()
        self._arena = None

    def _request_build(self, spec: dict[str, Any]) -> str | None:
        self._channel.post(m.WantBuild(spec=spec))
        answer = self._channel.expect(m.Library)
        if answer.failure:
            raise BuildFailed(answer.failure)
        return str(answer.path) if answer.path else None


def traced(values: list[m.Value], found: Sequence[tuple[str, object]]) -> m.Traced:
    sketches = {name: sketch(y) for name, y in found if isinstance(y, torch.Tensor)}
    return m.Traced(values=values, outputs=sketches)
