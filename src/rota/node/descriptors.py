"""Passes descriptors between processes, and keeps a fork from holding the supervisor's."""

from __future__ import annotations

import os
import socket
import struct
from contextlib import suppress

_FD = struct.Struct("i")


def send(connection: socket.socket, message: bytes, *fds: int) -> None:
    connection.sendmsg([message], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, b"".join(map(_FD.pack, fds)))])


def receive(connection: socket.socket, size: int) -> tuple[bytes, int | None]:
    message, attached, _, _ = connection.recvmsg(size, socket.CMSG_SPACE(_FD.size), socket.MSG_CMSG_CLOEXEC)
    return message, _FD.unpack(attached[0][2])[0] if attached and attached[0][2] else None


def receive_all(connection: socket.socket, most: int) -> list[int]:
    """Return the descriptors of one message, without waiting for it."""
    attached = connection.recvmsg(1, socket.CMSG_SPACE(most * _FD.size), socket.MSG_CMSG_CLOEXEC | socket.MSG_DONTWAIT)[
        1
    ]
    return [fd for _, _, data in attached for (fd,) in _FD.iter_unpack(data)]


def close_all_but(*kept: int) -> None:
    """Close every descriptor except `kept` and the standard streams."""
    for fd in {*map(int, os.listdir("/proc/self/fd"))} - {0, 1, 2, *kept}:
        with suppress(OSError):  # that of the listing itself
            os.close(fd)
