"""The mount and IPC namespaces that all of an attempt's processes share.

The first process to start makes them, and sends their descriptors to the supervisor. Steps and commands that start
later join them, and so see the same /dev/shm. The kernel frees what is in them once the supervisor lets go.
"""

from __future__ import annotations

import errno
import os
import select
import socket
from contextlib import contextmanager
from typing import Iterator, NamedTuple, Sequence

from rota.node import descriptors
from rota.node.isolation import binds, kernel
from rota.node.reactor import Reactor
from rota.node.spool import Spec

_PATHS = ("/proc/self/ns/user", "/proc/self/ns/ipc", "/proc/self/ns/mnt", "/")
_TIMEOUT = 5  # seconds that a second process waits for the first one's mounts


class Entry(NamedTuple):
    """How a new process gets into the namespaces: it joins those that are held, or makes and reports them."""

    held: Sequence[int] = ()  # a descriptor for each of _PATHS
    supervisor: socket.socket | None = None

    def enter(self, spec: Spec) -> None:
        """Join or make the namespaces. Call it in the new process, before dropping to the owner."""
        if self.held:
            user, ipc, mounts, root = self.held
            if os.geteuid():
                kernel.join(user)
            if spec.shared_memory:
                kernel.join(ipc)
            kernel.join_mounts(mounts, root)
            binds.forbid_setuid_if_needed(spec.binds)
        elif self.supervisor:
            binds.enter(spec.binds, spec.identity, spec.shared_memory)
            opened = [os.open(path, os.O_RDONLY) for path in _PATHS]
            descriptors.send(self.supervisor, b".", *opened)


class Namespaces:
    """The supervisor's descriptors of the namespaces, which keep them alive."""

    def __init__(self, reactor: Reactor, spec: Spec) -> None:
        self._reactor, self._spec = reactor, spec
        self._held: list[int] = []
        self._maker: socket.socket | None = None  # to the process that is making them

    @contextmanager
    def entry(self) -> Iterator[Entry]:
        """Yield the entry for one process, which must be forked inside the block."""
        if self._maker:
            waiting = select.poll()
            waiting.register(self._maker, select.POLLIN)
            if not waiting.poll(1000 * _TIMEOUT):
                raise OSError(errno.ETIMEDOUT, "its folders are still being mounted")
            self._receive()
        if self._held or self._spec.container or not (self._spec.binds or self._spec.shared_memory):
            yield Entry(self._held)
            return
        self._maker, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._reactor.on_readable(self._maker.fileno(), self._receive)
        with theirs:
            yield Entry(supervisor=theirs)

    def shared_memory_used(self) -> int:
        """Return the bytes in the attempt's own /dev/shm."""
        if not (self._held and self._spec.shared_memory):
            return 0
        try:
            usage = os.statvfs(f"/proc/self/fd/{self._held[-1]}/dev/shm")
        except OSError:
            return 0
        return (usage.f_blocks - usage.f_bfree) * usage.f_frsize

    def release(self) -> None:
        """Close the namespaces' descriptors. A process that starts afterwards makes new namespaces."""
        self._hang_up()
        while self._held:
            os.close(self._held.pop())

    def _receive(self) -> None:
        """Receive the descriptors from the process that made the namespaces.

        One that failed sends nothing, and the next one tries again.
        """
        assert self._maker
        try:
            received = descriptors.receive_all(self._maker, len(_PATHS))
        except BlockingIOError:  # the reactor's event was for an earlier socket with this number
            return
        self._held = received
        self._hang_up()
        if len(received) < len(_PATHS):
            self.release()

    def _hang_up(self) -> None:
        if self._maker:
            self._reactor.on_readable(self._maker.fileno(), None)
            self._maker.close()
            self._maker = None
