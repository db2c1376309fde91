"""Where a connection comes from: a Unix user of this machine, or else an address."""

import socket
import struct
from contextlib import suppress

Origin = int | str  # a uid, or an address

ORIGIN = "rota.origin"  # in a request's scope

_CREDENTIALS = struct.Struct("iII")
# Linux's sock_diag(7): the question about one TCP socket, and the part of the answer that has its uid and inode.
_NETLINK_SOCK_DIAG, _BY_FAMILY, _REQUEST, _ANY = 4, 20, 1, 0xFFFFFFFF
_QUESTION, _ENDS = struct.Struct("=IHH8xBB2xI36s4xII"), struct.Struct("!HH16s16s")
_ANSWER = struct.Struct("=4xH74xII")


def origin_of(connection: socket.socket) -> Origin:
    """Everyone on this machine, or tunnelled to it, has one address. So there the other end's owner counts."""
    if connection.family == socket.AF_UNIX:
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        return int(_CREDENTIALS.unpack(credentials)[1])
    address = ""
    with suppress(OSError, struct.error):
        theirs, ours = connection.getpeername(), connection.getsockname()
        address = str(theirs[0])
        if address == ours[0] or address.startswith("127."):
            hosts = (socket.inet_pton(connection.family, end[0]) for end in (theirs, ours))
            kind, uid, inode = _ask_kernel(connection.family, _ENDS.pack(theirs[1], ours[1], *hosts))
            if kind == _BY_FAMILY and inode:  # one that has been closed has no owner
                return uid
    return address


def _ask_kernel(family: int, ends: bytes) -> tuple[int, ...]:
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(
            _QUESTION.pack(_QUESTION.size, _BY_FAMILY, _REQUEST, family, socket.IPPROTO_TCP, _ANY, ends, _ANY, _ANY)
        )
        return _ANSWER.unpack_from(kernel.recv(4096))
