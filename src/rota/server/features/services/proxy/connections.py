"""One end of an HTTP/1.1 connection. h11 keeps the protocol's rules, so the two ends cannot disagree on a message.

Keeps connections to replicas open between requests.
"""

import asyncio
from typing import Any

import h11

from rota.server.features.services.endpoints import Endpoint

_PIECE = 1 << 16

BROKEN = (OSError, EOFError, h11.ProtocolError)


class Peer:
    def __init__(self, role: Any, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """`role` is what the proxy is to it: `h11.SERVER` or `h11.CLIENT`."""
        self.http = h11.Connection(role, max_incomplete_event_size=_PIECE)
        self._reader, self._writer = reader, writer

    async def receive(self) -> Any:
        """The next event. Raises EOFError where there will be none."""
        while (event := self.http.next_event()) is h11.NEED_DATA:
            self.http.receive_data(await self._reader.read(_PIECE))
        if isinstance(event, h11.ConnectionClosed):
            raise EOFError
        return event

    async def send(self, *events: Any) -> None:
        self._writer.write(b"".join(self.http.send(event) or b"" for event in events))
        await self._writer.drain()

    async def hung_up(self) -> bool:
        """Waits until it does, or until it sends something more, which is kept for later."""
        try:
            self.http.receive_data(data := await self._reader.read(_PIECE))
        except OSError:
            return True
        return not data

    def start_over(self) -> bool:
        """Readies it for another exchange, if it can have one."""
        if reusable := self.http.our_state is self.http.their_state is h11.DONE:
            self.http.start_next_cycle()
        return reusable

    @property
    def open(self) -> bool:
        return not (self._reader.at_eof() or self._writer.is_closing())

    async def pour_into(self, other: "Peer") -> None:
        """All that it sends from now on, once the two have switched to another protocol."""
        other._writer.write(self.http.trailing_data[0])
        while data := await self._reader.read(_PIECE):
            other._writer.write(data)
            await other._writer.drain()

    def close(self) -> None:
        self._writer.close()


# Less than any common server waits, since a request that crosses with its close might not be safe to send again.
_KEPT_FOR = 1.5


class Spares:
    def __init__(self) -> None:
        self._kept: dict[Endpoint, dict[Peer, asyncio.TimerHandle]] = {}

    async def take(self, endpoint: Endpoint) -> Peer:
        while kept := self._kept.get(endpoint):
            self._remove(endpoint, peer := next(reversed(kept)))
            if peer.open:
                return peer
            peer.close()
        return Peer(h11.CLIENT, *await endpoint.connect())

    def give_back(self, endpoint: Endpoint, peer: Peer) -> None:
        if peer.start_over() and peer.open:
            expiry = asyncio.get_running_loop().call_later(_KEPT_FOR, self._expire, endpoint, peer)
            self._kept.setdefault(endpoint, {})[peer] = expiry
        else:
            peer.close()

    def _expire(self, endpoint: Endpoint, peer: Peer) -> None:
        self._remove(endpoint, peer)
        peer.close()

    def _remove(self, endpoint: Endpoint, peer: Peer) -> None:
        self._kept[endpoint].pop(peer).cancel()
        if not self._kept[endpoint]:
            del self._kept[endpoint]
