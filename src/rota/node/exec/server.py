"""The exec server: accepts the server's connections, and gives each to an exec session or a port forwarder."""

from __future__ import annotations

import os
import socket
from typing import Any, Callable

from rota.node.channel import Caller, encode, serve
from rota.node.exec import ADDRESS_FILE, port_forwarder
from rota.node.exec.port_forwarder import DirectConnector
from rota.node.exec.session import ExecSession
from rota.node.job.job import Job
from rota.node.reactor import Reactor
from rota.node.sockets import Challenges, listen_everywhere
from rota.node.spool import Spec, Spool

_MAX_SESSIONS = 100
_MAX_BUFFERED = 8 << 20  # more than a server may have in flight


class ExecServer:
    """Serves an attempt's exec and port-forward requests, and calls `typed` at each input to a terminal."""

    def __init__(self, reactor: Reactor, spec: Spec, job: Job, typed: Callable[[], None]) -> None:
        self._reactor, self._spec, self._job, self._typed = reactor, spec, job, typed
        self._secret = os.urandom(16).hex()
        self._challenges = Challenges(self._secret, Caller.close)
        self._sessions: dict[Caller, ExecSession] = {}
        self._direct = DirectConnector(job)
        self._published = self._refusing = False

    def serve(self, listener: socket.socket) -> None:
        """Accept connections with no authentication.

        Only the server and the attempt's own processes may be able to reach `listener`.
        """
        serve(self._reactor, listener, self._handle, _configure)

    def publish(self, spool: Spool) -> None:
        """Open a port for a server on another machine, and write its address and secret in the spool."""
        if self._published:
            return
        listener = listen_everywhere(0)
        address = {"host": socket.gethostname(), "port": listener.getsockname()[1], "secret": self._secret}
        spool.write(ADDRESS_FILE, encode(address))
        serve(self._reactor, listener, self._handle, self._challenges.send)
        self._published = True

    def refuse_new(self) -> None:
        """Refuse new requests. Open sessions go on."""
        self._refusing = True

    def announce(self, text: bytes) -> None:
        """Write a notice to every open terminal."""
        for session in list(self._sessions.values()):
            session.announce(text)

    def _handle(self, caller: Caller, request: Any) -> None:
        if caller.closed:
            return
        if caller in self._challenges:
            if answer := self._challenges.check(caller, request):
                _configure(caller)
                caller.send({"proof": answer})
        elif caller in self._sessions:
            self._sessions[caller].handle(request)
        elif self._refusing:
            caller.send({"error": "it is ending"})
        elif request["op"] == "connect":
            if not self._direct.try_connect(caller.socket, request["target"]):
                port_forwarder.start(self._spec, self._job, caller.socket, request["target"])
            caller.close()
        elif request["op"] != "execute":
            raise ValueError("unknown op")
        elif len(self._sessions) >= _MAX_SESSIONS:
            caller.send({"error": f"it has {_MAX_SESSIONS} commands and terminals open, which is the most"})
        else:
            self._execute(caller, request)

    def _execute(self, caller: Caller, request: Any) -> None:
        try:
            self._sessions[caller] = ExecSession(self._reactor, self._spec, self._job, caller, request, self._typed)
        except OSError as error:
            caller.send({"error": f"no process could be started there: {error.strerror}"})
        else:
            caller.on_close = lambda: self._sessions.pop(caller).hang_up()


def _configure(caller: Caller) -> None:
    caller.max_buffered = _MAX_BUFFERED
    if caller.socket.family != socket.AF_UNIX:
        caller.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
