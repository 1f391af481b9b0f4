"""New workers and builders, from the daemon. A few workers are kept started, since a context
takes a quarter of a second or more. None is ever used for a second solution."""

import contextlib
import os
import socket
import struct
import tempfile
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from kbench import sandbox
from kbench.devices.base import Device
from kbench.errors import HarnessError
from kbench.judge.sharing.turns import Turns
from kbench.judge.workers.worker import Worker
from kbench.protocol import messages as m
from kbench.protocol import session
from kbench.protocol.channel import Channel, Closed, Message

Purpose = Literal["run", "compile", "rehearse"]  # Only one that runs sees the device.

SPARES = 3
_WRAPPED_START_S = 60
_SEND_PATIENCE_S = 20  # A process that reads nothing for this long never will.


@dataclass(frozen=True)
class Wrapper:
    """A tool that starts the worker as a program, inside the sandbox."""

    command: list[str]
    read: list[Path]
    write: list[Path]


class Supply:
    def __init__(self, daemon: Channel, device: Device, turns: Turns, scratch: Path) -> None:
        self._daemon, self._device, self._turns, self.scratch = daemon, device, turns, scratch
        self._mutex = threading.RLock()
        self._spares: list[Worker] = []
        self._builder: Channel | None = None

    def worker(
        self,
        guards: frozenset[str],
        read: Sequence[Path] = (),
        *,
        purpose: Purpose = "run",
        wrapper: Wrapper | None = None,
    ) -> Worker:
        if wrapper:
            worker = self._spawn(guards, [*read, *wrapper.read], purpose, wrapper)
            worker.budget_s = _WRAPPED_START_S
            with contextlib.ExitStack() as undo:
                undo.callback(worker.close)
                with worker.running():  # Its imports take seconds, so it stops for others' timing.
                    worker.collect(m.Done)
                undo.pop_all()
            return worker
        with self._mutex:
            usual = purpose == "run" and not read and guards == sandbox.available_guards()
            spare = self._spares.pop(0) if usual and self._spares else None
        if spare:
            with contextlib.suppress(Exception):  # Memory may have been short when it started.
                return self._started(spare, purpose)
        return self._started(self._spawn(guards, read, purpose), purpose)

    def builder(self) -> Channel:
        with self._mutex:
            builder, self._builder = self._builder, None
        return builder if builder and not builder.hung_up() else self._spawn_builder()

    def restock(self, count: int) -> None:
        with self._mutex, contextlib.suppress(HarnessError):
            self._builder = self._builder or self._spawn_builder()
            while len(self._spares) < count and sandbox.sufficient(sandbox.available_guards()):
                self._spares.append(self._spawn(sandbox.available_guards(), (), "run"))

    def clear(self) -> None:
        with self._mutex:
            spares, self._spares = self._spares, []
        for worker in spares:
            worker.process.kill()
        for worker in spares:
            worker.close()

    def tell_daemon(self, message: Message, descriptors: Sequence[int] = ()) -> None:
        try:
            with self._mutex:
                self._daemon.post(message, descriptors)
        except Closed:
            raise HarnessError("kbench's daemon was killed. Submit the solution again.") from None

    def _started(self, worker: Worker, purpose: Purpose) -> Worker:
        try:
            with self._turns.waiting():
                worker.process.await_start()
            worker.collect(m.Done)  # It has run no user code yet, so it need not stop for others.
            if worker.channel.hung_up():
                raise HarnessError("A worker was killed before it was used.")
            if purpose == "run" and (cores := self._device.cores()):
                worker.process.pin(*cores)
        except BaseException:
            worker.close()
            raise
        return worker

    def _spawn(
        self,
        guards: frozenset[str],
        read: Sequence[Path],
        purpose: Purpose,
        wrapper: Wrapper | None = None,
    ) -> Worker:
        device, process, (ours, theirs) = self._device, sandbox.Confined(), socket.socketpair()
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        folder.chmod(0o755)
        worker = Worker(process, patient(ours), folder, self._turns)
        gpu = purpose == "run" and device.is_accelerator
        order = session.SpawnWorker(
            guards=sorted(guards), read=[folder, *read], gpu=gpu, rehearses=purpose == "rehearse"
        )
        if wrapper:  # A new interpreter may start the driver before it is told which card is its.
            card = f"CUDA_VISIBLE_DEVICES={device.card * gpu}"
            wrapped = {"wrapper": ["env", card, *wrapper.command], "write": wrapper.write}
            order = order.model_copy(update=wrapped)
        with contextlib.ExitStack() as undo:
            undo.callback(worker.close)
            try:
                name = device.name if purpose == "run" else "cpu"
                worker.post(m.Start(device=name, card=device.card))
                self.tell_daemon(order, [theirs.fileno(), *process.keepers_ends])
            finally:
                for descriptor in (theirs.detach(), *process.keepers_ends):
                    os.close(descriptor)
            undo.pop_all()
        return worker

    def _spawn_builder(self) -> Channel:
        ours, theirs = socket.socketpair()
        with theirs:
            self.tell_daemon(session.SpawnBuilder(), [theirs.fileno()])
        return Channel(ours)


def patient(connection: socket.socket) -> Channel:
    """A channel on which sending raises `BlockingIOError` in the end, instead of waiting on."""
    patience = struct.pack("ll", _SEND_PATIENCE_S, 0)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, patience)
    return Channel(connection)
