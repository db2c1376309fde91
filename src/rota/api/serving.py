"""Serves the application on sockets that are already listening."""

import asyncio
import socket
import ssl
import struct
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from rota.api.gate import UNIX_PEER
from rota.api.upgrades import ASKED, TAKE_OVER

_CREDENTIALS = struct.Struct("iII")


class _Protocol(HttpToolsProtocol):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        connection = transport.get_extra_info("socket")
        if connection.family == socket.AF_UNIX:
            credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            self.client = (UNIX_PEER, _CREDENTIALS.unpack(credentials)[1])
        else:  # or each body would wait 40 ms for its head to be acknowledged
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def on_headers_complete(self) -> None:
        if ASKED in self.headers:
            self.scope[TAKE_OVER] = self._give_up  # type: ignore[literal-required]
        super().on_headers_complete()

    def _unsupported_upgrade_warning(self) -> None:
        """uvicorn knows of no upgrade but to a WebSocket."""

    def _give_up(self) -> asyncio.Transport:
        self.cycle.disconnected = True  # so that no answer is expected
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
            log_level="warning",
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
