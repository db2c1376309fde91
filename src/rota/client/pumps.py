"""Copies bytes between sockets and pipes. With threads, since Windows cannot wait on both kinds together."""

from __future__ import annotations

import os
import socket
import threading
from contextlib import suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

CHUNK = 1 << 18


class End:
    """`read` gives nothing at the end, and `finish` says that nothing more will be written."""

    def __init__(
        self, read: Callable[[int], bytes], write: Callable[[bytes], object], finish: Callable[[], None]
    ) -> None:
        self.read, self.write, self.finish = read, write, finish

    @classmethod
    def of_socket(cls, connection: socket.socket, read: Callable[[int], bytes] | None = None) -> End:
        """`read` is that of a buffer in front of it."""
        how = socket.SHUT_WR if type(connection) is socket.socket else socket.SHUT_RDWR  # TLS has no half close
        return cls(read or connection.recv, connection.sendall, lambda: socket.socket.shutdown(connection, how))

    @classmethod
    def of_stdio(cls) -> End:
        return cls(lambda most: os.read(0, most), lambda data: write_all(1, data), lambda: None)


def write_all(fd: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(fd, data) :]
        except BlockingIOError:  # another program that shares it has made it non-blocking
            import select

            select.select([], [fd], [])


def join(near: End, far: End) -> threading.Thread:
    """Returns when `far` has ended, with the thread that may still be copying from `near`."""
    thread = threading.Thread(target=_copy, args=(near, far), daemon=True)
    thread.start()
    _copy(far, near)
    return thread


def _copy(source: End, sink: End) -> None:
    with suppress(OSError, ValueError):
        while data := source.read(CHUNK):
            sink.write(data)
    with suppress(OSError):
        sink.finish()
