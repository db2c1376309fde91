"""Closes TCP ports that a version 2 cgroup listens on, to all but its own processes and their supervisor.

A packet keeps its priority across loopback, and only root can set a high one. So each cgroup has a stamp, which its
own packets get as their priority, and its listeners drop whatever lacks that. A mark would do as well, but firewalls
and routing rules act on marks. No socket outside the cgroup is touched, so naming another's port gains a user nothing.
"""

from __future__ import annotations

import os
import socket
from typing import Iterator, Sequence

from rota.supervisor import bpf
from rota.supervisor.bpf import CONTEXT, EXIT, LOAD_POINTER, LOAD_WORD, RESULT, SET, SKIP_IF, SKIP_UNLESS, instruction

EVERY = 0  # stands for all ports

_PRIORITY, _INTERFACE, _ITS_SOCKET = 32, 40, 168  # in struct __sk_buff
_PORT, _STATE = 44, 72  # in struct bpf_sock
_LOOPBACK, _LISTENING = 1, 10
_WORD, _SOCKET = 2, 3  # registers


def close(cgroup: str, ports: Sequence[int]) -> None:
    stamp = _stamp(cgroup)
    bpf.attach(cgroup, bpf.LEAVING, _stamping(stamp))
    bpf.attach(cgroup, bpf.ARRIVING, _dropping(stamp, ports))


def admit(cgroup: str, connection: socket.socket) -> None:
    """Before it connects."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_PRIORITY, _stamp(cgroup))


def _stamp(cgroup: str) -> int:
    high = 1 << 30
    return high | os.stat(cgroup).st_ino % high


def _stamping(stamp: int) -> Iterator[bytes]:
    yield instruction(SET, RESULT, value=1)
    yield instruction(LOAD_WORD, _WORD, source=CONTEXT, offset=_INTERFACE)
    yield from _done_unless(SKIP_IF, _WORD, _LOOPBACK)
    yield instruction(SET, _WORD, value=stamp)
    yield instruction(bpf.STORE_WORD, CONTEXT, source=_WORD, offset=_PRIORITY)
    yield instruction(EXIT)


def _dropping(stamp: int, ports: Sequence[int]) -> Iterator[bytes]:
    """A connection that has been made is left alone, since the reset that may end it has no stamp."""
    yield instruction(SET, RESULT, value=1)
    yield instruction(LOAD_WORD, _WORD, source=CONTEXT, offset=_PRIORITY)
    yield from _done_unless(SKIP_UNLESS, _WORD, stamp)
    yield instruction(LOAD_POINTER, _SOCKET, source=CONTEXT, offset=_ITS_SOCKET)
    yield from _done_unless(SKIP_UNLESS, _SOCKET, 0)
    yield instruction(LOAD_WORD, _WORD, source=_SOCKET, offset=_STATE)
    yield from _done_unless(SKIP_IF, _WORD, _LISTENING)
    yield instruction(LOAD_WORD, _WORD, source=_SOCKET, offset=_PORT)
    for port in ports:
        if port != EVERY:
            yield instruction(SKIP_UNLESS, _WORD, offset=1, value=port)
        yield instruction(SET, RESULT, value=0)
    yield instruction(EXIT)


def _done_unless(skip: int, register: int, value: int) -> Iterator[bytes]:
    yield instruction(skip, register, offset=1, value=value)
    yield instruction(EXIT)
