"""Takes the server's connections, and gives each to a session or an usher."""

from __future__ import annotations

import os
import socket
from typing import Any, Callable

from rota.node.channel import Caller, encode, serve
from rota.node.exec import DIRECTIONS, port_forwarder
from rota.node.exec.port_forwarder import Shortcuts
from rota.node.exec.session import ExecSession
from rota.node.reactor import Reactor
from rota.node.sockets import Challenges, listen_everywhere
from rota.node.spool import Spec, Spool
from rota.node.supervisor.job import Job

_MAX_SESSIONS = 100
_LONGEST_PILE = 8 << 20  # more than a server may have on its way


class ExecServer:
    def __init__(self, reactor: Reactor, spec: Spec, job: Job, typed: Callable[[], None]) -> None:
        """`typed` is called at each input to a terminal."""
        self._reactor, self._spec, self._job, self._typed = reactor, spec, job, typed
        self._secret = os.urandom(16).hex()
        self._challenges = Challenges(self._secret, Caller.close)
        self._sessions: dict[Caller, ExecSession] = {}
        self._shortcuts = Shortcuts(job)
        self._published = self._shut = False

    def serve(self, listener: socket.socket) -> None:
        """Only the server and the attempt's own processes may be able to reach it."""
        serve(self._reactor, listener, self._handle, _welcome)

    def publish(self, spool: Spool) -> None:
        """Opens a port for a server that is elsewhere, and says in the spool how to use it."""
        if self._published:
            return
        listener = listen_everywhere(0)
        directions = {"host": socket.gethostname(), "port": listener.getsockname()[1], "secret": self._secret}
        spool.write(DIRECTIONS, encode(directions))
        serve(self._reactor, listener, self._handle, self._challenges.pose)
        self._published = True

    def shut(self) -> None:
        self._shut = True

    def announce(self, text: bytes) -> None:
        """To every open terminal."""
        for session in list(self._sessions.values()):
            session.announce(text)

    def _handle(self, caller: Caller, request: Any) -> None:
        if caller.closed:
            return
        if caller in self._challenges:
            if answer := self._challenges.check(caller, request):
                _welcome(caller)
                caller.send({"proof": answer})
        elif caller in self._sessions:
            self._sessions[caller].hear(request)
        elif self._shut:
            caller.send({"error": "it is ending"})
        elif request["op"] == "connect":
            if not self._shortcuts.take(caller.socket, request["target"]):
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


def _welcome(caller: Caller) -> None:
    caller.patience = _LONGEST_PILE
    if caller.socket.family != socket.AF_UNIX:
        caller.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
