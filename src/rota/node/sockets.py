"""Helpers for sockets: the peer's identity, listening for other machines, and authentication by a shared secret."""

from __future__ import annotations

import os
import socket
import struct
from typing import Any, Callable, NamedTuple

from rota.node.channel import Caller, proof

_CREDENTIALS = struct.Struct("iII")
_MAX_UNAUTHENTICATED = 64


class Peer(NamedTuple):
    pid: int
    uid: int
    gid: int


def peer_of(connection: socket.socket) -> Peer:
    """Return the process at the other end of a Unix socket, as it was when it connected or began to listen."""
    return Peer(*_CREDENTIALS.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)))


def listen_everywhere(port: int) -> socket.socket:
    """Listen on every address of the machine, of both families where it has IPv6."""
    dual = socket.has_dualstack_ipv6()
    return socket.create_server(("", port), family=socket.AF_INET6 if dual else socket.AF_INET, dualstack_ipv6=dual)


class Challenges:
    """Authenticates a port's callers by challenge and response, so that neither side reveals the secret."""

    def __init__(self, secret: str, evict: Callable[[Caller], None]) -> None:
        """Start with no caller waiting.

        `evict` is given the caller that has waited longest, when too many have yet to answer.
        """
        self._secret, self._evict = secret, evict
        self._open: dict[Caller, str] = {}

    def __contains__(self, caller: Caller) -> bool:
        return caller in self._open

    def send(self, caller: Caller) -> None:
        """Send a new caller its challenge."""
        if len(self._open) >= _MAX_UNAUTHENTICATED:
            oldest = next(iter(self._open))
            del self._open[oldest]
            self._evict(oldest)
        caller.max_buffered, self._open[caller] = 1024, os.urandom(16).hex()
        caller.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        caller.socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        caller.send({"challenge": self._open[caller]})

    def check(self, caller: Caller, answer: Any) -> str | None:
        """Check a caller's answer. Return this side's own proof if it is right, or else hang up and return None."""
        # Each challenge has one try, so the time that this takes tells nothing.
        expected = proof(self._secret, self._open.pop(caller))
        if answer == {"proof": expected} and self._secret:
            return proof(self._secret, expected)
        caller.send({"error": "That is not this job's secret"})
        caller.close()
        return None
