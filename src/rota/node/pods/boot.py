"""A pod's first program. It is given as text, so it imports nothing of Rota's until it has been sent the zipapp."""

from __future__ import annotations

import os
import signal
import socket
import sys
import zlib
from contextlib import suppress

_EMPTY_HANDED = b"{}\n"
# The supervisor's slow imports, loaded while the server is on its way.
_NEEDED_LATER = ("base64", "ctypes", "dataclasses", "json", "traceback", "typing")


def main(port: str, zipapp: str, python: str, lease: str) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # a container's first process would ignore it
    listener = socket.create_server(("127.0.0.1", int(port)))
    with suppress(FileExistsError):
        os.symlink(sys.executable, python)
    for name in _NEEDED_LATER:
        __import__(name)
    connection = _receive(listener, zipapp)
    sys.path.append(zipapp)
    from rota.node.pods.agent import PodAgent

    PodAgent(listener, float(lease)).run(connection)


def _receive(listener: socket.socket, zipapp: str) -> socket.socket:
    """Returns the connection that brought it: a line with its size, and then that much, compressed."""
    while True:
        connection = listener.accept()[0]
        connection.settimeout(60)
        with suppress(ConnectionError, socket.timeout, ValueError, zlib.error), connection.makefile("rb") as incoming:
            connection.sendall(_EMPTY_HANDED)
            with open(zipapp, "wb") as file:
                file.write(zlib.decompress(incoming.read(int(incoming.readline()))))
            return connection
        connection.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
