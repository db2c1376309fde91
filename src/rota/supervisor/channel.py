"""The supervisor's end of its control socket: lines of JSON, each request naming its `op`."""

from __future__ import annotations

import json
import socket
from contextlib import suppress
from typing import Any, Callable

from rota.supervisor.reactor import Reactor
from rota.supervisor.spool import encode


class Caller:
    """One connection. Sending never blocks, so a stuck caller cannot hold up the job."""

    def __init__(self, reactor: Reactor, connection: socket.socket, handle: Handler) -> None:
        self._reactor, self._socket, self._handle = reactor, connection, handle
        self._received = self._unsent = b""
        self.closed = False
        connection.setblocking(False)
        reactor.on_readable(connection.fileno(), self._receive)

    def send(self, message: object) -> None:
        if not self.closed:
            self._unsent += encode(message)
            self._flush()

    def nudge(self) -> None:
        """An empty message, unless the caller has yet to take an earlier one."""
        if not self._unsent:
            self.send({})

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._reactor.on_readable(self._socket.fileno(), None)
            self._reactor.on_writable(self._socket.fileno(), None)
            self._socket.close()

    def _receive(self) -> None:
        try:
            data = self._socket.recv(1 << 18)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        *lines, self._received = (self._received + data).split(b"\n")
        for line in lines:
            try:
                self._handle(self, json.loads(line))
            except (KeyError, TypeError, ValueError) as error:
                self.send({"error": f"bad request: {error!r}"})
        if not data:
            self.close()

    def _flush(self) -> None:
        try:
            with suppress(BlockingIOError):
                self._unsent = self._unsent[self._socket.send(self._unsent) :]
        except OSError:
            self.close()
        else:
            self._reactor.on_writable(self._socket.fileno(), self._flush if self._unsent else None)


Handler = Callable[[Caller, Any], None]


def serve(reactor: Reactor, listener: socket.socket, handle: Handler) -> None:
    def accept() -> None:
        with suppress(BlockingIOError, ConnectionError):
            Caller(reactor, listener.accept()[0], handle)

    listener.setblocking(False)
    reactor.on_readable(listener.fileno(), accept)
