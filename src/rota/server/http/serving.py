"""Runs uvicorn on sockets that are already listening, with limits on connections and on slow or large requests.

It also lets a route take its connection over for two-way traffic, when the client sends `Upgrade: rota`.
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
from rota.server.http.error_pages import PAGE_HEADERS, error_page, opens_page
from rota.server.http.rate_limits import ORIGIN, Origin, origin_of

_REFUSALS_IN_A_ROW = 100
_UPGRADE_HEADER = (b"upgrade", b"rota")
TAKE_OVER = "rota.take_over"  # scope key on an upgrade request: a function that detaches and returns its transport
_LONGEST_LINE = 1 << 20
_SWITCHING_PROTOCOLS = b"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: rota\r\n\r\n"
CHECK_INTERVAL = 30  # seconds in which a connection must deliver a whole head, or _MIN_PROGRESS bytes of a body
_MIN_PROGRESS = 16 << 10
_MAX_HEAD = 64 << 10
_MAX_PIPELINED = 16


class Listener(socket.socket):
    """A listening socket that limits each origin's connections.

    It counts sockets, so it also counts a TLS handshake that never ends and a connection that a route has taken over.
    """

    def __init__(self, listening: socket.socket, most: int, tls: bool = False) -> None:
        super().__init__(fileno=listening.detach())
        # A server has up to four listeners. With all of them full, runs and the database must still have descriptors.
        self._free = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 6
        self._max_per_origin, self._tls = min(most, self._free // 2), tls
        self._held = Counter[Origin]()

    def accept(self) -> tuple[socket.socket, Any]:
        for _ in range(_REFUSALS_IN_A_ROW):
            connection, address = super().accept()
            if self._held[origin := origin_of(connection)] >= self._max_per_origin:
                self._refuse(connection, f"You have {self._max_per_origin:,} connections open, which is the limit.")
            elif not self._free:
                self._refuse(connection, "The server has as many connections as its limit on open files allows.")
            else:
                self._count(origin, 1)
                return _CountedSocket(connection, partial(self._count, origin, -1)), address
        raise BlockingIOError  # asyncio turns to other work, and comes back

    def _count(self, origin: Origin, change: int) -> None:
        self._free -= change
        self._held[origin] += change
        if not self._held[origin]:
            del self._held[origin]

    def _refuse(self, connection: socket.socket, why: str) -> None:
        with connection, suppress(OSError):
            if not self._tls:
                reply = closing_reply(Busy(f"{why} Try again when some have closed."), _shows_browser(connection))
                connection.send(reply, socket.MSG_DONTWAIT)


def _shows_browser(connection: socket.socket) -> bool:
    """Return whether what has arrived on a new connection so far is a browser's request for a page."""
    with suppress(BlockingIOError):
        lines = connection.recv(_MAX_HEAD, socket.MSG_DONTWAIT).lower().split(b"\r\n")
        return opens_page(line.partition(b": ")[::2] for line in lines)
    return False


class _CountedSocket(socket.socket):
    def __init__(self, connection: socket.socket, on_close: Callable[[], None]) -> None:
        super().__init__(connection.family, connection.type, connection.proto, connection.detach())
        self._on_close = on_close

    def close(self) -> None:
        if self.fileno() >= 0:
            self._on_close()
        super().close()


def closing_reply(error: RotaError, as_page: bool) -> bytes:
    """Return a complete HTTP error reply, for a connection that is closed before a request is read from it."""
    if as_page:
        kind, body = PAGE_HEADERS["content-type"], error_page(error, may_reload=True)
    else:
        kind, body = "application/json", json.dumps({"error": error.code, "message": str(error)}).encode()
    head = f"HTTP/1.1 {error.http_status} {HTTPStatus(error.http_status).phrase}\r\nconnection: close\r\n"
    return f"{head}content-type: {kind}\r\ncontent-length: {len(body)}\r\n\r\n".encode() + body


def require_upgrade(request: Request) -> None:
    if TAKE_OVER not in request.scope:
        raise Refused("This route takes its connection over. Send `Connection: Upgrade` and `Upgrade: rota`.")


class Upgraded(Response):
    """A 101 reply, after which `converse` has the connection to itself."""

    def __init__(self, converse: Callable[[Stream], Awaitable[None]], status_code: int = 101) -> None:
        super().__init__(status_code=status_code)
        self._converse = converse

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        transport: asyncio.Transport = scope[TAKE_OVER]()
        if transport.is_closing():
            raise ClientDisconnect
        protocol = asyncio.StreamReaderProtocol(reader := asyncio.StreamReader(_LONGEST_LINE))
        transport.set_protocol(protocol)
        protocol.connection_made(transport)
        with closing(asyncio.StreamWriter(transport, protocol, reader, asyncio.get_running_loop())) as writer:
            writer.write(_SWITCHING_PROTOCOLS)
            try:
                await self._converse((reader, writer))
            except asyncio.CancelledError:
                transport.abort()  # a close would wait for a caller who does not read
                raise


class _TooSlow(BadInput):
    http_status = 408


class _Protocol(HttpToolsProtocol):
    """uvicorn's HTTP protocol, with limits on a head's size, on pipelining and on a request's time to arrive."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        connection = transport.get_extra_info("socket")
        self._origin = origin_of(connection)
        self._progress = self._head_size = 0
        self._next_check = self.loop.call_later(CHECK_INTERVAL, self._check_progress)
        if connection.family == socket.AF_UNIX:
            self.client = (UNIX_PEER, int(self._origin))
        else:  # or each body would wait 40 ms for its head to be acknowledged
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def connection_lost(self, exc: Exception | None) -> None:
        self._next_check.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._head_size += len(data)  # reset once the parser finds the head's end, or a body
        super().data_received(data)
        if self._head_size > _MAX_HEAD:
            self._close_with(TooLarge("The request's headers are larger than the limit of 64K."))

    def on_headers_complete(self) -> None:
        if len(self.pipeline) >= _MAX_PIPELINED:
            raise OverflowError  # the parser stops, and uvicorn closes the connection
        self._progress, self._head_size = _MIN_PROGRESS, 0
        self.scope[ORIGIN] = self._origin  # type: ignore[literal-required]
        self.scope[ABORT] = self.transport.abort  # type: ignore[literal-required]
        if _UPGRADE_HEADER in self.headers:
            self.scope[TAKE_OVER] = self._detach  # type: ignore[literal-required]
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_size = 0
        if not self.cycle.response_complete:  # the rest of one that was refused is only thrown away
            self._progress += len(body)
        super().on_body(body)

    def on_response_complete(self) -> None:
        self._progress = _MIN_PROGRESS
        super().on_response_complete()

    def _check_progress(self) -> None:
        """Close a connection that has sent too little since the last check, unless it is waiting for the server."""
        cycle = self.cycle
        reply_pending = cycle and not cycle.response_complete
        if reply_pending and (not cycle.more_body or cycle.waiting_for_100_continue or self.flow.read_paused):
            self._progress = _MIN_PROGRESS
        elif self._progress >= _MIN_PROGRESS:
            self._progress = 0
        else:
            return self._close_with(_TooSlow("The request was arriving too slowly. Send it again."))
        self._next_check = self.loop.call_later(CHECK_INTERVAL, self._check_progress)
        return None

    def _close_with(self, error: BadInput) -> None:
        if not self.transport.is_closing():
            if not (self.cycle and self.cycle.response_started and not self.cycle.response_complete):
                self.transport.write(closing_reply(error, opens_page(self.headers or ())))
            self.transport.close()

    def _unsupported_upgrade_warning(self) -> None:
        """Do not warn: uvicorn knows only upgrades to WebSocket, but Rota has its own."""

    def _detach(self) -> asyncio.Transport:
        self.cycle.disconnected = True  # so that no answer is expected
        self._next_check.cancel()
        self.connections.discard(self)
        self.flow.resume_reading()
        return self.transport


class HttpServer(uvicorn.Server):
    """A uvicorn server that runs until `stop` is set."""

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
        """Abort all connections, since log followers and long polls never end. They reconnect to the next server."""
        for server in self.servers:
            server.close()
        await asyncio.sleep(0.02)  # lets the answer to the call that asked for this go out
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await asyncio.sleep(0)
        for task in self.server_state.tasks:
            task.cancel()
        await asyncio.gather(*self.server_state.tasks, return_exceptions=True)
