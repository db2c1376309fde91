"""Serves the application on sockets that are already listening.

A listening socket that lets no origin hold more than its share of connections.

Lets a route take its connection over, for talk that goes both ways. The client asks with `Upgrade: rota`.
"""

import asyncio
import json
import resource
import socket
import ssl
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from http import HTTPStatus
from typing import Any

import uvicorn
from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from rota.engines.exec_client import Stream
from rota.model.errors import BadInput, Busy, Refused, RotaError, TooLarge
from rota.server.http.authentication import ABORT, UNIX_PEER
from rota.server.http.rate_limits import ORIGIN, Origin, origin_of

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


ASKED = (b"upgrade", b"rota")
TAKE_OVER = "rota.take_over"  # in the scope of a request that asked: gives its transport, which HTTP then leaves alone

_LONGEST_LINE = 1 << 20
_AGREED = b"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: rota\r\n\r\n"


def require_upgrade(request: Request) -> None:
    if TAKE_OVER not in request.scope:
        raise Refused("This route takes its connection over. Send `Connection: Upgrade` and `Upgrade: rota`.")


class Upgraded(Response):
    def __init__(self, talk: Callable[[Stream], Awaitable[None]], status_code: int = 101) -> None:
        super().__init__(status_code=status_code)
        self._talk = talk

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        transport: asyncio.Transport = scope[TAKE_OVER]()
        if transport.is_closing():
            raise ClientDisconnect
        protocol = asyncio.StreamReaderProtocol(reader := asyncio.StreamReader(_LONGEST_LINE))
        transport.set_protocol(protocol)
        protocol.connection_made(transport)
        with closing(asyncio.StreamWriter(transport, protocol, reader, asyncio.get_running_loop())) as writer:
            writer.write(_AGREED)
            try:
                await self._talk((reader, writer))
            except asyncio.CancelledError:
                transport.abort()  # a close would wait for a caller who does not read
                raise


PATIENCE = 30  # seconds between looks at a connection, in which it must bring a whole head or _LEAST of a body
_LEAST = 16 << 10
_MAX_HEAD = 64 << 10
_MAX_PIPELINED = 16


class _TooSlow(BadInput):
    http_status = 408


class _Protocol(HttpToolsProtocol):
    """uvicorn sets no bound on a head's size, on requests sent ahead, or on how long a request takes to arrive."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        connection = transport.get_extra_info("socket")
        self._origin = origin_of(connection)
        self._progress = self._head_size = 0
        self._next_look = self.loop.call_later(PATIENCE, self._look)
        if connection.family == socket.AF_UNIX:
            self.client = (UNIX_PEER, int(self._origin))
        else:  # or each body would wait 40 ms for its head to be acknowledged
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def connection_lost(self, exc: Exception | None) -> None:
        self._next_look.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._head_size += len(data)  # reset once the parser finds the head's end, or a body
        super().data_received(data)
        if self._head_size > _MAX_HEAD:
            self._dismiss(TooLarge("The request's headers are larger than the limit of 64K."))

    def on_headers_complete(self) -> None:
        if len(self.pipeline) >= _MAX_PIPELINED:
            raise OverflowError  # the parser stops, and uvicorn closes the connection
        self._progress, self._head_size = _LEAST, 0
        self.scope[ORIGIN] = self._origin  # type: ignore[literal-required]
        self.scope[ABORT] = self.transport.abort  # type: ignore[literal-required]
        if ASKED in self.headers:
            self.scope[TAKE_OVER] = self._give_up  # type: ignore[literal-required]
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_size = 0
        if not self.cycle.response_complete:  # the rest of one that was refused is only thrown away
            self._progress += len(body)
        super().on_body(body)

    def on_response_complete(self) -> None:
        self._progress = _LEAST
        super().on_response_complete()

    def _look(self) -> None:
        """Dismisses a caller that has sent too little since the last look, unless it is waiting for the server."""
        cycle = self.cycle
        owed = cycle and not cycle.response_complete
        if owed and (not cycle.more_body or cycle.waiting_for_100_continue or self.flow.read_paused):
            self._progress = _LEAST
        elif self._progress >= _LEAST:
            self._progress = 0
        else:
            return self._dismiss(_TooSlow("The request was arriving too slowly. Send it again."))
        self._next_look = self.loop.call_later(PATIENCE, self._look)
        return None

    def _dismiss(self, error: BadInput) -> None:
        if not self.transport.is_closing():
            if not (self.cycle and self.cycle.response_started and not self.cycle.response_complete):
                self.transport.write(last_words(error))
            self.transport.close()

    def _unsupported_upgrade_warning(self) -> None:
        """uvicorn knows of no upgrade but to a WebSocket."""

    def _give_up(self) -> asyncio.Transport:
        self.cycle.disconnected = True  # so that no answer is expected
        self._next_look.cancel()
        self.connections.discard(self)
        self.flow.resume_reading()
        return self.transport


class HttpServer(uvicorn.Server):
    def __init__(self, app: ASGIApp, stop: asyncio.Event, tls: ssl.SSLContext | None = None) -> None:
        # With proxy headers on, a caller on loopback could name any client, a Unix peer too.
        config = uvicorn.Config(
            app,
            http=_Protocol,
            ws="none",
            lifespan="off",
            interface="asgi3",
            proxy_headers=False,
            log_config=None,
            log_level="error",  # or each malformed request would add to the log
            access_log=False,
            server_header=False,
        )
        config.load()
        config.ssl = tls
        super().__init__(config)
        self._stop = stop

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the process has its own handlers

    async def main_loop(self) -> None:
        await self._stop.wait()  # uvicorn's own wakes ten times a second

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Followers and waiters would stay for ever. Cut off, they come back to the next server."""
        for server in self.servers:
            server.close()
        await asyncio.sleep(0.02)  # lets the answer to the call that asked for this go out
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await asyncio.sleep(0)
        for task in self.server_state.tasks:
            task.cancel()
        await asyncio.gather(*self.server_state.tasks, return_exceptions=True)
