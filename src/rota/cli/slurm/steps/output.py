"""Writes the tasks' output to srun's own streams or to files, a line at a time, with or without labels."""

from __future__ import annotations

import os
import socket
import stat
from collections import Counter, deque
from contextlib import suppress
from functools import partial

from rota.model.errors import BadInput, RotaError
from rota.slurm_syntax import logs
from rota.slurm_syntax.errors import Usage
from rota.slurm_syntax.logs import appends, open_log

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping

    from rota.cli.slurm.steps.connections import Allocation
    from rota.cli.slurm.steps.options import Given
    from rota.node.reactor import Callback, Reactor

_LONGEST_LINE = 1 << 16


class Output:
    """The stdout and stderr of every task of a step. `variables` has each task's environment, by rank."""

    def __init__(self, given: Given, job: Allocation, folder: str, variables: Mapping[int, Mapping[str, str]]) -> None:
        self._job, self._folder, self._append = job, folder, _appends(given, job)
        self.queue = WriteQueue(job.reactor)
        self._files: dict[str, int] = {}
        names = {False: given.get("output"), True: given.get("error") or given.get("output")}
        fds = {
            (rank, stderr): self._open(names[stderr], rank, stderr, variables[rank])
            for rank in variables
            for stderr in (False, True)
        }
        writers = Counter(fd for fd, _ in {(fd, rank) for (rank, _), fd in fds.items()})
        width = len(str(len(variables) - 1))
        self._streams = {
            (rank, stderr): _Stream(
                partial(self.queue.put, fd),
                label=f"{rank:{width}}: ".encode() if "label" in given else b"",
                by_line=writers[fd] > 1 and "unbuffered" not in given and "pty" not in given,
            )
            for (rank, stderr), fd in fds.items()
        }

    def write(self, rank: int, stderr: bool, data: bytes) -> None:
        self._streams[rank, stderr].write(data)

    def say(self, text: str) -> None:
        """Write one of srun's own messages to stderr."""
        self.queue.put(2, os.fsencode(f"srun: {text}\n"))

    def finish(self, rank: int) -> None:
        for stderr in (False, True):
            self._streams[rank, stderr].finish()

    def _open(self, pattern: str | None, rank: int, stderr: bool, variables: Mapping[str, str]) -> int:
        """Return the descriptor for one task's stream. A pattern that is a number shows only the task of that rank."""
        if not pattern or pattern.lower() == "all" or pattern == str(rank):
            return 2 if stderr else 1
        if pattern.lower() == "none" or pattern.isdigit():
            pattern = os.devnull
        path = os.path.join(self._folder, logs.expand(pattern, variables))
        if path not in self._files:
            # Emptying the job's own log would lose what its script has said so far.
            shared = os.path.realpath(path) in map(os.path.realpath, self._job.logs)
            try:
                self._files[path] = open_log(path, self._append or shared)
            except OSError as error:
                raise RotaError(
                    f"Could not open std{'err' if stderr else 'out'} file {path}: {error.strerror}"
                ) from None
        return self._files[path]


def _appends(given: Given, job: Allocation) -> bool:
    if "open-mode" not in given:
        return job.append
    try:
        return appends(given["open-mode"] or "")
    except BadInput as error:
        raise Usage(f"Invalid --open-mode specification: {error}") from None


class _Stream:
    """One task's stdout or stderr. With `by_line`, it holds back a partial line so that tasks' lines do not mix."""

    def __init__(self, put: Callable[[bytes], None], label: bytes, by_line: bool) -> None:
        self._put, self._label, self._by_line = put, label, by_line
        self._held = b""
        self._mid_line = False

    def write(self, data: bytes) -> None:
        data = self._held + data
        # A progress bar ends its lines with a carriage return.
        whole = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        end = whole if self._by_line and len(data) - whole < _LONGEST_LINE else len(data)
        self._held = data[end:]
        self._emit(data[:end])

    def finish(self) -> None:
        held, self._held = self._held, b""
        self._emit(held + b"\n" if self._label and (held or self._mid_line) else held)

    def _emit(self, data: bytes) -> None:
        if data and self._label:
            start = b"" if self._mid_line else self._label
            self._mid_line = not data.endswith(b"\n")
            data = start + data[:-1].replace(b"\n", b"\n" + self._label) + data[-1:]
        self._put(data)


class WriteQueue:
    """Writes without ever blocking, so that a stalled reader delays no signal and no time limit.

    One queue serves every descriptor, since two of them may lead to the same place.
    """

    def __init__(self, reactor: Reactor) -> None:
        self._reactor = reactor
        self._writers: dict[int, Callable[[bytes], int]] = {}
        self._unwritten: deque[tuple[int, bytes]] = deque()
        self.on_change: Callback = lambda: None  # called when `behind` may have changed

    @property
    def behind(self) -> bool:
        return bool(self._unwritten)

    def put(self, fd: int, data: bytes) -> None:
        if not data:
            return
        if fd not in self._writers:
            self._writers[fd] = _writer(fd)
        self._unwritten.append((fd, data))
        if len(self._unwritten) == 1:
            self._flush()

    def _flush(self) -> None:
        while self._unwritten:
            fd, data = self._unwritten[0]
            with suppress(BlockingIOError):
                data = data[self._writers[fd](data) :]
            self._reactor.on_writable(fd, self._flush if data else None)
            if data:
                self._unwritten[0] = fd, data
                break
            self._unwritten.popleft()
        self.on_change()


def _writer(fd: int) -> Callable[[bytes], int]:
    """Return a function that writes to a descriptor without blocking.

    Other processes share the descriptor, so it must not itself be made non-blocking.
    """
    with suppress(OSError):
        mode = os.fstat(fd).st_mode
        if stat.S_ISSOCK(mode):
            connection = socket.socket(fileno=os.dup(fd))
            return lambda data: connection.send(data, socket.MSG_DONTWAIT)
        if stat.S_ISFIFO(mode) or os.isatty(fd):
            fd = os.open(f"/proc/self/fd/{fd}", os.O_WRONLY | os.O_NONBLOCK | os.O_NOCTTY)
    return partial(os.write, fd)
