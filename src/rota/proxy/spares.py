"""Keeps connections to replicas open between requests."""

import asyncio

import h11

from rota.control.services.endpoints import Endpoint
from rota.proxy.peers import Peer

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
