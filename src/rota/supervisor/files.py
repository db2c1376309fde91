"""Log files of a job's own, as Slurm gives them.

The job opens them, as its owner, and writes to them directly. It hands the supervisor a second
descriptor of each, from which all that they gain is copied to the spool's log.
"""

from __future__ import annotations

import os
import socket
import stat
import struct
from contextlib import suppress
from typing import Iterator

from rota.dialect.logs import open_log
from rota.supervisor.spool import Files

_CHUNK = 1 << 18
_FD = struct.Struct("i")
_ABOUT = struct.Struct("q?")  # a file's size, and whether it has stderr


def redirect(files: Files, handover: socket.socket | None) -> None:
    """Make them this process's standard streams. It must already be the job's owner, in the job's folder."""
    if files.stdin:
        os.dup2(os.open(files.stdin, os.O_RDONLY), 0)
    paths = {target: path for target, path in ((1, files.stdout), (2, files.stderr or files.stdout)) if path}
    for target, path in paths.items():
        os.dup2(open_log(path, files.append), target)
    opened: list[os.stat_result] = []
    for target in paths:
        found = os.fstat(target)
        if handover and stat.S_ISREG(found.st_mode) and not any(os.path.samestat(found, each) for each in opened):
            opened.append(found)
            with suppress(OSError):  # a file that its owner may not read is only left out of the copy
                fd = os.open(f"/proc/self/fd/{target}", os.O_RDWR | os.O_APPEND)
                about = _ABOUT.pack(found.st_size, os.path.samestat(found, os.fstat(2)))
                handover.sendmsg([about], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, _FD.pack(fd))])


class Mirror:
    """The supervisor's view of those files."""

    def __init__(self) -> None:
        self._ours, self.theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._ours.setblocking(False)
        self._offsets: dict[int, int] = {}
        self._stderr: int | None = None

    def news(self) -> Iterator[bytes]:
        """What they have gained, as far as they go now."""
        for fd in self._files():
            with suppress(OSError):
                size = os.fstat(fd).st_size
                if size < self._offsets[fd]:  # the job has emptied it
                    self._offsets[fd] = 0
                while data := os.pread(fd, min(size - self._offsets[fd], _CHUNK), self._offsets[fd]):
                    self._offsets[fd] += len(data)
                    yield data

    def add(self, data: bytes) -> bool:
        """Put Rota's own words in the one that has stderr. False if that cannot be done."""
        try:
            return self._files()[-1] == self._stderr and os.write(self._stderr, data) == len(data)
        except (IndexError, OSError):
            return False

    def _files(self) -> list[int]:
        with suppress(BlockingIOError):
            while len(self._offsets) < 2:
                about, attached, _, _ = self._ours.recvmsg(64, socket.CMSG_SPACE(_FD.size), socket.MSG_CMSG_CLOEXEC)
                if not attached:
                    break
                (fd,) = _FD.unpack(attached[0][2])
                self._offsets[fd], has_stderr = _ABOUT.unpack(about)
                if has_stderr:
                    self._stderr = fd
        return list(self._offsets)
