"""A mount namespace that has / covered already, which a spare keeps so that each start only copies it.

No job runs in it, and it has only empty targets. So every start still opens its own sources, as its owner.
"""

from __future__ import annotations

import os
import signal
import socket
from contextlib import suppress
from typing import NoReturn

from rota.supervisor import binds, descriptors, kernel
from rota.supervisor.spool import Spec

_PARTS = ("/proc/self/ns/mnt", "/")
_PATIENCE = 0.5  # covering / looks at all that is in it, where a mount may hang


class Template:
    def __init__(self) -> None:
        self.descriptors: list[int] = []  # of its _PARTS, or none
        self._made_for: object = None

    def fit(self, spec: Spec) -> None:
        """Makes it anew unless it is what `spec` would build for itself now. Failing that, there is none."""
        targets = {bind.target for bind in spec.binds}
        usual = all(bind.standard and os.path.dirname(bind.target) == "/" for bind in spec.binds)
        wanted = None
        with suppress(OSError):
            if spec.command and targets and usual and not (spec.container or os.geteuid()):
                wanted = targets, _machine()
        if wanted != self._made_for:
            self._close()
            self._made_for = wanted
            try:
                if wanted:
                    self._make(targets)
            except OSError:
                self._close()

    def enter(self) -> None:
        """The caller must take a copy of it before it mounts anything."""
        if self.descriptors:
            kernel.join_mounts(*self.descriptors)
        self._close()

    def _make(self, targets: set[str]) -> None:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with ours:
            with theirs:
                if not (pid := os.fork()):
                    _build(targets, theirs)
            try:
                ours.settimeout(_PATIENCE)
                for _ in _PARTS:
                    if (fd := descriptors.receive(ours, 1)[1]) is None:
                        raise OSError("it could not be made")
                    self.descriptors.append(fd)
            except OSError:
                os.kill(pid, signal.SIGKILL)  # it is reaped along with the job's processes
                raise
        os.waitpid(pid, 0)

    def _close(self) -> None:
        while self.descriptors:
            os.close(self.descriptors.pop())


def _build(targets: set[str], line: socket.socket) -> NoReturn:
    try:
        binds.make_targets(targets)
        parts = [os.open(part, os.O_RDONLY) for part in _PARTS]
        kernel.join_mounts(*parts)  # that takes a capability which making it may not have
        for fd in parts:
            descriptors.send(line, b".", fd)
    finally:
        os._exit(0)


def _machine() -> object:
    """All that a cover is made from."""
    with open("/proc/self/mountinfo", "rb", buffering=0) as mounts, os.scandir("/") as entries:
        return mounts.read(), os.stat("/").st_mtime_ns, {entry.name: entry.inode() for entry in entries}
