"""A pod's first program, which receives the zipapp and starts the pod agent.

It is run as source text, so it imports nothing from Rota until it has the zipapp.
"""

from __future__ import annotations

import os
import signal
import socket
import sys
import zlib
from contextlib import suppress

_NO_ZIPAPP_YET = b"{}\n"  # the greeting that asks the server for it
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
    """Receive the zipapp, and return the connection that brought it.

    It comes compressed, after a line with its size.
    """
    while True:
        connection = listener.accept()[0]
        connection.settimeout(60)
        with suppress(ConnectionError, socket.timeout, ValueError, zlib.error), connection.makefile("rb") as incoming:
            connection.sendall(_NO_ZIPAPP_YET)
            with open(zipapp, "wb") as file:
                file.write(zlib.decompress(incoming.read(int(incoming.readline()))))
            return connection
        connection.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
