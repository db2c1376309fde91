"""A mount namespace that has / covered already, which a spare keeps so that each start only copies it.

No job runs in it, and it has only empty targets. So every start still opens its own sources, as its owner.
"""

from __future__ import annotations

import os
import socket
from contextlib import suppress

from rota.supervisor import binds, descriptors, kernel
from rota.supervisor.spool import Spec

_PARTS = ("/proc/self/ns/mnt", "/")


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
            if targets and usual and not (spec.container or os.geteuid()):
                wanted = targets, _machine()
        if wanted != self._made_for:
            while self.descriptors:
                os.close(self.descriptors.pop())
            with suppress(OSError):
                self.descriptors = _make(targets) if wanted else []
            self._made_for = wanted

    def enter(self) -> None:
        """The caller must take a copy of it before it mounts anything."""
        if self.descriptors:
            kernel.join_mounts(*self.descriptors)


def _machine() -> object:
    """All that a cover is made from."""
    with open("/proc/self/mountinfo", "rb", buffering=0) as mounts, os.scandir("/") as entries:
        return mounts.read(), os.stat("/").st_mtime_ns, {entry.name: entry.inode() for entry in entries}


def _make(targets: set[str]) -> list[int]:
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with ours:
        with theirs:
            if not (pid := os.fork()):
                try:
                    binds.make_targets(targets)
                    for fd in [os.open(part, os.O_RDONLY) for part in _PARTS]:
                        descriptors.send(theirs, b".", fd)
                finally:
                    os._exit(0)
        os.waitpid(pid, 0)
        received = [fd for _, fd in (descriptors.receive(ours, 1) for _ in _PARTS) if fd is not None]
    if len(received) < len(_PARTS):
        while received:
            os.close(received.pop())
    return received
