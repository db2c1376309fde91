"""Starts the warm process that forks supervisors, and hands it their spools."""

import os
import socket
import subprocess
import sys
from pathlib import Path

from rota.node.channel import encode
from rota.node.spool import Hierarchy, Spool, boot_id

# A link in the spool, to the id of the boot in which it was launched. A power cut may leave a new file empty, but keeps
# a link whole or not at all.
BOOT = "boot"


class Launcher:
    """The server's handle on the warm process that forks supervisors."""

    def __init__(self, zipapp: Path, hierarchies: list[Hierarchy], python: str = sys.executable) -> None:
        self._command = [python, "-I", "-S", str(zipapp)]
        self._hierarchies = hierarchies
        self._start()

    def _start(self) -> None:
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._process = subprocess.Popen(
                [*self._command, str(theirs.fileno()), encode(self._hierarchies).decode().strip()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                cwd="/",
                env={"LC_ALL": "C.UTF-8"},
                start_new_session=True,
            )

    def launch(self, spool: Spool, owner: int | None = None) -> None:
        """Have a supervisor run the spool.

        The control socket is made here, before the supervisor exists, so no request can come too early. Attempts that
        are given the same `owner` may have the same supervisor, one after another.
        """
        if self._process.poll() is not None:
            self._socket.close()
            self._start()
        os.symlink(boot_id(), spool.file(BOOT))
        with spool.listen() as listener:
            message = os.fsencode(f"{'' if owner is None else owner} {spool.path}")
            socket.send_fds(self._socket, [message], [listener.fileno()])

    def close(self) -> None:
        self._socket.close()
        self._process.wait()
