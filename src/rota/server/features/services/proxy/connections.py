"""The proxy's HTTP/1.1 connections, and the pool that keeps those to replicas open between requests."""

import asyncio
from typing import Any

import h11

from rota.server.features.services.endpoints import Endpoint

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
