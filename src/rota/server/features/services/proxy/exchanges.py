"""Streams one request to a replica and its response back, and decides which headers pass and which are added.

HTTP/1.1 connections to replicas are kept open between requests, in a pool.
"""

import asyncio
import re
from collections.abc import Coroutine, Iterable
from typing import Any

import h11

from rota.model.errors import BadInput, RotaError
from rota.server.features.services.endpoints import CONNECT_ERRORS, Endpoint
from rota.server.features.services.proxy.requests import ProxyRequest

_CHUNK = 1 << 16

BROKEN = (OSError, EOFError, h11.ProtocolError)
# Shorter than any common server's, since a request that crosses with the server's close might not be safe to repeat.
_KEEP_ALIVE = 1.5


class Peer:
    """One end of an HTTP/1.1 connection. h11 enforces the protocol, so the two ends cannot disagree on a message."""

    def __init__(self, role: Any, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Wrap one HTTP connection.

        `role` is the proxy's role on this connection: `h11.SERVER` or `h11.CLIENT`.
        """
        self.http = h11.Connection(role, max_incomplete_event_size=_CHUNK)
        self._reader, self._writer = reader, writer

    async def receive(self) -> Any:
        """Return the next h11 event. Raise EOFError if the connection has closed."""
        while (event := self.http.next_event()) is h11.NEED_DATA:
            self.http.receive_data(await self._reader.read(_CHUNK))
        if isinstance(event, h11.ConnectionClosed):
            raise EOFError
        return event

    async def send(self, *events: Any) -> None:
        self._writer.write(b"".join(self.http.send(event) or b"" for event in events))
        await self._writer.drain()

    async def hung_up(self) -> bool:
        """Wait until the peer hangs up or sends more, and return whether it hung up. What it sent is kept for later."""
        try:
            self.http.receive_data(data := await self._reader.read(_CHUNK))
        except OSError:
            return True
        return not data

    def next_cycle(self) -> bool:
        """Prepare the connection for another request, and return whether it can have one."""
        if reusable := self.http.our_state is self.http.their_state is h11.DONE:
            self.http.start_next_cycle()
        return reusable

    @property
    def open(self) -> bool:
        return not (self._reader.at_eof() or self._writer.is_closing())

    async def copy_to(self, other: "Peer") -> None:
        """Copy all that this peer sends to the other, once the two have switched to another protocol."""
        other._writer.write(self.http.trailing_data[0])
        while data := await self._reader.read(_CHUNK):
            other._writer.write(data)
            await other._writer.drain()

    def close(self) -> None:
        self._writer.close()


class ConnectionPool:
    """Idle connections to replicas, kept for a moment for the next request."""

    def __init__(self) -> None:
        self._idle: dict[Endpoint, dict[Peer, asyncio.TimerHandle]] = {}

    async def take(self, endpoint: Endpoint) -> Peer:
        while idle := self._idle.get(endpoint):
            self._remove(endpoint, peer := next(reversed(idle)))
            if peer.open:
                return peer
            peer.close()
        return Peer(h11.CLIENT, *await endpoint.connect())

    def give_back(self, endpoint: Endpoint, peer: Peer) -> None:
        if peer.next_cycle() and peer.open:
            expiry = asyncio.get_running_loop().call_later(_KEEP_ALIVE, self._expire, endpoint, peer)
            self._idle.setdefault(endpoint, {})[peer] = expiry
        else:
            peer.close()

    def _expire(self, endpoint: Endpoint, peer: Peer) -> None:
        self._remove(endpoint, peer)
        peer.close()

    def _remove(self, endpoint: Endpoint, peer: Peer) -> None:
        self._idle[endpoint].pop(peer).cancel()
        if not self._idle[endpoint]:
            del self._idle[endpoint]


Headers = list[tuple[bytes, bytes]]

_HOP_BY_HOP = {b"connection", b"keep-alive", b"proxy-authorization", b"proxy-connection", b"te", b"trailer", b"upgrade"}
_SET_BY_PROXY = re.compile(rb"x[-_]forwarded[-_].*|forwarded|x[-_]real[-_]ip|expect|cookie|authorization")
_DOMAIN = re.compile(rb";\s*domain\s*=[^;]*", re.IGNORECASE)
# All services share the bare host name, so there a page gets no origin, and with it no cookies and no scripts.
_SANDBOX = (b"content-security-policy", b"sandbox")
_REPEATABLE = {b"GET", b"HEAD", b"OPTIONS", b"PUT", b"DELETE"}
# A request's body up to this size is buffered so that it can be sent again, and a response's so that it is never cut.
_MAX_BUFFERED = 1 << 16
_TRIES = 4
_TO_SEND = 75  # seconds that a client has to send a buffered body, or each _MIN_PROGRESS bytes of a longer one
_MIN_PROGRESS = 16 << 10


def for_replica(request: ProxyRequest, headers: Headers, token: str) -> Headers:
    """Return the headers to send to a replica.

    `token` is the replica's own, by which it can tell the proxy from a neighbour on its machine.
    """
    bearer = f"Bearer {token}" if token and not request.route.public else ""
    kept = [(name, value) for name, value in _end_to_end(headers) if not _SET_BY_PROXY.fullmatch(name)]
    added = {
        b"transfer-encoding": request.header(b"transfer-encoding"),
        b"authorization": request.authorization or bearer,
        b"cookie": request.cookies,
        b"x-forwarded-for": request.address,
        b"x-forwarded-host": request.header(b"host"),
        b"x-forwarded-proto": request.scheme,
        b"x-forwarded-prefix": request.prefix,
    }
    if request.header(b"upgrade").lower() == "websocket":
        added |= {b"connection": "Upgrade", b"upgrade": "websocket"}
    return kept + [(name, value.encode("latin-1")) for name, value in added.items() if value]


def for_client(request: ProxyRequest, headers: Headers) -> Headers:
    """Return the headers of a replica's response, as the client is to get them."""
    kept = [] if request.own_host else [_SANDBOX]
    for name, value in _end_to_end(headers):
        if name == b"location" and value.startswith(b"/") and not value.startswith(b"//"):
            kept.append((name, request.prefix.encode() + value))
        elif name != b"set-cookie":
            kept.append((name, value))
        elif request.own_host:
            kept.append((name, _DOMAIN.sub(b"", value)))  # with a domain, other services would be sent it
    return kept


def _end_to_end(headers: Headers) -> Iterable[tuple[bytes, bytes]]:
    """Drop the hop-by-hop headers. Chunked encoding is redone for each hop, and overrides a Content-Length."""
    chunked = any(name == b"transfer-encoding" for name, _ in headers)
    dropped = _HOP_BY_HOP | ({b"transfer-encoding", b"content-length"} if chunked else set())
    return ((name, value) for name, value in headers if name not in dropped)


class NoAnswer(RotaError):
    code = "no_answer"
    http_status = 502


class TooSlow(BadInput):
    http_status = 408


class Exchange:
    """One request and its response."""

    def __init__(self, client: Peer, head: h11.Request, request: ProxyRequest, pool: ConnectionPool) -> None:
        self._client, self._request, self._pool = client, request, pool
        self._head = head
        self._body: list[Any] | None = None  # the whole body, if it is short enough to buffer

    async def forward(self) -> None:
        """Send the request to a replica and the response back. Try another replica where that is safe."""
        client, request = self._client, self._request
        if client.http.they_are_waiting_for_100_continue:
            await client.send(h11.InformationalResponse(status_code=100, headers=[]))
        if not request.header(b"transfer-encoding") and int(request.header(b"content-length") or 0) <= _MAX_BUFFERED:
            async with asyncio.timeout(_TO_SEND):
                self._body = await _read_body(client)
        repeatable = self._body is not None and self._head.method in _REPEATABLE
        failed: list[Endpoint] = []
        while len(failed) < _TRIES:
            async with request.route.endpoints.one(failed) as endpoint:
                failed.append(endpoint)
                try:
                    replica = await self._pool.take(endpoint)
                except CONNECT_ERRORS:
                    endpoint.request_check()
                    continue
                try:
                    return await _first_of(self._upload(replica, endpoint.token), self._download(replica, repeatable))
                except BROKEN:
                    if client.http.our_state is not h11.SEND_RESPONSE or client.http.their_state is h11.ERROR:
                        raise
                    endpoint.request_check()
                    if not repeatable:
                        raise NoAnswer("The replica went away before it answered. It may have acted.") from None
                finally:
                    self._pool.give_back(endpoint, replica)
        raise NoAnswer(request.route.unanswered)

    async def _upload(self, replica: Peer, token: str) -> None:
        """Send the request. Return only if the client leaves, so that the replica can stop working for nobody."""
        sent = for_replica(self._request, list(self._head.headers), token)
        head = h11.Request(method=self._head.method, target=self._request.target.encode("latin-1"), headers=sent)
        taking = await _try_send(replica, head, *self._body or ())
        loop, received, time_left = asyncio.get_running_loop(), 0, float(_TO_SEND)
        while taking and self._client.http.their_state is h11.SEND_BODY:
            began = loop.time()  # the time that the replica takes does not count against the client
            try:
                async with asyncio.timeout(time_left):
                    event = await self._client.receive()
            except TimeoutError:
                raise TooSlow("The request was arriving too slowly. Send it again.") from None
            received += len(event.data) if isinstance(event, h11.Data) else 0
            if received >= _MIN_PROGRESS:
                received, time_left = 0, _TO_SEND
            else:
                time_left -= loop.time() - began
            taking = await _try_send(replica, event)
        if not (taking and not self._request.header(b"upgrade") and await self._client.hung_up()):
            await asyncio.Future()

    async def _download(self, replica: Peer, repeatable: bool) -> None:
        """Send the replica's response to the client."""
        head = await replica.receive()
        while head.status_code < 200 and head.status_code != 101:
            head = await replica.receive()
        passed = for_client(self._request, list(head.headers))
        if head.status_code == 101:
            passed += [(b"connection", b"Upgrade"), (b"upgrade", b"websocket")]
            await self._client.send(h11.InformationalResponse(status_code=101, headers=passed, reason=head.reason))
            return await _first_of(replica.copy_to(self._client), self._client.copy_to(replica))
        short = any(name == b"content-length" and int(value) <= _MAX_BUFFERED for name, value in passed)
        body = await _read_body(replica) if short and repeatable else []
        await self._client.send(h11.Response(status_code=head.status_code, headers=passed, reason=head.reason), *body)
        while self._client.http.our_state is h11.SEND_BODY:
            event = await replica.receive()
            await self._client.send(event if isinstance(event, h11.Data) else h11.EndOfMessage())
        return None


async def _read_body(peer: Peer) -> list[Any]:
    pieces = []
    while isinstance(event := await peer.receive(), h11.Data):
        pieces.append(event)
    return [*pieces, h11.EndOfMessage()]


async def _try_send(replica: Peer, *events: Any) -> bool:
    """Send events, and return whether the replica took them. One that stops reading may have answered, to refuse."""
    try:
        await replica.send(*events)
    except BROKEN:
        return False
    return True


async def _first_of(*coroutines: Coroutine[None, None, None]) -> None:
    """Run coroutines until the first ends, and cancel the rest."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    done.pop().result()
