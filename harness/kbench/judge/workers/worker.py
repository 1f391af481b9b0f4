"""One sandboxed process with typed calls, its time budget, and the ways in which it can fail."""

import contextlib
import os
import secrets
import shutil
import stat
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self, overload

from kbench.judge.sharing.turns import POLL_S, Turns
from kbench.protocol import messages as m
from kbench.protocol.channel import Channel, Closed, Kind, Malformed, Message
from kbench.sandbox import Confined

PROBLEM_LIMIT_S = 900  # For each step that runs a problem's code.
_LAST_WORDS_S = 5  # For a dying worker's exit status.


class WorkerFault(Exception):
    def __init__(self, worker: "Worker") -> None:
        self.worker = worker
        self.case = ""  # In words, if it happened on one.


class Raised(WorkerFault):
    """An exception, as the worker describes it."""

    def __init__(self, worker: "Worker", error: m.Error) -> None:
        super().__init__(worker)
        self.error = error

    def __str__(self) -> str:
        return f"{self.error.types[0].rpartition('.')[2]}: {self.error.message}".strip(": ")

    @property
    def out_of_memory(self) -> bool:
        kinds, message = {"torch.OutOfMemoryError", "builtins.MemoryError"}, self.error.message
        said = "out of memory" in message or "_ALLOC_FAILED" in message
        return said or bool(kinds & set(self.error.types))


class Died(WorkerFault):
    def __init__(self, worker: "Worker") -> None:
        super().__init__(worker)
        self.finished = worker.process.finish(patience=_LAST_WORDS_S)

    def __str__(self) -> str:
        cause = self.finished.limit or f"exit status {self.finished.returncode}"
        return f"its process ended ({cause}): {self.finished.output[-500:]}"


class TimedOut(WorkerFault):
    def __str__(self) -> str:
        return "it ran out of time"


class BrokeProtocol(WorkerFault):
    def __init__(self, worker: "Worker", what: str) -> None:
        super().__init__(worker)
        self.what = what

    def __str__(self) -> str:
        return f"it sent {self.what}"


class Tampered(WorkerFault):
    def __init__(self, worker: "Worker", name: str) -> None:
        super().__init__(worker)
        self.name = name

    def __str__(self) -> str:
        return f"it replaced {self.name}"


class Worker:
    """Between calls it is stopped, so that it cannot disturb another. It can read `folder`."""

    def __init__(self, process: Confined, channel: Channel, folder: Path, turns: Turns) -> None:
        self.process, self.channel, self.folder, self.turns = process, channel, folder, turns
        self.budget_s: float = PROBLEM_LIMIT_S  # How long the judge will still wait for it.
        self.handlers: dict[type[Message], Callable[[Any], None]] = {}  # For what precedes a reply.
        self.load_s = 0.0  # What the problem's own file took, without the worker's start.
        self.broken = False  # It cannot take another command.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self.turns.waiting():
            self.close()

    def close(self) -> None:
        """Return once it is gone, with its memory."""
        self.broken = True
        self.process.close()
        self.channel.close()
        shutil.rmtree(self.folder, ignore_errors=True)

    def readable(self, path: Path, name: str) -> Path:
        """The file that a folder has under `name`, or a copy. Under root a worker is another user,
        and safetensors, for one, saves files that only their owner can read."""
        if os.geteuid() or not path.is_file():
            return path
        folders = path.parents[: len(Path(name).parts)]
        if path.stat().st_mode & stat.S_IROTH and all(
            folder.stat().st_mode & stat.S_IXOTH for folder in folders
        ):
            return path
        copy = self.folder / f"{secrets.token_hex(8)}{path.suffix[:20]}"
        shutil.copyfile(path, copy)
        copy.chmod(0o444)
        return copy

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        running = self.turns.seat.running
        if self.process in running:
            yield
            return
        self.process.resume()
        running.add(self.process)
        try:
            yield
        except BaseException as fault:
            self.broken |= not isinstance(fault, Raised) or fault.error.fatal
            raise
        finally:
            running.remove(self.process)
            self.process.pause()

    @contextlib.contextmanager
    def stopped(self) -> Iterator[None]:
        """In the middle of a command, while it waits for the judge."""
        self.process.pause()
        self.turns.seat.running.remove(self.process)
        try:
            yield
        finally:
            self.turns.seat.running.add(self.process)
            self.process.resume()

    @overload
    def ask(self, command: m.Command, *, descriptors: Sequence[int] = ()) -> m.Done: ...
    @overload
    def ask(
        self, command: m.Command, reply: type[Kind], descriptors: Sequence[int] = ()
    ) -> Kind: ...
    def ask(self, command: m.Command, reply: Any = m.Done, descriptors: Sequence[int] = ()) -> Any:
        with self.running():
            self.post(command, descriptors)
            return self.collect(reply)

    def post(self, message: Message, descriptors: Sequence[int] = ()) -> None:
        try:
            self.channel.post(message, descriptors)
        except Closed:
            raise Died(self) from None
        except BlockingIOError:
            raise TimedOut(self) from None

    def collect(self, reply: type[Kind]) -> Kind:
        """The reply to the oldest command that has none yet."""
        while True:
            message = self._receive((reply, m.Error, m.Tampered, *self.handlers))
            if isinstance(message, m.Error):
                raise Raised(self, message)
            if isinstance(message, m.Tampered):
                raise Tampered(self, message.name)
            if isinstance(message, reply):
                return message
            self.handlers[type(message)](message)

    def _receive(self, kinds: Sequence[type[Message]]) -> Message:
        spin_s = self.turns.spin_s
        with self.turns.waiting():
            while self.budget_s > 0:
                self.turns.check()
                start = self.turns.clock()
                try:
                    timeout = min(self.budget_s, POLL_S)
                    return self.channel.expect(*kinds, timeout=timeout, spin=spin_s)
                except TimeoutError:
                    spin_s = 0
                except Closed:
                    raise Died(self) from None
                except Malformed as error:
                    raise BrokeProtocol(self, str(error)) from None
                finally:
                    self.budget_s -= self.turns.clock() - start
        raise TimedOut(self)
