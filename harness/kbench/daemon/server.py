"""The daemon: it hands each client to the judge of a card, and forks what the judges ask for."""

import contextlib
import os
import resource
import selectors
import shutil
import signal
import socket
import struct
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from kbench.daemon import identity, zygote
from kbench.devices import cards
from kbench.devices.cards import Card
from kbench.errors import KbenchError
from kbench.protocol import session
from kbench.protocol.channel import Channel, Closed, Malformed
from kbench.storage.locks import Lock
from kbench.storage.paths import runtime_dir

IDLE_S = 600
JUDGE_IDLE_S = 120  # Then a judge leaves, and gives the card's memory back.
_POLL_S = 1.0


@dataclass(eq=False)
class JudgeProcess:
    card: Card
    channel: Channel
    scratch: Path
    clients: int = 0
    idle_since: float = 0.0
    leaving: bool = False
    last_problem: str = ""
    waiters: list[Channel] = field(default_factory=list)  # Clients that wait for it to be gone.


def main(descriptor: int, address: str | None) -> None:
    """Serve the listening socket bound to `address`, or without one, the one connected client."""
    endpoint, ours = socket.socket(fileno=descriptor), identity.of_file(address)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(_most_files(), 1 << 16), _most_files()))
    zygote.preload()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    daemon = Daemon(lasting=address is not None)
    try:
        if address is None:
            daemon.await_hello(Channel(endpoint))
        else:
            daemon.listen(endpoint)
        daemon.run(lambda: identity.of_file(str(identity.address())) == ours)
    finally:
        if address and identity.of_file(address) == ours:
            Path(address).unlink(missing_ok=True)
            Path(address).with_suffix(".log").unlink(missing_ok=True)


class Daemon:
    def __init__(self, *, lasting: bool) -> None:
        self._lasting, self._selector = lasting, selectors.PollSelector()
        self._listener: socket.socket | None = None
        self._judges: list[JudgeProcess] = []
        self._locks: dict[Card, Lock] = {}
        self._rehearsals = zygote.Rehearsals()
        self._patience = float(os.environ.get("KBENCH_IDLE") or IDLE_S)

    def listen(self, listener: socket.socket) -> None:
        self._listener = listener
        self._selector.register(listener, selectors.EVENT_READ, self._accept)

    def await_hello(self, client: Channel) -> None:
        self._selector.register(client.socket, selectors.EVENT_READ, lambda: self._greet(client))

    def run(self, is_current: Callable[[], bool]) -> None:
        """Until it has been idle for long or clients would no longer come, and all judges left."""
        idle_since = time.monotonic()
        while self._selector.get_map():
            ready = self._selector.select(_POLL_S)
            for key, _ in ready:
                if self._selector.get_map().get(key.fd) is key:
                    key.data()
            now = time.monotonic()
            idle_since = now if any(judge.clients for judge in self._judges) else idle_since
            if (
                self._listener
                and not ready
                and (now - idle_since > self._patience or not is_current())
            ):
                self._stop_listening()
            for judge in self._judges:
                expired = not self._listener or now - judge.idle_since > JUDGE_IDLE_S
                if expired and not judge.clients and not judge.leaving:
                    judge.leaving = True
                    judge.channel.socket.shutdown(socket.SHUT_WR)
            with contextlib.suppress(ChildProcessError):
                while os.waitpid(-1, os.WNOHANG)[0]:
                    pass

    def _accept(self) -> None:
        assert self._listener
        connection = self._listener.accept()[0]
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        if struct.unpack("3i", credentials)[1] == os.geteuid():
            self.await_hello(Channel(connection))
        else:
            connection.close()

    def _greet(self, client: Channel) -> None:
        self._selector.unregister(client.socket)
        with contextlib.suppress(Closed, Malformed, OSError):  # The client reports a closed line.
            message = client.expect(session.Hello, session.Stop, timeout=_POLL_S)
            try:
                if isinstance(message, session.Hello):
                    self._hand_over(client, message)
                else:
                    self._stop_listening()
                    for judge in (judge for judge in self._judges if not judge.clients):
                        judge.waiters.append(Channel(client.socket.dup()))
            except KbenchError as error:
                client.post(session.Fault.of(error))
        client.close()

    def _hand_over(self, client: Channel, hello: session.Hello) -> None:
        found = cards.chosen(hello.device, hello.card, compile_only=hello.compile_only)
        judges = {judge.card: judge for judge in self._judges if not judge.leaving}

        def reluctance(card: Card) -> tuple[int, int]:
            judge = judges.get(card)
            if card not in self._locks:
                self._locks[card] = Lock(card.device, card.id)
            load = (judge.clients if judge else 0) or (
                len(found) > 1 and not self._locks[card].is_free()
            )
            return load, 2 if not judge else judge.last_problem != hello.problem

        card = min(found, key=reluctance)
        judge = judges.get(card) or self._start_judge(card)
        judge.channel.post(session.Serve(), [client.socket.fileno()])
        judge.clients, judge.last_problem = judge.clients + 1, hello.problem

    def _start_judge(self, card: Card) -> JudgeProcess:
        from kbench.judge.server import Judge

        ours, theirs = socket.socketpair()
        scratch = Path(tempfile.mkdtemp(prefix="judge-", dir=runtime_dir()))
        scratch.chmod(0o711)

        def serve() -> None:
            Judge(Channel(theirs), card, scratch, lasting=self._lasting).serve()
            shutil.rmtree(scratch, ignore_errors=True)

        with theirs:
            zygote.fork(serve, [theirs.fileno()])
        judge = JudgeProcess(card, Channel(ours), scratch, idle_since=time.monotonic())
        self._judges.append(judge)
        self._selector.register(ours, selectors.EVENT_READ, lambda: self._hear(judge))
        return judge

    def _hear(self, judge: JudgeProcess) -> None:
        try:
            message = judge.channel.expect(
                session.Served, session.SpawnWorker, session.SpawnBuilder
            )
        except Closed:
            self._selector.unregister(judge.channel.socket)
            self._judges.remove(judge)
            shutil.rmtree(judge.scratch, ignore_errors=True)
            for channel in (judge.channel, *judge.waiters):
                channel.close()
            return
        if isinstance(message, session.SpawnWorker) and message.rehearses:
            self._rehearsals.spawn(message, judge.channel.take_descriptors())
        elif isinstance(message, session.SpawnWorker | session.SpawnBuilder):
            zygote.spawn(message, judge.channel.take_descriptors())
        else:
            judge.clients, judge.idle_since = judge.clients - 1, time.monotonic()

    def _stop_listening(self) -> None:
        if self._listener:
            self._selector.unregister(self._listener)
            self._listener.close()
            self._listener = None


def _most_files() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[1]
