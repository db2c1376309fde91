"""A short-lived process that joins the server to a port or a socket of the attempt's, as its owner.

It answers `{}`. On the server's own machine the connection comes attached to that. Elsewhere the server then sends
one byte, and the usher carries all that follows. What the server sends then comes in pieces, each after its length,
and an empty one is its end: a pod's forwarded port cannot be closed in one direction.

Connects a server on this machine to a port without an usher, whose fork and search would cost each request dearly.

A replica that speaks HTTP/1.0 needs a connection for every request.
"""

from __future__ import annotations

import errno
import os
import signal
import socket
import struct
import threading
from contextlib import suppress
from functools import partial
from typing import Callable, Iterator

from rota.node import descriptors
from rota.node.channel import encode
from rota.node.exec import PIECE, listeners
from rota.node.sockets import peer_of
from rota.node.spool import Spec
from rota.node.supervisor.job import Job
from rota.node.supervisor.spawn import assume_identity, fork

_PATIENCE = 10
_CHUNK = 1 << 18


def start(spec: Spec, job: Job, server: socket.socket, target: int | str) -> None:
    pids = job.pids()

    def show_in() -> None:
        _forget_supervisor(server)
        uid = spec.identity.uid if spec.identity else os.getuid()
        members = partial(listeners.members, pids, uid, f"ROTA_SPOOL={spec.environment.get('ROTA_SPOOL')}")
        try:
            connection = (
                _dial(spec, job, members, target) if isinstance(target, int) else _knock(spec, members(), target)
            )
        except OSError as error:
            server.sendall(
                encode({"error": f"{error.strerror or error}", "refused": error.errno == errno.ECONNREFUSED})
            )
            return
        if server.family == socket.AF_UNIX:
            descriptors.send(server, encode({}), connection.fileno())
        else:
            server.sendall(encode({}))
            if server.recv(1):
                _relay(server, connection)

    fork(show_in)


def _forget_supervisor(server: socket.socket) -> None:
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGTERM, signal.SIGCHLD):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    descriptors.close_all_but(server.fileno())
    server.setblocking(True)


def _dial(spec: Spec, job: Job, members: Callable[[], Iterator[int]], port: int) -> socket.socket:
    if not (listener := listeners.on_port(port, members)):
        raise _refusal()
    connection = job.new_socket(listener.family)
    connection.settimeout(_PATIENCE)
    connection.connect((listener.host, port))
    if not listener.is_open:
        raise _refusal()
    assume_identity(spec)
    connection.settimeout(None)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def _knock(spec: Spec, members: Iterator[int], path: str) -> socket.socket:
    """A path means what it does to the attempt's processes, which may have mounts of their own."""
    pids = list(members)
    roots = {}
    for pid in pids:
        with suppress(OSError):
            if (mounts := os.readlink(f"/proc/{pid}/ns/mnt")) not in roots:
                roots[mounts] = os.open(f"/proc/{pid}/root", os.O_PATH)
    assume_identity(spec)
    folder, name = os.path.split(os.path.join(spec.folder, path))
    for root in roots.values():
        with suppress(OSError):
            os.fchdir(root)
            os.chdir(f".{folder}")  # the whole path may be too long for a socket's address
            connection = socket.socket(socket.AF_UNIX)
            connection.connect(name)
            pid, uid, _ = peer_of(connection)
            # A daemon may have listened, and then left its socket to a child.
            if pid in pids or (uid == os.getuid() and not os.path.exists(f"/proc/{pid}")):
                return connection
    raise _refusal()


def _refusal() -> OSError:
    return OSError(errno.ECONNREFUSED, "nothing of its own listens there")


def _relay(server: socket.socket, connection: socket.socket) -> None:
    threading.Thread(target=_carry_out, args=(connection, server), daemon=True).start()
    with suppress(OSError, struct.error), server.makefile("rb") as pieces:
        while size := PIECE.unpack(pieces.read(PIECE.size))[0]:
            connection.sendall(pieces.read(size))
        connection.shutdown(socket.SHUT_WR)
    with suppress(OSError):
        while server.recv(_CHUNK):  # until it hangs up, having had all
            pass


def _carry_out(connection: socket.socket, server: socket.socket) -> None:
    with suppress(OSError):
        while data := connection.recv(_CHUNK):
            server.sendall(data)
    with suppress(OSError):
        server.shutdown(socket.SHUT_WR)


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
