"""Passes descriptors between processes, and keeps a fork from holding the supervisor's."""

from __future__ import annotations

import os
import socket
import struct
from contextlib import suppress

_FD = struct.Struct("i")


def send(line: socket.socket, message: bytes, fd: int) -> None:
    line.sendmsg([message], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, _FD.pack(fd))])


def receive(line: socket.socket, size: int) -> tuple[bytes, int | None]:
    message, attached, _, _ = line.recvmsg(size, socket.CMSG_SPACE(_FD.size), socket.MSG_CMSG_CLOEXEC)
    return message, _FD.unpack(attached[0][2])[0] if attached and attached[0][2] else None


def close_all_but(*kept: int) -> None:
    """The standard streams are kept too."""
    for fd in {*map(int, os.listdir("/proc/self/fd"))} - {0, 1, 2, *kept}:
        with suppress(OSError):  # that of the listing itself
            os.close(fd)
