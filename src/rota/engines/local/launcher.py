"""The server's handle on the process that forks supervisors."""

import os
import socket
import subprocess
import sys
from pathlib import Path

from rota.supervisor.channel import encode
from rota.supervisor.spool import Hierarchy, Spool


class Launcher:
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
        """The control socket exists before the supervisor does, so there is no moment to miss it in.

        Attempts that are given the same `owner` may have the same supervisor, one after another.
        """
        if self._process.poll() is not None:
            self._socket.close()
            self._start()
        with spool.listen() as listener:
            order = os.fsencode(f"{'' if owner is None else owner} {spool.path}")
            socket.send_fds(self._socket, [order], [listener.fileno()])

    def close(self) -> None:
        self._socket.close()
        self._process.wait()
