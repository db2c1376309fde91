"""Gets the user's browser to a page: opens a link that holds a secret, and forwards a private local port."""

from __future__ import annotations

import errno
import os
import socket
import sys
import threading
import webbrowser
from contextlib import suppress
from html import escape
from pathlib import Path

from rota.cli.output import note
from rota.client.addresses import login_path
from rota.client.ssh_tunnel import End, join
from rota.model.errors import Refused, RotaError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from contextlib import AbstractContextManager


def open_in_browser(url: str) -> bool:
    """Open a URL in the user's browser. Return False if there is no browser."""
    if sys.platform != "linux":
        return webbrowser.open(url)
    if any(os.environ.get(name) for name in ("DISPLAY", "WAYLAND_DISPLAY")):
        with suppress(OSError):
            return webbrowser.open(_private_redirect(url))
    return False


def _private_redirect(url: str) -> str:
    """Write a private file that redirects to the URL, and return the file's URI.

    Every user of a Linux machine can read a browser's command line, so the secret must not be in it.
    """
    path = Path(login_path()).absolute().with_name("redirect.html")
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
        file.write(f'<!doctype html><meta http-equiv="refresh" content="0;url={escape(url)}">')
    return path.as_uri()


class LocalPort:
    """A listening port on this machine's loopback, which forwards only this user's connections."""

    def __init__(self, wanted: int | None, preferred: int) -> None:
        """Listen on `wanted`, or fail. If that is None, try `preferred` and then any free port."""
        try:
            self._listener = socket.create_server(("127.0.0.1", preferred if wanted is None else wanted))
        except OSError as error:
            if wanted is not None:
                why = "is in use" if error.errno == errno.EADDRINUSE else "is not yours to open"
                raise Refused(f"Port {wanted} of this machine {why}. Choose another, or leave that to Rota.") from None
            self._listener = socket.create_server(("127.0.0.1", 0))
        self.number: int = self._listener.getsockname()[1]
        self._last_error = ""

    def print_ssh_hint(self) -> None:
        """Tell someone who is logged in over ssh how to reach this port from their own machine."""
        words = os.environ.get("SSH_CONNECTION", "").split()  # client address and port, server address and port
        if len(words) > 2:
            import getpass

            forward = f"{self.number}:127.0.0.1:{self.number} {getpass.getuser()}@{words[2]}"
            note(f"To reach it from your own machine, also run this there: ssh -N -L {forward}")

    def serve(self, connect: Callable[[], AbstractContextManager[End]], check: Callable[[], object]) -> None:
        """Forward each connection to `connect()` until Ctrl-C.

        `check` is called every few seconds, and may raise to stop it.
        """
        self._listener.settimeout(5)
        with self._listener, suppress(KeyboardInterrupt):
            while True:
                try:
                    connection = self._listener.accept()[0]
                except TimeoutError:
                    check()
                else:
                    threading.Thread(target=self._forward, args=(connection, connect), daemon=True).start()

    def _forward(self, connection: socket.socket, connect: Callable[[], AbstractContextManager[End]]) -> None:
        with connection, suppress(OSError):
            try:
                if not _is_from_this_user(connection):
                    raise Refused("A connection from another user of this machine was turned away.")
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                with connect() as remote:
                    self._last_error = ""
                    join(End.of_socket(connection), remote).join()
            except RotaError as error:
                if self._last_error != str(error):
                    self._last_error = str(error)
                    note(self._last_error.partition("\n")[0])


def _is_from_this_user(connection: socket.socket) -> bool:
    """Return whether a loopback connection comes from this user or from root.

    Only Linux can tell, so elsewhere the answer is True. That includes WSL, where the browser is on the Windows side.
    """
    if sys.platform != "linux" or "microsoft" in os.uname().release.lower():
        return True
    ends = [
        f"{int.from_bytes(socket.inet_aton(host), sys.byteorder):08X}:{port:04X}"
        for host, port in (connection.getpeername(), connection.getsockname())
    ]
    for table in ("tcp", "tcp6"):
        with suppress(FileNotFoundError), open(f"/proc/net/{table}") as file:
            for fields in map(str.split, file):
                if fields[1].endswith(ends[0]) and fields[2].endswith(ends[1]):
                    # A socket that has been closed shows as root's, whoever had it.
                    return int(fields[7]) in (0, os.geteuid()) and (fields[7] != "0" or fields[9] != "0")
    return False
