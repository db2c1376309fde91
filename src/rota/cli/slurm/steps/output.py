"""Where the tasks' output goes: srun's own streams or files, a line at a time, with or without labels."""

from __future__ import annotations

import os
from collections import Counter
from functools import partial

from rota.cli.slurm.steps.outbox import Outbox
from rota.dialect import patterns
from rota.dialect.errors import Usage
from rota.dialect.logs import appends, open_log
from rota.model.errors import BadInput, RotaError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping

    from rota.cli.slurm.steps.given import Given
    from rota.cli.slurm.steps.lines import Allocation

_LONGEST_LINE = 1 << 16


class Output:
    """`variables` are those of each task, by rank."""

    def __init__(self, given: Given, job: Allocation, folder: str, variables: Mapping[int, Mapping[str, str]]) -> None:
        self._job, self._folder, self._append = job, folder, _appends(given, job)
        self.outbox = Outbox(job.reactor)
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
                partial(self.outbox.put, fd),
                label=f"{rank:{width}}: ".encode() if "label" in given else b"",
                by_line=writers[fd] > 1 and "unbuffered" not in given and "pty" not in given,
            )
            for (rank, stderr), fd in fds.items()
        }

    def write(self, rank: int, stderr: bool, data: bytes) -> None:
        self._streams[rank, stderr].write(data)

    def say(self, text: str) -> None:
        """srun's own words."""
        self.outbox.put(2, os.fsencode(f"srun: {text}\n"))

    def finish(self, rank: int) -> None:
        for stderr in (False, True):
            self._streams[rank, stderr].finish()

    def _open(self, pattern: str | None, rank: int, stderr: bool, variables: Mapping[str, str]) -> int:
        """A number chooses the one task to show."""
        if not pattern or pattern.lower() == "all" or pattern == str(rank):
            return 1 + stderr
        if pattern.lower() == "none" or pattern.isdigit():
            pattern = os.devnull
        path = os.path.join(self._folder, patterns.expand(pattern, variables))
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
