"""Serves the application on sockets that are already listening."""

import asyncio
import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from rota.api.gate import ABORT, UNIX_PEER
from rota.api.listeners import last_words
from rota.api.upgrades import ASKED, TAKE_OVER
from rota.control.origins import ORIGIN, origin_of
from rota.model.errors import BadInput, TooLarge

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
