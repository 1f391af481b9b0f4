"""A failed turn for code that the judge could not run, so that no reply can stop a campaign."""

import hashlib
import secrets
from datetime import UTC, datetime

from kbench.devices import cards
from kbench.errors import MissingBackEnd, WorkerError
from kbench.schema import text
from kbench.schema.request import Request
from kbench.schema.verdict import Feedback, Identity, Machine, Precision, Verdict


def verdict(request: Request, fault: MissingBackEnd | WorkerError) -> Verdict:
    options, now = request.options, datetime.now(UTC)
    card, message = cards.usable(options.device)[0], text.shorten(str(fault), 600)
    code, hint = "missing_back_end", "Use one of the back ends that are here."
    if isinstance(fault, WorkerError):
        code, hint = "worker_error", "Leave the objects of kbench and of PyTorch as they are."
    digest = hashlib.sha256(request.source.encode()).hexdigest()
    return Verdict(
        status="runtime_error",
        unranked_reason="it could not be run",
        summary=message,
        feedback=[Feedback(level="error", code=code, message=message, hint=hint)],
        stage="source",  # How far the judge got is not known.
        id=f"{now:%Y%m%d-%H%M%S}-{now.microsecond // 1000:03}-{secrets.token_hex(4)}",
        created=now,
        problem=Identity(name=request.problem.name, sha256=request.problem.sha256),
        solution=Identity(name=request.name, sha256=digest),
        mode=options.mode,
        backward=request.backward,
        rules=options.rules,
        precision=Precision(name=options.cast),
        machine=Machine(device=card.device, card=card.name),
    )
