"""Messages between kbench's processes: a length, then a JSON object, and perhaps descriptors.

A worker's messages are hostile input. They are bounded in size and depth, and never unpickled.
"""

import array
import json
import os
import re
import select
import socket
import struct
import time
from collections.abc import Sequence
from typing import Any, TypeVar, cast

from pydantic import BaseModel, ConfigDict, ValidationError

MAX_MESSAGE_BYTES = 16 << 20
MAX_DEPTH = 32
MAX_DESCRIPTORS = 200
_HEADER = struct.Struct("<I")
_STRING = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"?', re.S)
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


class Closed(Exception):
    """The other side is gone."""


class Malformed(Exception):
    """The other side sent something that is not a message."""


class Message(BaseModel):
    """It travels as its fields, with its class's name under `is`."""

    model_config = ConfigDict(frozen=True, defer_build=True, ser_json_inf_nan="constants")


Kind = TypeVar("Kind", bound=Message)


def decode(fields: dict[str, Any], *kinds: type[Kind]) -> Kind:
    for kind in kinds:
        if fields.get("is") == kind.__name__:
            try:
                return cast(Kind, kind.model_validate(fields))
            except ValidationError as error:
                place = ".".join(map(str, error.errors()[0]["loc"]))[:100]
                raise Malformed(f"a message with a bad field, {place}") from None
    raise Malformed("a message that was not asked for")


def parse(payload: bytes) -> dict[str, Any]:
    if payload.count(b"[") + payload.count(b"{") > MAX_DEPTH:
        depth = 0
        for bracket in _STRING.sub(b"", payload).translate(None, _NOT_BRACKETS):
            depth += 1 if bracket in b"[{" else -1
            if depth > MAX_DEPTH:
                raise Malformed(f"a message nested more than {MAX_DEPTH} deep")
    try:
        message = json.loads(payload.decode())
    except ValueError:
        raise Malformed("a message that is not JSON") from None
    if not isinstance(message, dict):
        raise Malformed("a message that is not a JSON object")
    return message


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._descriptors: list[int] = []
        self._frame = bytearray()  # What has arrived of the next message.

    def post(self, message: Message, descriptors: Sequence[int] = ()) -> None:
        fields = message.model_dump(mode="json", exclude_none=True)
        self.send({"is": type(message).__name__, **fields}, descriptors)

    def expect(self, *kinds: type[Kind], timeout: float | None = None, spin: float = 0) -> Kind:
        return decode(self.receive(timeout, spin), *kinds)

    def send(self, fields: dict[str, Any], descriptors: Sequence[int] = ()) -> None:
        payload = json.dumps(fields, separators=(",", ":")).encode()
        frame = _HEADER.pack(len(payload)) + payload
        try:
            if descriptors:
                frame = frame[socket.send_fds(self.socket, [frame[:4]], descriptors) :]
            self.socket.sendall(frame)
        except (BrokenPipeError, ConnectionResetError):
            raise Closed from None

    def receive(self, timeout: float | None = None, spin: float = 0) -> dict[str, Any]:
        """The next message. After a `TimeoutError`, another call goes on where this one stopped.

        For the first `spin` seconds it polls, which wakes more promptly.
        """
        if not self._frame:
            self._drop_descriptors()
        now = time.monotonic()
        deadline, spin_until = None if timeout is None else now + timeout, now + spin
        self._fill(_HEADER.size, deadline, spin_until)
        (size,) = _HEADER.unpack_from(self._frame)
        if size > MAX_MESSAGE_BYTES:
            raise Malformed(f"a message above the limit of {MAX_MESSAGE_BYTES >> 20} MiB")
        self._fill(_HEADER.size + size, deadline, spin_until)
        frame, self._frame = self._frame, bytearray()
        return parse(bytes(frame[_HEADER.size :]))

    def hung_up(self, timeout: float | None = 0) -> bool:
        poller = select.poll()
        poller.register(self.socket, select.POLLRDHUP)
        return bool(poller.poll(None if timeout is None else timeout * 1000))

    def ready(self, timeout: float | None = 0) -> bool:
        """Whether there is something to receive, if only the end."""
        poller = select.poll()
        poller.register(self.socket, select.POLLIN)
        return bool(poller.poll(None if timeout is None else max(timeout, 0) * 1000))

    def take_descriptors(self) -> list[int]:
        """Those that came with the last message. The caller now owns them."""
        taken, self._descriptors = self._descriptors, []
        return taken

    def close(self) -> None:
        self._drop_descriptors()
        self.socket.close()

    def _drop_descriptors(self) -> None:
        for descriptor in self.take_descriptors():
            os.close(descriptor)

    def _fill(self, size: int, deadline: float | None, spin_until: float) -> None:
        data = self._frame
        while len(data) < size:
            now = time.monotonic()
            if now >= spin_until and not self.ready(None if deadline is None else deadline - now):
                raise TimeoutError
            try:
                chunk, extras, _, _ = self.socket.recvmsg(
                    min(size - len(data), 1 << 18),
                    socket.CMSG_SPACE(4 * MAX_DESCRIPTORS),
                    socket.MSG_DONTWAIT | socket.MSG_CMSG_CLOEXEC,
                )
            except BlockingIOError:
                continue
            except ConnectionResetError:
                raise Closed from None
            for _, kind, content in extras:
                if kind == socket.SCM_RIGHTS:
                    self._descriptors += array.array("i", content)
            if len(self._descriptors) > MAX_DESCRIPTORS:
                raise Malformed(f"more than {MAX_DESCRIPTORS} file descriptors")
            if not chunk:
                raise Closed
            data += chunk
