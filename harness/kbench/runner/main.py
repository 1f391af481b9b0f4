"""A runner: it obeys the judge's messages, one at a time, until it is killed."""

import base64
import faulthandler
import os
import pickle
import socket
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from kbench.device import REGIONS, Layout, Region
from kbench.device.cpu import HostRegion
from kbench.device.region import DTYPES
from kbench.model import setup
from kbench.model.weights import Draft, Weight
from kbench.runner import extensions, jit_cache
from kbench.runner.cpu import HostBackend
from kbench.runner.cuda import CardBackend
from kbench.wire import Channel, Message

_RESTART = 75  # An exit code.


def serve(connection: socket.socket, *, restartable: bool) -> None:
    """The reference's runner can be made anew, since a failed assertion ruins a CUDA context."""
    while restartable and (child := os.fork()):
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if code != _RESTART:
            os._exit(code if code >= 0 else 128 - code)
        Channel(connection).send({})
    faulthandler.enable()
    sys.stdout = open(1, "w", buffering=1, errors="replace", closefd=False)  # noqa: SIM115
    channel = Channel(connection)
    runner = Runner(channel)
    while True:
        message = channel.receive(spin=runner.spin)
        runner.spin = 0
        try:
            reply = getattr(runner, message.pop("op"))(**message) or {}
        except BaseException as error:
            traceback.print_exc()
            reply = {"error": _describe(error)}
        channel.send(reply)


def _describe(error: BaseException) -> Message:
    frames = traceback.extract_tb(error.__traceback__)
    return {
        "types": [f"{kind.__module__}.{kind.__name__}" for kind in type(error).__mro__],
        "message": str(error)[:20000],
        "lines": [frame.lineno for frame in frames if frame.filename.endswith(setup.SOLUTION_FILE)][
            -9:
        ],
    }


class Runner:
    """Each public method is a message."""

    def __init__(self, channel: Channel) -> None:
        self.spin = 0.0
        self._channel = channel
        self._arena: Region | None = None
        self._arguments: list[Any] = []
        self._result: object = None
        self._model: Callable[..., object]

    def start(self, device: str, visible: str, problem: str, precision: str) -> None:
        os.environ["CUDA_VISIBLE_DEVICES"] = visible
        self._device, self._precision = device, precision
        self._backend = (CardBackend if device == "cuda" else HostBackend)(self._channel)
        # Triton was imported by the warm server, and has read that one's HOME.
        os.environ["TRITON_CACHE_DIR"] = str(Path.home() / jit_cache.FOLDER)
        setup.set_flags(precision)
        extensions.install(self._request_build)
        setup.seed(setup.WEIGHT_SEED)
        self._problem = setup.execute(problem, Path.cwd() / setup.PROBLEM_FILE)
        self._class = self._problem.Model
        self._init_arguments = setup.init_arguments(self._problem)

    def load(self, source: str) -> Message:
        """Import the solution. As in KernelBench, it sees the problem's names."""
        for descriptor in self._channel.take_descriptors():
            jit_cache.restore(descriptor)
        names = {name: value for name, value in vars(self._problem).items() if name != "ModelNew"}
        module = setup.execute(source, Path.cwd() / setup.SOLUTION_FILE, names)
        self._class = getattr(module, "ModelNew", None)
        return {"found": callable(self._class)}

    def draft(self) -> None:
        self._draft = Draft(lambda: self._class(*self._init_arguments))

    def construct(self, size: int, weights: list[Any], training: bool) -> Message:
        region = self._attach(HostRegion, size)
        offered = [
            Weight(name, region.view(Layout.from_json(layout)), tuple(stock), perturbed)
            for name, layout, stock, perturbed in weights
        ]
        model, missing = self._draft.finish(offered)
        del self._draft
        self._model = self._plain = setup.place(
            model, self._device, self._precision, training=training
        )
        return {"missing": missing}

    def rehearse(self, outputs: list[Any]) -> None:
        """Stand in for a model that takes no time."""
        layouts = map(Layout.from_json, outputs)
        ready = [torch.empty(o.shape, dtype=DTYPES[o.dtype], device=self._device) for o in layouts]
        self._model = lambda *_: (self._backend.tick(), ready)[1]

    def use_baseline(self, name: str) -> None:
        torch.backends.cuda.matmul.allow_tf32 = "tf32" in (name, self._precision)
        self._model = (
            torch.compile(self._plain, dynamic=False) if name == "compile" else self._plain
        )

    def arena(self, size: int) -> None:
        self._arguments, self._result = [], None
        if self._arena:
            self._arena.close()
        self._arena = self._attach(REGIONS[self._device], size)

    def release(self) -> None:
        """Give back all memory that the model itself does not hold."""
        self._arguments, self._result = [], None
        if self._arena:
            self._arena.close()
        self._arena = None
        self._backend.release()

    def arm(
        self, arguments: str, warm_up: str | None, poison: bool, forget: bool, place: int
    ) -> None:
        """Get ready for a call. The arena does not hold its inputs yet, only those of `warm_up`."""
        assert self._arena
        self._result = None
        self._arguments = self._views(arguments)
        self._backend.arm(self._arena, poison=poison, forget=forget, place=place)
        if warm_up:
            self._model(*self._views(warm_up))
            self._arena.settle()
        setup.seed(setup.WEIGHT_SEED)
        self.spin = self._backend.spin

    def go(self, flag: int | None) -> Message:
        """Call the model: under the stopwatch, or bare with `flag` raised once it is done."""
        model, arguments = self._model, self._arguments
        self._result, reply = self._backend.call(lambda: model(*arguments), flag)
        return reply

    def restart(self) -> None:
        os._exit(_RESTART)

    def peak(self) -> Message:
        return {"bytes": self._backend.peak_bytes()}

    def profile(self, repeatable: bool) -> Message:
        self._result = None
        return {"launches": self._backend.trace(lambda: self._model(*self._arguments), repeatable)}

    def save_jit_cache(self) -> None:
        jit_cache.save(*self._channel.take_descriptors())

    def _views(self, arguments: str) -> list[Any]:
        assert self._arena
        layouts = pickle.loads(base64.b64decode(arguments))
        return list(tree_map_only(Layout, self._arena.view, layouts))

    def _attach(self, kind: type[Region], size: int) -> Region:
        (descriptor,) = self._channel.take_descriptors()
        region = kind(size)
        region.map(descriptor, size)
        os.close(descriptor)
        return region

    def _request_build(self, spec: Message) -> str | None:
        self._channel.send({"build": spec})
        answer = self._channel.receive()
        if "failure" in answer:
            raise RuntimeError(answer["failure"])
        return answer["library"]
