"""`evaluate`: hand a request to a judge, and wait for its verdict. Every front end calls this."""

import os
import threading
from collections.abc import Callable

from kbench import errors
from kbench.client import launcher
from kbench.schema.problem import Problem
from kbench.schema.request import Options, Request
from kbench.schema.verdict import Verdict
from kbench.wire import Channel, Closed, Message

Progress = Callable[[str, str], None]
_POLL_S = 0.1
# Variables with which a problem finds its data. They reach the judge, and never a runner.
_FOR_PROBLEMS = ("KBENCH_", "HF_", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "SSL_CERT_")


def evaluate(
    request: Request, *, progress: Progress | None = None, cancel: threading.Event | None = None
) -> Verdict:
    """Judge one solution. Safe to call from many threads: evaluations queue for the cards.

    `progress` is called with each stage and a detail. Setting `cancel` ends the evaluation and
    raises `Cancelled`. Any other fault that is not the solution's raises a `KbenchError` too.
    """
    return Verdict.model_validate(_ask(request, False, progress, cancel)["verdict"])


def audit(problem: Problem, options: Options) -> list[str]:
    """What the problem cannot tell apart."""
    request = Request(source="", problem=problem, options=options)
    return list(_ask(request, True, None, None)["findings"])


def _ask(
    request: Request, audit: bool, progress: Progress | None, cancel: threading.Event | None
) -> Message:
    public = request.model_dump(mode="json", exclude={"options": {"seed"}})
    environment = {k: v for k, v in os.environ.items() if k.upper().startswith(_FOR_PROBLEMS)}
    for last_try in (False, True):
        connection, log = launcher.connect(warm=request.options.warm)
        channel, accepted = Channel(connection), False
        try:
            if progress:
                progress("start", "")
            channel.send({"request": public, "audit": audit})
            while True:
                message = _next(channel, cancel)
                if "error" in message:
                    raise getattr(errors, message["error"])(message["message"])
                if "forked" in message:
                    accepted = True
                    channel.send({"seed": request.options.seed, "environment": environment})
                elif "stage" not in message:
                    return message
                elif progress:
                    progress(message["stage"], message["detail"])
        except Closed:
            if accepted or last_try:  # Else the server was just leaving.
                break
        finally:
            channel.close()
    output = log.read_text(errors="replace").strip()[-1500:] if log.exists() else ""
    raise errors.HarnessError(
        "The judge was killed or crashed before it gave a verdict. This says nothing about the "
        f"solution: submit it again.\n{output}".strip()
    )


def _next(channel: Channel, cancel: threading.Event | None) -> Message:
    while cancel is not None:
        if cancel.is_set():
            raise errors.Cancelled("The evaluation was cancelled.")
        if channel.ready(_POLL_S):
            break
    return channel.receive()
