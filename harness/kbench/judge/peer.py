"""The judge's end of one runner: messages, the runner's time budget, and how it failed."""

import socket
import struct
import time
from collections.abc import Callable
from typing import Any

from kbench import sandbox
from kbench.wire import Channel, Closed, Malformed, Message

_SEND_PATIENCE_S = 20  # A runner that reads nothing for this long never will.
_LAST_WORDS_S = 5  # For a dying runner's exit status.


class RunnerFault(Exception):
    def __init__(self, peer: "Peer") -> None:
        self.peer = peer


class Raised(RunnerFault):
    """An exception, as the runner describes it."""

    def __init__(self, peer: "Peer", claim: Any) -> None:
        super().__init__(peer)
        match claim:
            case {"types": [str(), *_] as types, "message": str(message), "lines": list(lines)}:
                self.types = [str(kind)[:200] for kind in types[:20]]
                self.message = message
                self.lines = [line for line in lines[:20] if type(line) is int]
            case _:
                raise BrokeProtocol(peer, "an error without a description")

    def __str__(self) -> str:
        return f"{self.types[0].rpartition('.')[2]}: {self.message}".strip(": ")

    @property
    def out_of_memory(self) -> bool:
        kinds = {"torch.OutOfMemoryError", "builtins.MemoryError"}
        return bool(kinds & set(self.types)) or "out of memory" in self.message


class Died(RunnerFault):
    def __init__(self, peer: "Peer") -> None:
        super().__init__(peer)
        self.finished = peer.process.finish(patience=_LAST_WORDS_S)

    def __str__(self) -> str:
        cause = self.finished.limit or f"exit status {self.finished.returncode}"
        return f"its process ended ({cause}): {self.finished.output[-500:]}"


class TimedOut(RunnerFault):
    def __str__(self) -> str:
        return "it ran out of time"


class BrokeProtocol(RunnerFault):
    def __init__(self, peer: "Peer", what: str) -> None:
        super().__init__(peer)
        self.what = what

    def __str__(self) -> str:
        return f"it sent {self.what}"


class Peer:
    def __init__(
        self, policy: sandbox.Policy, serve: Callable[[socket.socket], None], budget: float
    ) -> None:
        ours, theirs = socket.socketpair()
        self.process = sandbox.spawn(policy, lambda: serve(theirs), [theirs.fileno()])
        theirs.close()
        ours.setsockopt(
            socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", _SEND_PATIENCE_S, 0)
        )
        self.channel = Channel(ours)
        self.budget = budget  # Seconds that the judge will still wait for this runner.
        # What a runner may send before its reply, by the key that marks it.
        self.handlers: dict[str, Callable[[Message], None]] = {}

    def ask(self, op: str, descriptors: list[int] | None = None, **arguments: Any) -> Message:
        self.post(op, descriptors, **arguments)
        return self.collect()

    def post(self, op: str, descriptors: list[int] | None = None, **arguments: Any) -> None:
        self.send({"op": op, **arguments}, descriptors)

    def send(self, message: Message, descriptors: list[int] | None = None) -> None:
        try:
            self.channel.send(message, descriptors)
        except Closed:
            raise Died(self) from None
        except BlockingIOError:
            raise TimedOut(self) from None

    def collect(self, spin: float = 0) -> Message:
        """The reply to the oldest message that has none yet."""
        while True:
            message = self._receive(spin)
            if "error" in message:
                raise Raised(self, message["error"])
            handler = next((h for key, h in self.handlers.items() if key in message), None)
            if handler is None:
                return message
            handler(message)

    def _receive(self, spin: float) -> Message:
        start = time.monotonic()
        try:
            if self.budget <= 0:
                raise TimeoutError
            return self.channel.receive(self.budget, spin)
        except TimeoutError:
            raise TimedOut(self) from None
        except Closed:
            raise Died(self) from None
        except Malformed as error:
            raise BrokeProtocol(self, str(error)) from None
        finally:
            self.budget -= time.monotonic() - start
