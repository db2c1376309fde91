"""Connects the server to a port or a Unix socket of the attempt's.

A forwarder is a short-lived process that runs as the attempt's owner. It answers `{}`. On the server's own machine, the
connected socket is attached to that answer. Elsewhere the server then sends one byte, and the forwarder relays all that
follows. The server's data comes in pieces, each after its length, and an empty piece marks the end, because a pod's
forwarded port cannot be closed in one direction.

It connects only to where the attempt's own processes listen. On a shared loopback, anyone could have taken a port.
"""

from __future__ import annotations

import errno
import os
import signal
import socket
import struct
import threading
from contextlib import nullcontext, suppress
from functools import partial
from itertools import islice
from typing import Callable, Iterable, Iterator, NamedTuple

from rota.node import descriptors, processes
from rota.node.channel import encode
from rota.node.exec import PIECE
from rota.node.job.job import Job
from rota.node.job.spawn import assume_identity, fork
from rota.node.sockets import peer_of
from rota.node.spool import Spec

_LISTEN = "0A"
# The address that reaches a listener, where that is not the one that it is bound to.
_BY_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class Listener(NamedTuple):
    family: socket.AddressFamily
    host: str
    descriptor: str  # its link in /proc
    target: str  # of that link

    @property
    def is_open(self) -> bool:
        """Whether the process still has the socket. While it does, nobody else can have its address."""
        return _link(self.descriptor) == self.target


def on_port(port: int, pids: Callable[[], Iterable[int]]) -> Listener | None:
    """Return the socket with which one of those processes listens on a TCP port, if any does."""
    for family, host, target in _listening(port):
        for pid in pids():
            with suppress(OSError):
                for descriptor in (f"/proc/{pid}/fd/{name}" for name in os.listdir(f"/proc/{pid}/fd")):
                    if _link(descriptor) == target:
                        return Listener(family, host, descriptor, target)
    return None


def _listening(port: int) -> Iterator[tuple[socket.AddressFamily, str, str]]:
    """Yield the family, host and /proc link text of each socket that listens on a port.

    Listeners come first in the kernel's tables. The buffer is small, since reading the rest takes milliseconds.
    """
    for table, family in (("tcp", socket.AF_INET), ("tcp6", socket.AF_INET6)):
        with suppress(FileNotFoundError), open(f"/proc/net/{table}", "rb", buffering=128) as file:
            for fields in (line.decode().split() for line in islice(file, 1, None)):
                words, _, number = fields[1].partition(":")
                if fields[3] == _LISTEN and int(number, 16) == port:
                    packed = b"".join(struct.pack("I", int(words[at : at + 8], 16)) for at in range(0, len(words), 8))
                    if _is_here(family, host := socket.inet_ntop(family, packed)):
                        yield family, _BY_LOOPBACK.get(host, host), f"socket:[{fields[9]}]"


def _is_here(family: socket.AddressFamily, host: str) -> bool:
    """Return whether an address is this machine's.

    With IP_FREEBIND anyone can listen on another machine's address, which root would then connect to for them.
    """
    with suppress(OSError), socket.socket(family) as probe:
        probe.bind((host, 0))
        return True
    return False


def _link(path: str) -> str:
    try:
        return os.readlink(path)
    except OSError:
        return ""


_TIMEOUT = 10
_CHUNK = 1 << 18


def start(spec: Spec, job: Job, server: socket.socket, target: int | str) -> None:
    """Fork a forwarder, which takes over the server's connection."""
    pids = job.pids()

    def forward() -> None:
        uid = spec.identity.uid if spec.identity else os.getuid()
        if job.init and job.init.has_network and isinstance(target, int):
            job.init.join_network()
        _forget_supervisor(server)
        members = partial(processes.with_marked, pids, uid, f"ROTA_SPOOL={spec.environment.get('ROTA_SPOOL')}")
        try:
            connection = (
                _connect_port(spec, job, members, target)
                if isinstance(target, int)
                else _connect_path(spec, members(), target)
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

    fork(forward)


def _forget_supervisor(server: socket.socket) -> None:
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGTERM, signal.SIGCHLD):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    descriptors.close_all_but(server.fileno())
    server.setblocking(True)


def _connect_port(spec: Spec, job: Job, members: Callable[[], Iterator[int]], port: int) -> socket.socket:
    if not (listener := on_port(port, members)):
        raise _refusal()
    connection = job.new_socket(listener.family)
    connection.settimeout(_TIMEOUT)
    connection.connect((listener.host, port))
    if not listener.is_open:
        raise _refusal()
    assume_identity(spec)
    connection.settimeout(None)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def _connect_path(spec: Spec, members: Iterator[int], path: str) -> socket.socket:
    """Connect to a Unix socket of the attempt's.

    The path is resolved as its processes see it, since they may have mounts of their own.
    """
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
    threading.Thread(target=_copy_to_server, args=(connection, server), daemon=True).start()
    with suppress(OSError, struct.error), server.makefile("rb") as pieces:
        while size := PIECE.unpack(pieces.read(PIECE.size))[0]:
            connection.sendall(pieces.read(size))
        connection.shutdown(socket.SHUT_WR)
    with suppress(OSError):
        while server.recv(_CHUNK):  # until the server has read everything and hangs up
            pass


def _copy_to_server(connection: socket.socket, server: socket.socket) -> None:
    with suppress(OSError):
        while data := connection.recv(_CHUNK):
            server.sendall(data)
    with suppress(OSError):
        server.shutdown(socket.SHUT_WR)


class DirectConnector:
    """Connects a server on this machine to a port without a forwarder, whose fork and search are slow.

    That matters for a replica that speaks HTTP/1.0, which needs a connection for every request.
    """

    def __init__(self, job: Job) -> None:
        self._job = job
        self._known: dict[int, Listener] = {}

    def try_connect(self, server: socket.socket, target: int | str) -> bool:
        """Answer as a forwarder would, and return True. Return False if that is not simple, or would mean waiting."""
        if server.family != socket.AF_UNIX or not isinstance(target, int):
            return False
        init = self._job.init
        with suppress(OSError), init.in_network() if init and init.has_network else nullcontext():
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

    def _listener(self, port: int) -> Listener | None:
        if port not in self._known or not self._known[port].is_open:
            self._known.pop(port, None)
            if found := on_port(port, self._job.pids):
                self._known[port] = found
        return self._known.get(port)
