"""Who may talk to the server.

Whoever may submit runs code in the sandbox. Without a token that is anyone on this machine, so
the server then listens on loopback alone. A web page in a local browser is on this machine too:
the check of Origin stops its requests, and the check of Host stops it from posing as the server
through a DNS name of its own.
"""

import hmac
import ipaddress
import re
import socket
from dataclasses import dataclass, field

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from kbench.errors import UsageError

HEALTH = "/health"
_SHORTEST_TOKEN = 16
_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9._-]+))(?::[0-9]{1,5})?")


@dataclass(frozen=True)
class Access:
    host: str = "127.0.0.1"
    """The address to listen on."""
    token: str | None = field(default=None, repr=False)
    names: tuple[str, ...] = ()
    """Further DNS names of the server."""

    def __post_init__(self) -> None:
        if self.token is None and (self.names or not _is_loopback(self.host)):
            raise UsageError(
                f"Serving as {', '.join(self.names) or self.host!r} needs a token. "
                "Set KBENCH_TOKEN, for example to the output of `openssl rand -hex 16`."
            )
        if self.token is not None and not re.fullmatch(f"[!-~]{{{_SHORTEST_TOKEN},}}", self.token):
            raise UsageError(
                f"KBENCH_TOKEN must be at least {_SHORTEST_TOKEN} ASCII characters, with no space."
            )

    def refusal(self, path: str, headers: Headers) -> tuple[int, str] | None:
        """The HTTP status and the reason, if the request is refused."""
        host = headers.get("host", "").lower()
        if not self._is_ours(host):
            return 421, "The server does not answer to this Host. Start it with --allow-host NAME."
        if headers.get("origin", f"http://{host}").lower() not in (
            f"http://{host}",
            f"https://{host}",
        ):
            return 403, "Requests from the pages of another Origin are refused."
        if self.token is None or path == HEALTH:
            return None
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and hmac.compare_digest(given.encode(), self.token.encode()):
            return None
        return 401, "The token is missing or wrong. Send `Authorization: Bearer $KBENCH_TOKEN`."

    def _is_ours(self, host: str) -> bool:
        if not (found := _HOST.fullmatch(host)):
            return False
        name = found[1] or found[2]
        if self.token is None:
            return _is_loopback(name)
        own = ("localhost", self.host, socket.gethostname(), *self.names)
        return name in map(str.lower, own) or _address(name) is not None


class Guard:
    """ASGI middleware that lets through what `Access` allows."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] != "lifespan" and (
            refusal := self._access.refusal(scope["path"], Headers(scope=scope))
        ):
            status, message = refusal
            challenge = {"WWW-Authenticate": "Bearer"} if status == 401 else None
            app = JSONResponse({"error": "UsageError", "message": message}, status, challenge)
        await app(scope, receive, send)


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


def _is_loopback(name: str) -> bool:
    address = _address(name)
    return name == "localhost" or (address is not None and address.is_loopback)
