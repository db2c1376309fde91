"""A port that serves only those who know a secret. Neither side gives it away.

Who is at the other end of a socket, and how to listen for other machines.
"""

from __future__ import annotations

import os
import socket
import struct
from typing import Any, Callable, NamedTuple

from rota.node.channel import Caller, proof

_CREDENTIALS = struct.Struct("3i")


class Peer(NamedTuple):
    pid: int
    uid: int
    gid: int


def peer_of(connection: socket.socket) -> Peer:
    """The process at the other end of a Unix socket, as it was when it connected or began to listen."""
    return Peer(*_CREDENTIALS.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)))


def listen_everywhere(port: int) -> socket.socket:
    """On every address of the machine, of both families where it has IPv6."""
    dual = socket.has_dualstack_ipv6()
    return socket.create_server(("", port), family=socket.AF_INET6 if dual else socket.AF_INET, dualstack_ipv6=dual)


_MAX_STRANGERS = 64


class Challenges:
    def __init__(self, secret: str, put_off: Callable[[Caller], None]) -> None:
        """`put_off` is given the stranger who has waited longest, when there are too many."""
        self._secret, self._put_off = secret, put_off
        self._open: dict[Caller, str] = {}

    def __contains__(self, caller: Caller) -> bool:
        return caller in self._open

    def pose(self, caller: Caller) -> None:
        if len(self._open) >= _MAX_STRANGERS:
            oldest = next(iter(self._open))
            del self._open[oldest]
            self._put_off(oldest)
        caller.patience, self._open[caller] = 1024, os.urandom(16).hex()
        caller.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        caller.socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        caller.send({"challenge": self._open[caller]})

    def check(self, caller: Caller, answer: Any) -> str | None:
        """Gives this side's own proof, or else hangs up."""
        # Each challenge has one try, so the time that this takes tells nothing.
        expected = proof(self._secret, self._open.pop(caller))
        if answer == {"proof": expected} and self._secret:
            return proof(self._secret, expected)
        caller.send({"error": "That is not this job's secret"})
        caller.close()
        return None
