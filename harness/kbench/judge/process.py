"""The judge's process: it serves one client, and ends when that client goes."""

import contextlib
import errno
import os
import secrets
import select
import socket
import threading
import traceback
from pathlib import Path

import torch

from kbench.errors import HarnessError, KbenchError, MachineError
from kbench.judge import audit, evaluation, outcome
from kbench.judge.builds import Builds
from kbench.judge.checks import Checks
from kbench.judge.peer import RunnerFault
from kbench.judge.session import Serve, Session
from kbench.schema.request import Request
from kbench.wire import Channel, Closed, Message


def serve_client(connection: socket.socket, serve: Serve, scratch: Path) -> None:
    """The client sends the request, and the secrets only after the runners have been forked."""
    channel, session, answered = Channel(connection), None, threading.Event()
    try:
        first = channel.receive()
        session = Session(Request.model_validate(first["request"]), serve, scratch, channel.send)
        channel.send({"forked": True})
        hidden = channel.receive()
        threading.Thread(target=_exit_on_hangup, args=(connection, answered), daemon=True).start()
        os.environ.update(hidden["environment"])
        session.verdict.seed = hidden["seed"] or secrets.token_hex(16)
        result = _audit(session) if first["audit"] else _verdict(session)
    except Closed:
        return
    except BaseException as error:
        fault = _classify(error)
        result = {"error": type(fault).__name__, "message": str(fault)}
    runners = [session.reference.process, session.solution.process] if session else []
    for runner in runners:
        runner.finish()
    if session and (session.card.device, session.verdict.status) != ("cuda", "passed"):
        session.solution.process.close()
    answered.set()
    with contextlib.suppress(Closed):
        channel.send(result)
    for runner in runners:  # Freeing a CUDA context is slow. The card waits for it, the client not.
        runner.close()


def _verdict(session: Session) -> Message:
    return {"verdict": evaluation.judge(session).model_dump(mode="json")}


def _audit(session: Session) -> Message:
    session.builds = Builds("", session.options, None, session.libraries)
    session.take_card()
    try:
        bench = evaluation.open_bench(session)
        checks = Checks(bench, session.verdict)
        return {"findings": bench.within_memory(lambda: audit.thorough(bench, checks))}
    except (RunnerFault, torch.OutOfMemoryError, MemoryError) as fault:
        raise outcome.not_the_solution(session, fault) from None


def _classify(error: BaseException) -> KbenchError:
    if isinstance(error, KbenchError):
        return error
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return MachineError(f"The disk is full ({error.filename or 'temporary files'}).")
    return HarnessError("kbench failed:\n" + "".join(traceback.format_exception(error))[-3000:])


def _exit_on_hangup(connection: socket.socket, answered: threading.Event) -> None:
    """Keepers and builders are signalled when the judge ends, and its locks go with it."""
    poller = select.poll()
    poller.register(connection, select.POLLRDHUP)
    poller.poll()
    if not answered.is_set():
        os._exit(1)
