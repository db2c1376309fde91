"""Connects a server on this machine to a port without an usher, whose fork and search would cost each request dearly.

A replica that speaks HTTP/1.0 needs a connection for every request.
"""

from __future__ import annotations

import socket
from contextlib import suppress

from rota.supervisor import descriptors
from rota.supervisor.channel import encode
from rota.supervisor.entrance import listeners
from rota.supervisor.job import Job


class Shortcuts:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._known: dict[int, listeners.Listener] = {}

    def take(self, server: socket.socket, target: int | str) -> bool:
        """Answers as an usher would. It never waits, and leaves all that is not simple to one."""
        if server.family != socket.AF_UNIX or not isinstance(target, int):
            return False
        with suppress(OSError):
            listener = self._listener(target)
            if listener:
                with self._job.new_socket(listener.family) as connection:
                    connection.setblocking(False)
                    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    connection.connect_ex((listener.host, target))
                    connection.getpeername()  # on one machine it is made at once, unless the backlog is full
                    if listener.is_open:
                        descriptors.send(server, encode({}), connection.fileno())
                        return True
        return False

    def _listener(self, port: int) -> listeners.Listener | None:
        if port not in self._known or not self._known[port].is_open:
            self._known.pop(port, None)
            if found := listeners.on_port(port, self._job.pids):
                self._known[port] = found
        return self._known.get(port)
