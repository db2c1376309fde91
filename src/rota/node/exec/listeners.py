"""Finds where an attempt's own processes listen. On a shared loopback, anyone could have taken a port."""

from __future__ import annotations

import os
import socket
import struct
from contextlib import suppress
from itertools import islice
from typing import Callable, Iterable, Iterator, NamedTuple

_LISTEN = "0A"
# The address that reaches a listener, where that is not the one that it is bound to.
_BY_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class Listener(NamedTuple):
    family: socket.AddressFamily
    host: str
    descriptor: str  # its link in /proc
    target: str  # of that link

    @property
    def is_open(self) -> bool:
        """Whether the process still has the socket. While it does, nobody else can have its address."""
        return _link(self.descriptor) == self.target


def on_port(port: int, pids: Callable[[], Iterable[int]]) -> Listener | None:
    """Return the socket with which one of those processes listens on a TCP port, if any does."""
    for family, host, target in _listening(port):
        for pid in pids():
            with suppress(OSError):
                for descriptor in (f"/proc/{pid}/fd/{name}" for name in os.listdir(f"/proc/{pid}/fd")):
                    if _link(descriptor) == target:
                        return Listener(family, host, descriptor, target)
    return None


def _listening(port: int) -> Iterator[tuple[socket.AddressFamily, str, str]]:
    """Yield the family, host and /proc link text of each socket that listens on a port.

    Listeners come first in the kernel's tables. The buffer is small, since reading the rest takes milliseconds.
    """
    for table, family in (("tcp", socket.AF_INET), ("tcp6", socket.AF_INET6)):
        with suppress(FileNotFoundError), open(f"/proc/net/{table}", "rb", buffering=128) as file:
            for fields in (line.decode().split() for line in islice(file, 1, None)):
                words, _, number = fields[1].partition(":")
                if fields[3] == _LISTEN and int(number, 16) == port:
                    packed = b"".join(struct.pack("I", int(words[at : at + 8], 16)) for at in range(0, len(words), 8))
                    if _is_here(family, host := socket.inet_ntop(family, packed)):
                        yield family, _BY_LOOPBACK.get(host, host), f"socket:[{fields[9]}]"


def _is_here(family: socket.AddressFamily, host: str) -> bool:
    """Return whether an address is this machine's.

    With IP_FREEBIND anyone can listen on another machine's address, which root would then connect to for them.
    """
    with suppress(OSError), socket.socket(family) as probe:
        probe.bind((host, 0))
        return True
    return False


def _link(path: str) -> str:
    try:
        return os.readlink(path)
    except OSError:
        return ""
