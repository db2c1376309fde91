"""Listens for clients' connections, accepts them, and sends the proxy's own redirects and errors.

The port is the same at each start, since services' URLs are handed out.
"""

import asyncio
import errno
import ipaddress
import json
import logging
import socket
import ssl
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from http import HTTPStatus
from pathlib import Path

import h11

from rota.engines.base import Background
from rota.model.errors import BadInput, RotaError, Unauthenticated, Unavailable
from rota.server.core.core import Core
from rota.server.features.services.addresses import Addresses
from rota.server.features.services.proxy.exchanges import BROKEN, ConnectionPool, Exchange, Peer
from rota.server.features.services.proxy.port_holder import PortHolder, take_held_sockets
from rota.server.features.services.proxy.requests import Authorizer, Redirect
from rota.server.http.error_pages import PAGE_HEADERS, error_page, opens_page
from rota.server.http.rate_limits import Origin, origin_of
from rota.server.people.sign_in.callers import Callers

log = logging.getLogger(__name__)

_IDLE_TIMEOUT = 75  # seconds for which a connection may bring no request
_LINGER = 2


class Proxy:
    def __init__(self, core: Core, holder: PortHolder | None = None) -> None:
        self._routes, self._holder = core[Addresses], holder
        self._authorizer, self._pool = Authorizer(core[Addresses], core[Callers]), ConnectionPool()
        self._connections = Background()
        self._revocation = core[Callers].revocation
        core[Addresses].on_change.append(self._revocation.recheck)

    @asynccontextmanager
    async def serving(self, listeners: Sequence[socket.socket], tls: ssl.SSLContext | None) -> AsyncIterator[None]:
        servers = [await asyncio.start_server(self._accept, sock=each, ssl=tls, backlog=1024) for each in listeners]
        self._routes.on_change.append(self._hold_port)
        self._hold_port()
        try:
            yield
        finally:
            for server in servers:
                server.close()
            await self._connections.close()
            self._routes.on_change.remove(self._hold_port)
            if self._holder and not self._routes:
                self._holder.release()

    def _hold_port(self) -> None:
        if self._holder and self._routes:
            try:
                self._holder.start()
            except OSError as error:
                log.warning("The proxy's port will not be kept while the server is down: %s", error)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._connections.start(self._serve(reader, writer))

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        client = Peer(h11.SERVER, reader, writer)
        try:
            with suppress(*BROKEN):
                # Nagle's algorithm would hold back each piece of a stream.
                writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                address = (writer.get_extra_info("peername") or ("",))[0]
                origin = origin_of(writer.get_extra_info("socket"))
                await self._answer(client, address, origin)
                while client.next_cycle():
                    await self._answer(client, address, origin)
                if client.http.their_state in (h11.SEND_BODY, h11.ERROR):
                    async with asyncio.timeout(_LINGER):  # a close with data unread would take the answer with it
                        while await reader.read(1 << 16):
                            pass
        except Exception:
            log.exception("The proxy failed")
        finally:
            client.close()

    async def _answer(self, client: Peer, address: str, origin: Origin) -> None:
        head = None
        try:
            async with asyncio.timeout(_IDLE_TIMEOUT):
                head = await client.receive()
            request = await self._authorizer.admit(head, address, origin)
            async with self._revocation.while_allowed(partial(self._authorizer.require_still_allowed, request)):
                await Exchange(client, head, request, self._pool).forward()
        except Redirect as redirect:
            await _respond(client, 302, {"location": redirect.location, "set-cookie": redirect.cookie}, b"")
        except h11.RemoteProtocolError:
            if head:
                raise
            await _refuse(client, BadInput("This is not a request of HTTP/1.1, or its headers are over 64K."), None)
        except RotaError as error:
            await _refuse(client, error, head)


async def _refuse(client: Peer, error: RotaError, head: h11.Request | None) -> None:
    """Send an error: as a page to a browser, and otherwise as JSON."""
    headers = {
        "content-type": "application/json",
        "www-authenticate": "Bearer" if isinstance(error, Unauthenticated) else "",
        "retry-after": "5" if isinstance(error, Unavailable) else "",
    }
    body = json.dumps({"error": error.code, "message": str(error)}).encode()
    if head and opens_page(head.headers):
        headers, body = headers | PAGE_HEADERS, error_page(error, may_reload=head.method == b"GET")
    await _respond(client, error.http_status, headers, b"" if head and head.method == b"HEAD" else body)


async def _respond(client: Peer, status: int, headers: dict[str, str], body: bytes) -> None:
    headers |= {"content-length": str(len(body)), "cache-control": "no-store", "connection": "close"}
    fields = [(name.encode(), value.encode("latin-1")) for name, value in headers.items() if value]
    head = h11.Response(status_code=status, headers=fields, reason=HTTPStatus(status).phrase)
    await client.send(head, h11.Data(body), h11.EndOfMessage())


_ANY_PORT = 0
_FRESH_TRIES = 10


def listen_at(home: Path, host: str, port: int, tls: bool) -> list[socket.socket]:
    """Listen at the address that config.toml gives."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not ipaddress.ip_address(address[0]).is_loopback and not tls:
            raise BadInput(f"config.toml: services.listen: {host} is not loopback, so it needs tls_certificate.")
        if host in ("localhost", "127.0.0.1"):
            return _inherited(home, "127.0.0.1", port) or _on_loopback(port)
        return _inherited(home, str(address[0]), port) or [socket.create_server(address, family=family)]
    except OSError as error:
        raise RotaError(
            f"Cannot listen on {host}:{port}: {error.strerror}. Change listen under [services] in config.toml."
        ) from None


def listen_anywhere(home: Path, api_port: int) -> list[socket.socket]:
    """Listen on loopback: on the last port used, or else next to the API's fixed port, or else on any free one."""
    record, wanted = home / "proxy.port", [api_port + 1] if api_port else []
    with suppress(OSError, ValueError):
        wanted.insert(0, int(record.read_text()))
    if kept := _inherited(home, "127.0.0.1", wanted[0] if wanted else 0):
        return kept
    for port in wanted + [_ANY_PORT] * _FRESH_TRIES:
        with suppress(OSError, OverflowError):
            listeners = _on_loopback(port)
            if port not in wanted[:1] and record.exists():
                log.warning("Another program has the proxy's last port, so services' URLs change")
            if port not in wanted[:1] or not record.exists():
                with suppress(OSError):  # a full disk must not keep the server from starting
                    record.write_text(str(listeners[0].getsockname()[1]))
            return listeners
    raise RotaError("No port on loopback is free for services. Set listen under [services] in config.toml.")


def _inherited(home: Path, host: str, port: int) -> list[socket.socket]:
    """Return the sockets that the last server left, if they are at this address. Any others are closed."""
    listeners = take_held_sockets(home)
    if listeners and listeners[0].getsockname()[:2] == (host, port):
        return listeners
    for listener in listeners:
        listener.close()
    return []


def _on_loopback(port: int) -> list[socket.socket]:
    """Listen on both 127.0.0.1 and ::1. `localhost` means either, and another listener would be sent the tokens."""
    first = socket.create_server(("127.0.0.1", port))
    try:
        return [first, socket.create_server(("::1", first.getsockname()[1]), family=socket.AF_INET6)]
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            return [first]  # the machine has no IPv6
        first.close()
        raise
