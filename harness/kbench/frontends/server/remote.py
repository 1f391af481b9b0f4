"""`evaluate` on another machine, through its `kbench serve`."""

import contextlib
import os
import random
import re
import secrets
import time
from typing import Any

import httpx
from pydantic import ValidationError

from kbench.client import Progress
from kbench.errors import MachineError, UsageError
from kbench.frontends.server.api import Busy, Fault, Job, Submission
from kbench.schema import text
from kbench.schema.problem import describe
from kbench.schema.verdict import Verdict

_POLL_S = 2
_RETRY_S = 0.5
_OUTAGE_S = 120  # How long a server that has been reached may be away: enough for a restart.
_GATEWAY = (502, 503, 504)  # A proxy in front of a server that is away.


def evaluate(url: str, *, progress: Progress | None = None, **fields: Any) -> Verdict:
    """`fields` are those of `Submission`. The token is taken from KBENCH_TOKEN.

    Waits while the queue is full, and through a restart. An interrupt cancels the job.
    """
    try:
        submission = Submission(**fields)
    except ValidationError as error:
        raise UsageError(f"Bad option for a server: {describe(error)}.") from None
    with _connect(url) as http:
        server = _Server(http)
        job = server.ask(
            "POST",
            "/v1/jobs",
            json=submission.model_dump(mode="json", exclude_defaults=True),
            headers={"Idempotency-Key": secrets.token_hex(16)},  # So a retry makes no second job.
        )
        try:
            while job.open:
                if progress:
                    progress(job.stage or "queue", "")
                job = server.ask("GET", f"/v1/jobs/{job.id}", params={"wait": _POLL_S})
        except KeyboardInterrupt:
            with contextlib.suppress(httpx.HTTPError):
                http.delete(f"/v1/jobs/{job.id}", timeout=2)
            raise
    verdict = job.result()
    if not re.fullmatch(r"\w[\w.-]*", verdict.id):  # It will name a folder on this machine.
        raise MachineError(f"The server's verdict has the unusable id {verdict.id[:100]!r}.")
    return verdict


def _connect(url: str) -> httpx.Client:
    token = os.environ.get("KBENCH_TOKEN", "").strip()
    if not (token.isascii() and token.isprintable()):
        raise UsageError("KBENCH_TOKEN must be printable ASCII.")
    with contextlib.suppress(httpx.InvalidURL):
        address = httpx.URL(url)
        if address.scheme in ("http", "https") and address.host:
            headers = {"Authorization": f"Bearer {token}"} if token else {}
            return httpx.Client(base_url=address, headers=headers, timeout=30)
    raise UsageError(f"{url!r} is not a server's URL, such as http://127.0.0.1:8765.")


class _Server:
    def __init__(self, http: httpx.Client) -> None:
        self._http, self._reached = http, False
        self._name = http.base_url.netloc.decode()

    def ask(self, method: str, path: str, **parts: Any) -> Job:
        answered = time.monotonic()
        while True:
            try:
                response = self._http.request(method, path, **parts)
            except httpx.HTTPError as error:
                # Any other failure may have come after the server took the request.
                self._reached |= not isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
                trouble = str(error) or type(error).__name__
            else:
                self._reached, trouble = True, f"HTTP {response.status_code}"
                if response.status_code == 429:
                    asked = response.headers.get("Retry-After", "")
                    delay = int(asked) if asked.isdecimal() else Busy.retry_after_s
                    time.sleep(delay + random.random())
                    answered = time.monotonic()
                    continue
                if response.status_code not in _GATEWAY:
                    return self._read(response)
            if not self._reached or time.monotonic() - answered > _OUTAGE_S:
                raise MachineError(f"Cannot reach a kbench server at {self._name}: {trouble}.")
            time.sleep(_RETRY_S)

    def _read(self, response: httpx.Response) -> Job:
        try:
            if response.is_success:
                return Job.model_validate_json(response.content)
            raise Fault.model_validate_json(response.content).exception()
        except ValidationError:
            raise MachineError(
                f"{self._name} did not answer as a kbench server of this version does: "
                f"HTTP {response.status_code}, {text.shorten(response.text, 200)!r}."
            ) from None
