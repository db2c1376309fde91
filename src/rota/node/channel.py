"""The protocol of a supervisor's sockets: lines of JSON, in which each request names its `op`.

A line that has a `size` is followed by that many bytes, which its receiver gets as `data`. srun uses this module and
the reactor too, so neither imports anything slow.
"""

from __future__ import annotations

import json
import socket
from contextlib import suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

    from rota.node.reactor import Callback, Reactor

    Handler = Callable[["Caller", Any], None]


def encode(value: object) -> bytes:
    return json.dumps(value, default=vars).encode() + b"\n"


def proof(secret: str, challenge: str) -> str:
    """Return the answer to a challenge.

    It shows that a caller knows the secret, without giving it to whoever else may hold the port.
    """
    import hmac

    return hmac.new(secret.encode(), challenge.encode(), "sha256").hexdigest()


class Caller:
    """One connection to another process. Sending never blocks, so a stuck peer cannot hold up the job."""

    def __init__(self, reactor: Reactor, connection: socket.socket, handle: Handler) -> None:
        self._reactor, self.socket, self._handle = reactor, connection, handle
        self._received = self._unsent = b""
        self._when_sent: list[Callback] = []
        self.closed = False
        self.on_close: Callback | None = None
        self.max_buffered: int | None = None  # bytes in either direction, past which the connection is closed
        connection.setblocking(False)
        self.listen(True)

    def listen(self, listening: bool) -> None:
        if not self.closed:
            self._reactor.on_readable(self.socket.fileno(), self.receive if listening else None)

    def send(self, message: Any, data: bytes | None = None) -> None:
        if not self.closed:
            self._unsent += encode(message) if data is None else encode({**message, "size": len(data)}) + data
            self._flush()
            self._check(self._unsent)

    def wake(self) -> None:
        """Send an empty message, unless an earlier message is still unsent."""
        if not self._unsent:
            self.send({})

    @property
    def behind(self) -> bool:
        """Whether data is waiting to be sent."""
        return bool(self._unsent)

    def when_sent(self, callback: Callback) -> None:
        """Call `callback` once nothing is left to send, or the connection is closed."""
        self._when_sent.append(callback)
        self._settle()

    def close(self) -> None:
        if not self.closed:
            self.closed, self._unsent = True, b""
            self._reactor.on_readable(self.socket.fileno(), None)
            self._reactor.on_writable(self.socket.fileno(), None)
            self.socket.close()
            self._settle()
            if self.on_close:
                self._reactor.after(0, self.on_close)

    def receive(self) -> None:
        """Handle the messages that have arrived, if any."""
        try:
            data = self.socket.recv(1 << 18)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        try:
            messages, self._received = split(self._received + data)
        except (ValueError, RecursionError):
            self.send({"error": "bad request: it is not a line of JSON"})
            messages, data = [], b""
        for message in messages:
            self._handle(self, message)
        self._check(self._received)
        if not data:
            self.close()

    def _flush(self) -> None:
        try:
            with suppress(BlockingIOError):
                self._unsent = self._unsent[self.socket.send(self._unsent) :]
        except OSError:  # what the peer sent before it left is still to be read, and EOF then closes this
            self._unsent = b""
        self._reactor.on_writable(self.socket.fileno(), self._flush if self._unsent else None)
        self._settle()

    def _settle(self) -> None:
        while self._when_sent and not self._unsent:
            self._when_sent.pop()()

    def _check(self, buffered: bytes) -> None:
        if self.max_buffered and len(buffered) > self.max_buffered:
            self.close()


def split(received: bytes) -> tuple[list[Any], bytes]:
    """Return the complete messages in a buffer, and the bytes that are left."""
    messages, start = [], 0
    while end := received.find(b"\n", start) + 1:
        message = json.loads(received[start:end])
        if isinstance(message, dict) and "size" in message:
            if not isinstance(size := message.pop("size"), int) or size < 0:
                raise ValueError("that is not a size")
            if end + size > len(received):
                break
            message["data"], end = received[end : end + size], end + size
        messages.append(message)
        start = end
    return messages, received[start:]


def serve(
    reactor: Reactor, listener: socket.socket, handle: Handler, greet: Callable[[Caller], None] | None = None
) -> None:
    """Accept connections, calling `greet` with each new one and `handle` with each request."""

    def answer(caller: Caller, request: Any) -> None:
        try:
            handle(caller, request)
        except Exception as error:  # no request may take the supervisor down, and the job with it
            caller.send({"error": f"bad request: {error!r:.200}"})

    def accept() -> None:
        with suppress(OSError):
            caller = Caller(reactor, listener.accept()[0], answer)
            if greet:
                greet(caller)

    listener.setblocking(False)
    reactor.on_readable(listener.fileno(), accept)
