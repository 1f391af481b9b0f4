"""What one evaluation holds: two runners, its builds, a card, and the verdict so far."""

import contextlib
import functools
import importlib.metadata
import platform
import secrets
import socket
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from hashlib import sha256
from pathlib import Path
from typing import Protocol

import torch

import kbench
from kbench import build, sandbox
from kbench.devices import cards
from kbench.devices.cards import Card, Lock
from kbench.errors import MachineError
from kbench.judge.builds import Builds
from kbench.judge.deadline import REFERENCE_LIMIT_S
from kbench.judge.peer import Peer
from kbench.schema import text
from kbench.schema.request import Options, Request
from kbench.schema.verdict import Identity, Machine, Precision, Stage, Verdict
from kbench.wire import Message

_LOG_CHARACTERS = 32000
RUNNER_ENVIRONMENT = {
    # Makes torch's allocator, graph pools too, take memory that can be shared with the judge.
    "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "HF_HUB_OFFLINE": "1",
}


class Serve(Protocol):
    def __call__(self, connection: socket.socket, *, restartable: bool) -> None: ...


@functools.cache
def versions() -> dict[str, str]:
    found = {"kbench": kbench.__version__, "python": platform.python_version()}
    found |= {"torch": str(torch.__version__), "cuda": torch.version.cuda or ""}
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        found["triton"] = importlib.metadata.version("triton")
    return {name: version for name, version in (found | build.toolchain()).items() if version}


def candidates(options: Options) -> list[Card]:
    """The cards that may serve this request."""
    found = cards.usable(options.device, compile_only=options.mode == "compile")
    if found[0].device == "cuda" and not torch.version.cuda:
        raise MachineError(
            f"This torch ({torch.__version__}) was built without CUDA. "
            "Install a CUDA build, or pass --device cpu."
        )
    return found if options.card is None else [cards.numbered(found, options.card)]


def guards(options: Options) -> frozenset[str]:
    if not options.sandbox:
        return frozenset({"limits"})
    found = sandbox.available_guards()
    if not sandbox.sufficient(found):
        raise MachineError(
            f"This machine cannot confine a solution (it offers: {', '.join(sorted(found))}). "
            "Run `kbench doctor` for the remedy, or pass --no-sandbox for code that you trust."
        )
    return found


class Session:
    def __init__(
        self, request: Request, serve: Serve, scratch: Path, tell: Callable[[Message], None]
    ) -> None:
        """Forks the runners. So the judge must hold no secret yet, and must not have used CUDA."""
        self.request, self.options, self.scratch, self._tell = (
            request,
            request.options,
            scratch,
            tell,
        )
        self._began = self._stage_began = time.monotonic()
        self._timed_as = "source"
        self._candidates = candidates(self.options)
        self.card = self._candidates[0]
        self.verdict = self._blank_verdict(active := guards(self.options))
        self.libraries = scratch / "libraries"
        self.libraries.mkdir()
        self.libraries.chmod(0o755)
        on_card = self.card.device == "cuda" and self.options.mode != "compile"
        policy = sandbox.Policy(active, read=(self.libraries,), gpu=on_card, env=RUNNER_ENVIRONMENT)
        self.reference, self.solution = (
            Peer(policy, functools.partial(serve, restartable=first), REFERENCE_LIMIT_S)
            for first in (True, False)
        )
        self.solution.handlers["build"] = self._build
        self.builds: Builds | None = None
        self.loaded = False  # Whether any of the solution's code has run.
        self._lock: Lock | None = None

    def enter(self, stage: Stage, detail: str = "") -> None:
        self._account(stage)
        self.verdict.stage = stage
        self._tell({"stage": stage, "detail": detail})

    def take_card(self) -> None:
        """Take it before the builds are done only if no other evaluation wants it."""
        assert self.builds
        locks = [Lock(card) for card in self._candidates]
        if self.builds.pending:
            # One evaluation at a time may wait for its builds with contexts open on a card.
            for lock in locks:
                if (seat := Lock(lock.card, "waiting")).try_acquire() and lock.try_acquire():
                    self._lock = lock
                    break
                seat.release()
            else:
                with self._meanwhile("build"):
                    self.builds.await_all()
        if self._lock is None:
            with self._meanwhile("queue"):
                self._lock = cards.first_free(locks)
        self.card = self._lock.card
        self.builds.arch, self.verdict.machine.card = self.card.capability, self.card.name

    def await_builds(self, before: Callable[[], None]) -> None:
        """`before` runs if the card has to be left to others meanwhile."""
        if self.builds and self.builds.pending:
            before()
            with self._card_free():
                self.builds.await_all()

    def conclude(self) -> Verdict:
        """Kill the runners, and complete the verdict's records."""
        self._account("done")
        verdict = self.verdict
        output = self.solution.process.finish().output
        self.reference.process.finish()
        if self.builds:
            verdict.builds, output = self.builds.records, self.builds.log + output
        verdict.log = text.printable(text.shorten(output, _LOG_CHARACTERS))
        verdict.seconds["total"] = time.monotonic() - self._began
        verdict.seconds = {stage: round(seconds, 3) for stage, seconds in verdict.seconds.items()}
        return verdict

    def _build(self, message: Message) -> None:
        assert self.builds
        spec = self.builds.parse(message["build"])
        if self.builds.is_ready(spec):
            answer = self.builds.answer(spec)
        else:
            self.solution.process.pause()
            with self._card_free():
                answer = self.builds.answer(spec)
            self.solution.process.resume()
        self.solution.send(answer)

    @contextlib.contextmanager
    def _card_free(self) -> Iterator[None]:
        if self._lock:
            self._lock.release()
        with self._meanwhile("build"):
            yield
        if self._lock:
            with self._meanwhile("queue"):
                self._lock.acquire()

    @contextlib.contextmanager
    def _meanwhile(self, activity: str) -> Iterator[None]:
        before = self._timed_as
        self._account(activity)
        self._tell({"stage": activity, "detail": ""})
        yield
        self._account(before)

    def _account(self, activity: str) -> None:
        now, seconds = time.monotonic(), self.verdict.seconds
        seconds[self._timed_as] = seconds.get(self._timed_as, 0) + now - self._stage_began
        self._timed_as, self._stage_began = activity, now

    def _blank_verdict(self, active: frozenset[str]) -> Verdict:
        now, request = datetime.now(UTC), self.request
        driver = {"driver": self.card.driver} if self.card.driver else {}
        return Verdict(
            status="invalid",
            summary="",
            stage="source",
            id=f"{now:%Y%m%d-%H%M%S-%f}"[:-3] + f"-{secrets.token_hex(4)}",
            created=now,
            problem=Identity(name=request.problem.name, sha256=request.problem.sha256),
            solution=Identity(
                name=request.name, sha256=sha256(request.source.encode()).hexdigest()
            ),
            mode=self.options.mode,
            rules=self.options.rules,
            precision=Precision(name=self.options.cast, matmul_tf32=self.options.cast == "tf32"),
            machine=Machine(
                device=self.card.device,
                card=self.card.name,
                versions=versions() | driver,
                sandbox=sorted(active),
            ),
        )
