"""A port on this machine's loopback that leads somewhere else, for its own user alone.

Opens a link that holds a secret.
"""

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


def open_in_browser(url: str) -> bool:
    """False where there is none to open."""
    if sys.platform != "linux":
        return webbrowser.open(url)
    if any(os.environ.get(name) for name in ("DISPLAY", "WAYLAND_DISPLAY")):
        with suppress(OSError):
            return webbrowser.open(_private_redirect(url))
    return False


def _private_redirect(url: str) -> str:
    """Every user of a Linux machine can read a browser's command line, so that names only a file."""
    path = Path(login_path()).absolute().with_name("redirect.html")
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
        file.write(f'<!doctype html><meta http-equiv="refresh" content="0;url={escape(url)}">')
    return path.as_uri()


TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from contextlib import AbstractContextManager


class LocalPort:
    def __init__(self, wanted: int | None, preferred: int) -> None:
        """Unless one is `wanted`, any will do when `preferred` is taken."""
        try:
            self._listener = socket.create_server(("127.0.0.1", preferred if wanted is None else wanted))
        except OSError as error:
            if wanted is not None:
                why = "is in use" if error.errno == errno.EADDRINUSE else "is not yours to open"
                raise Refused(f"Port {wanted} of this machine {why}. Choose another, or leave that to Rota.") from None
            self._listener = socket.create_server(("127.0.0.1", 0))
        self.number: int = self._listener.getsockname()[1]
        self._told = ""

    def tell_way_from_afar(self) -> None:
        """For someone who has logged in to this machine, and has their browser on another."""
        if words := os.environ.get("SSH_CONNECTION", "").split()[2:3]:
            import getpass

            forward = f"{self.number}:127.0.0.1:{self.number} {getpass.getuser()}@{words[0]}"
            note(f"To reach it from your own machine, also run this there: ssh -N -L {forward}")

    def serve(self, reach: Callable[[], AbstractContextManager[End]], check: Callable[[], object]) -> None:
        """Until Ctrl-C, or until `check` raises. That is called every few seconds."""
        self._listener.settimeout(5)
        with self._listener, suppress(KeyboardInterrupt):
            while True:
                try:
                    connection = self._listener.accept()[0]
                except TimeoutError:
                    check()
                else:
                    threading.Thread(target=self._carry, args=(connection, reach), daemon=True).start()

    def _carry(self, connection: socket.socket, reach: Callable[[], AbstractContextManager[End]]) -> None:
        with connection, suppress(OSError):
            try:
                if not _is_own(connection):
                    raise Refused("A connection from another user of this machine was turned away.")
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                with reach() as far:
                    self._told = ""
                    join(End.of_socket(connection), far).join()
            except RotaError as error:
                if self._told != str(error):
                    self._told = str(error)
                    note(self._told.partition("\n")[0])


def _is_own(connection: socket.socket) -> bool:
    """Only Linux can tell. Under WSL the browser is on the Windows side."""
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
