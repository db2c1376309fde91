"""Keeps the proxy's port while a shared server is down.

Programs go on sending tokens to a service's URL, so another user must not be able to listen there. A small process
shares the listening sockets, hangs up on clients once the server has gone, and hands the sockets to the next server.
"""

import os
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

_SOCKET = "proxy.holder"
_TIMEOUT = 10

# Its input ends when the server does. A byte there tells it that the port need not be kept.
_PROGRAM = """
import os, select, socket, sys
path, *numbers = sys.argv[1:]
control, *listeners = [socket.socket(fileno=int(number)) for number in numbers]
if not os.read(0, 1):
    while os.path.exists(path):
        for ready in select.select([control, *listeners], [], [], 1)[0]:
            try:
                with ready.accept()[0] as caller:
                    if ready is control:
                        socket.send_fds(caller, [b"."], [each.fileno() for each in listeners])
                        sys.exit()
            except OSError:
                pass
"""


class PortHolder:
    def __init__(self, home: Path, listeners: Sequence[socket.socket]) -> None:
        self._home, self._listeners = home, listeners
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        """Start the process, unless it has been started."""
        if self._process:
            return
        path = self._home / _SOCKET
        path.unlink(missing_ok=True)
        with socket.socket(socket.AF_UNIX) as control, _short_path(self._home) as address:
            control.bind(address)
            path.chmod(0o600)
            control.listen()
            numbers = [each.fileno() for each in (control, *self._listeners)]
            self._process = subprocess.Popen(
                [sys.executable, "-ISc", _PROGRAM, path, *map(str, numbers)],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                pass_fds=numbers,
                start_new_session=True,
            )

    def release(self) -> None:
        """End the process, so that the port is free once the server has stopped."""
        if self._process:
            self._process.communicate(b".")
            (self._home / _SOCKET).unlink(missing_ok=True)


def take_held_sockets(home: Path) -> list[socket.socket]:
    """Return the listening sockets that an earlier server left with a holder, if it left any."""
    with suppress(OSError), socket.socket(socket.AF_UNIX) as holder, _short_path(home) as address:
        holder.settimeout(_TIMEOUT)
        holder.connect(address)
        listeners = [socket.socket(fileno=number) for number in socket.recv_fds(holder, 1, 2)[1]]
        for listener in listeners:
            listener.set_inheritable(False)
        return listeners
    return []


@contextmanager
def _short_path(home: Path) -> Iterator[str]:
    """Give a path of the holder's socket that fits in a socket's address, however long the home's is."""
    folder = os.open(home, os.O_PATH)
    try:
        yield f"/proc/self/fd/{folder}/{_SOCKET}"
    finally:
        os.close(folder)
