"""Carries one request to a replica and its answer back, each as it comes.

Which headers pass through the proxy, and which it adds.
"""

import asyncio
import re
from collections.abc import Coroutine, Iterable
from typing import Any

import h11

from rota.model.errors import BadInput, RotaError
from rota.server.features.services.endpoints import NO_WAY_IN, Endpoint
from rota.server.features.services.proxy.connections import BROKEN, Peer, Spares
from rota.server.features.services.proxy.requests import ProxyRequest

Headers = list[tuple[bytes, bytes]]

_OF_ONE_HOP = {b"connection", b"keep-alive", b"proxy-authorization", b"proxy-connection", b"te", b"trailer", b"upgrade"}
_CLAIMED = re.compile(rb"x[-_]forwarded[-_].*|forwarded|x[-_]real[-_]ip|expect|cookie|authorization")
_DOMAIN = re.compile(rb";\s*domain\s*=[^;]*", re.IGNORECASE)
# All services share the bare host name, so there a page gets no origin, and with it no cookies and no scripts.
_SANDBOX = (b"content-security-policy", b"sandbox")


def for_replica(visit: ProxyRequest, headers: Headers, token: str) -> Headers:
    """`token` is the replica's, by which it can tell the proxy from a neighbour on its machine."""
    vouched = f"Bearer {token}" if token and not visit.route.public else ""
    kept = [(name, value) for name, value in _end_to_end(headers) if not _CLAIMED.fullmatch(name)]
    added = {
        b"transfer-encoding": visit.header(b"transfer-encoding"),
        b"authorization": visit.authorization or vouched,
        b"cookie": visit.cookies,
        b"x-forwarded-for": visit.address,
        b"x-forwarded-host": visit.header(b"host"),
        b"x-forwarded-proto": visit.scheme,
        b"x-forwarded-prefix": visit.prefix,
    }
    if visit.header(b"upgrade").lower() == "websocket":
        added |= {b"connection": "Upgrade", b"upgrade": "websocket"}
    return kept + [(name, value.encode("latin-1")) for name, value in added.items() if value]


def for_visitor(visit: ProxyRequest, headers: Headers) -> Headers:
    kept = [] if visit.own_host else [_SANDBOX]
    for name, value in _end_to_end(headers):
        if name == b"location" and value.startswith(b"/") and not value.startswith(b"//"):
            kept.append((name, visit.prefix.encode() + value))
        elif name != b"set-cookie":
            kept.append((name, value))
        elif visit.own_host:
            kept.append((name, _DOMAIN.sub(b"", value)))  # with a domain, other services would be sent it
    return kept


def _end_to_end(headers: Headers) -> Iterable[tuple[bytes, bytes]]:
    """Chunks are made anew for each hop, and overrule a length."""
    chunked = any(name == b"transfer-encoding" for name, _ in headers)
    dropped = _OF_ONE_HOP | ({b"transfer-encoding", b"content-length"} if chunked else set())
    return ((name, value) for name, value in headers if name not in dropped)


_REPEATABLE = {b"GET", b"HEAD", b"OPTIONS", b"PUT", b"DELETE"}
_MOST_KEPT = 1 << 16  # of a body, so that it can be sent again; of an answer, so that half of one is never sent
_TRIES = 4
_TO_SEND = 75  # seconds, for such a body, or for each 16K of a longer one
_LEAST = 16 << 10


class NoAnswer(RotaError):
    code = "no_answer"
    http_status = 502


class TooSlow(BadInput):
    http_status = 408


class Exchange:
    def __init__(self, visitor: Peer, request: h11.Request, visit: ProxyRequest, spares: Spares) -> None:
        self._visitor, self._visit, self._spares = visitor, visit, spares
        self._request = request
        self._body: list[Any] | None = None  # where it is short, all of it

    async def carry_out(self) -> None:
        visitor, visit = self._visitor, self._visit
        if visitor.http.they_are_waiting_for_100_continue:
            await visitor.send(h11.InformationalResponse(status_code=100, headers=[]))
        if not visit.header(b"transfer-encoding") and int(visit.header(b"content-length") or 0) <= _MOST_KEPT:
            async with asyncio.timeout(_TO_SEND):
                self._body = await _whole(visitor)
        repeatable = self._body is not None and self._request.method in _REPEATABLE
        failed: list[Endpoint] = []
        while len(failed) < _TRIES:
            async with visit.route.endpoints.one(failed) as endpoint:
                failed.append(endpoint)
                try:
                    replica = await self._spares.take(endpoint)
                except NO_WAY_IN:
                    endpoint.doubt()
                    continue
                try:
                    return await _first_of(self._upload(replica, endpoint.token), self._download(replica, repeatable))
                except BROKEN:
                    if visitor.http.our_state is not h11.SEND_RESPONSE or visitor.http.their_state is h11.ERROR:
                        raise
                    endpoint.doubt()
                    if not repeatable:
                        raise NoAnswer("The replica went away before it answered. It may have acted.") from None
                finally:
                    self._spares.give_back(endpoint, replica)
        raise NoAnswer("No replica answered. `rota service list` says how they are.")

    async def _upload(self, replica: Peer, token: str) -> None:
        """Returns only if the visitor leaves, so that the replica can stop working for nobody."""
        sent = for_replica(self._visit, list(self._request.headers), token)
        head = h11.Request(method=self._request.method, target=self._visit.target.encode("latin-1"), headers=sent)
        taking = await _offer(replica, head, *self._body or ())
        loop, received, patience = asyncio.get_running_loop(), 0, float(_TO_SEND)
        while taking and self._visitor.http.their_state is h11.SEND_BODY:
            began = loop.time()  # the time that the replica takes does not count against the visitor
            try:
                async with asyncio.timeout(patience):
                    event = await self._visitor.receive()
            except TimeoutError:
                raise TooSlow("The request was arriving too slowly. Send it again.") from None
            received += len(event.data) if isinstance(event, h11.Data) else 0
            received, patience = (0, _TO_SEND) if received >= _LEAST else (received, patience - (loop.time() - began))
            taking = await _offer(replica, event)
        if not (taking and not self._visit.header(b"upgrade") and await self._visitor.hung_up()):
            await asyncio.Future()

    async def _download(self, replica: Peer, repeatable: bool) -> None:
        head = await replica.receive()
        while head.status_code < 200 and head.status_code != 101:
            head = await replica.receive()
        passed = for_visitor(self._visit, list(head.headers))
        if head.status_code == 101:
            passed += [(b"connection", b"Upgrade"), (b"upgrade", b"websocket")]
            await self._visitor.send(h11.InformationalResponse(status_code=101, headers=passed, reason=head.reason))
            return await _first_of(replica.pour_into(self._visitor), self._visitor.pour_into(replica))
        short = any(name == b"content-length" and int(value) <= _MOST_KEPT for name, value in passed)
        body = await _whole(replica) if short and repeatable else []
        await self._visitor.send(h11.Response(status_code=head.status_code, headers=passed, reason=head.reason), *body)
        while self._visitor.http.our_state is h11.SEND_BODY:
            event = await replica.receive()
            await self._visitor.send(event if isinstance(event, h11.Data) else h11.EndOfMessage())
        return None


async def _whole(peer: Peer) -> list[Any]:
    pieces = []
    while isinstance(event := await peer.receive(), h11.Data):
        pieces.append(event)
    return [*pieces, h11.EndOfMessage()]


async def _offer(replica: Peer, *events: Any) -> bool:
    """One that stops reading may still have answered, to refuse."""
    try:
        await replica.send(*events)
    except BROKEN:
        return False
    return True


async def _first_of(*works: Coroutine[None, None, None]) -> None:
    tasks = [asyncio.create_task(work) for work in works]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    done.pop().result()
