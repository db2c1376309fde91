"""A listening socket that lets no origin hold more than its share of connections."""

import json
import resource
import socket
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from typing import Any

from rota.control.origins import Origin, origin_of
from rota.model.errors import Busy, RotaError

_REFUSALS_IN_A_ROW = 100


class Listener(socket.socket):
    """It counts sockets, so a TLS handshake that never ends counts too, as does a connection that HTTP has given up."""

    def __init__(self, listening: socket.socket, most: int, tls: bool = False) -> None:
        super().__init__(fileno=listening.detach())
        # A server has up to four listeners. With all of them full, runs and the database must still have descriptors.
        self._room = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 6
        self._most, self._tls = min(most, self._room // 2), tls
        self._held = Counter[Origin]()

    def accept(self) -> tuple[socket.socket, Any]:
        for _ in range(_REFUSALS_IN_A_ROW):
            connection, address = super().accept()
            if self._held[origin := origin_of(connection)] >= self._most:
                self._turn_away(connection, f"You have {self._most:,} connections open, which is the limit.")
            elif not self._room:
                self._turn_away(connection, "The server has as many connections as its limit on open files allows.")
            else:
                self._count(origin, 1)
                return _Counted(connection, partial(self._count, origin, -1)), address
        raise BlockingIOError  # asyncio turns to other work, and comes back

    def _count(self, origin: Origin, change: int) -> None:
        self._room -= change
        self._held[origin] += change
        if not self._held[origin]:
            del self._held[origin]

    def _turn_away(self, connection: socket.socket, why: str) -> None:
        with connection, suppress(OSError):
            if not self._tls:
                connection.send(last_words(Busy(f"{why} Try again when some have closed.")), socket.MSG_DONTWAIT)


class _Counted(socket.socket):
    def __init__(self, connection: socket.socket, on_close: Callable[[], None]) -> None:
        super().__init__(connection.family, connection.type, connection.proto, connection.detach())
        self._on_close = on_close

    def close(self) -> None:
        if self.fileno() >= 0:
            self._on_close()
        super().close()


def last_words(error: RotaError) -> bytes:
    """A whole answer, for a connection that is closed with no request taken from it."""
    body = json.dumps({"error": error.code, "message": str(error)})
    head = f"HTTP/1.1 {error.http_status} {HTTPStatus(error.http_status).phrase}\r\nconnection: close\r\n"
    return f"{head}content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode()
