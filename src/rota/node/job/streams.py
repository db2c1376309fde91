"""The standard streams of a job or a task: pipes, a terminal or files, and the feeding of stdin."""

from __future__ import annotations

import fcntl
import os
import socket
import stat
import struct
import termios
from contextlib import suppress
from typing import TYPE_CHECKING

from rota.node import descriptors
from rota.node.reactor import Reactor
from rota.node.spool import Files, Spec
from rota.slurm_syntax.logs import open_log

if TYPE_CHECKING:
    from rota.node.reactor import Callback

READS_TO_DRAIN = 64  # when a process has ended. Bounded, since something that it left behind may go on writing.
LOG_FILE_HEADER = struct.Struct("q?")  # sent with a log file's descriptor: its size, and whether it has stderr
_CHUNK = 1 << 16


def read(fd: int) -> bytes | None:
    """Read without blocking. Return empty bytes at the end, and None while there is nothing yet."""
    try:
        return os.read(fd, _CHUNK)
    except BlockingIOError:
        return None
    except OSError:  # a terminal gives EIO once nobody has it open
        return b""


def redirect(files: Files, handover: socket.socket | None) -> None:
    """Make those files this process's standard streams, and send each log's descriptor to `handover`.

    The process must already be the job's owner, in the job's folder.
    """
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
                about = LOG_FILE_HEADER.pack(found.st_size, os.path.samestat(found, os.fstat(2)))
                descriptors.send(handover, about, fd)


class Stdio:
    """Both ends of a job's streams. `theirs` are the job's, and `outputs` says of each of ours whether it is stderr."""

    def __init__(self, spec: Spec) -> None:
        self.input: int | None
        self.terminal: int | None = None
        if spec.attachment == "terminal":
            self.terminal, theirs = os.openpty()
            self.resize(*spec.window)
            self.theirs = [theirs] * 3
            self.input, self.outputs = os.dup(self.terminal), {self.terminal: False}
        elif spec.attachment == "pipes":
            (stdin, self.input), (out, stdout), (err, stderr) = os.pipe(), os.pipe(), os.pipe()
            self.theirs = [stdin, stdout, stderr]
            self.outputs = {out: False, err: True}
        else:
            out, stdout = os.pipe()
            self.theirs = [os.open(os.devnull, os.O_RDWR), stdout, stdout]
            self.input, self.outputs = None, {out: False}
        if spec.identity:
            # Opening /dev/stdout checks who owns the pipe.
            owned = self.theirs[1:] if self.input is None else self.theirs  # never /dev/null
            for fd in owned:
                os.fchown(fd, spec.identity.uid, -1)

    def close_theirs(self) -> None:
        for fd in set(self.theirs):
            os.close(fd)

    def resize(self, rows: int, columns: int) -> None:
        if self.terminal is not None:
            fcntl.ioctl(self.terminal, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))


class Input:
    """Feeds a job's stdin. Each piece has its offset, so one that is sent twice is written once."""

    def __init__(self, reactor: Reactor, fd: int | None) -> None:
        self._reactor, self._fd = reactor, fd
        self._received = 0
        self._buffer = b""
        self._ending = False
        self._waiting: list[Callback] = []
        if fd is not None:
            os.set_blocking(fd, False)

    def feed(self, offset: int, data: bytes, end: bool, taken: Callback) -> None:
        """Queue data for the job. `taken` is called once the job has room for more."""
        self._buffer += data[max(self._received - offset, 0) :]
        self._received = max(self._received, offset + len(data))
        if end and not self._ending and self._fd is not None and os.isatty(self._fd):
            self._buffer += b"\x04"  # a terminal has no end but Ctrl-D
        self._ending |= end
        self._waiting.append(taken)
        self._write()

    def close(self) -> None:
        """Close the job's stdin, and drop what it has not read."""
        self._buffer, self._ending = b"", True
        self._write()

    def _write(self) -> None:
        if self._fd is not None:
            try:
                with suppress(BlockingIOError):
                    self._buffer = self._buffer[os.write(self._fd, self._buffer) :]
            except OSError:  # the job closed its stdin
                self._buffer, self._ending = b"", True
            self._reactor.on_writable(self._fd, self._write if self._buffer else None)
            if self._buffer:
                return
            if self._ending:
                os.close(self._fd)
                self._fd = None
        self._buffer = b""
        while self._waiting:
            self._waiting.pop()()
