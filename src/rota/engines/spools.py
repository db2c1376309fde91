"""The server's side of a spool: reading its log and status, and talking to its supervisor."""

import asyncio
import json
import os
import shutil
import socket
from base64 import b64encode
from bisect import bisect_right
from collections.abc import AsyncGenerator, Iterator
from contextlib import ExitStack, aclosing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from rota.engines.protocol import (
    Chunk,
    Input,
    Message,
    Notice,
    Pace,
    Report,
    Resize,
    Signal,
    Switch,
    TimeLimit,
    Unreachable,
)
from rota.model.runs import AttemptId, Cause, Mode, Outcome, Step
from rota.model.samples import Counters, finite
from rota.node.channel import encode
from rota.node.folders import remove_tree
from rota.node.spool import STDERR_RANGE, Spool, Status
from rota.node.supervisor.metrics import METRICS
from rota.storage import removals

_KEPT = ("log", "log.stderr", "status", METRICS)
_MOST_METRICS = 16 << 20  # more than a supervisor writes
_CHUNK = 1 << 18
_RANGES_AT_A_TIME = 2048
_LONGEST_REPLY = 1 << 20


def report_of(attempt: AttemptId, status: Status) -> Report:
    """Turn a supervisor's status into a report."""
    steps = tuple(Step(**vars(step)) for step in status.steps)
    report = Report(attempt, status.started_at, steps=steps, oom_kills=status.oom_kills)
    if not (cause := status.cause or status.finishing):
        mode = Mode(status.mode) if status.mode in list(Mode) else Mode.RUNNING
        counters = Counters(**vars(status.counters)).bounded() if status.counters else None
        note = f"{status.note} {status.sending}".strip()
        return replace(report, note=note, mode=mode, counters=counters)
    outcome = Outcome(
        Cause(cause),
        status.ended_at or 0,
        status.exit_code,
        status.signal,
        status.note,
        status.cpu_seconds,
        status.peak_memory,
        drained=not status.unsent_in,
        held_up=max(finite(status.held_up) or 0, 0),
        score=finite(status.score),
        no_gpu=status.no_gpu,
        broken_node=status.broken_node,
    )
    if not status.cause:
        return replace(report, note=status.sending, finishing=outcome)
    return replace(report, outcome=outcome)


async def replies(spool: Spool, **request: object) -> AsyncGenerator[Any, None]:
    """Send a request to the supervisor, and yield its replies until it is gone. Yield none if it already is."""
    try:
        with spool.address() as address:
            reader, writer = await asyncio.open_unix_connection(address, limit=_LONGEST_REPLY)
    except (FileNotFoundError, ConnectionError):
        return
    writer.write(encode(request))
    async with aclosing(_lines(reader, writer)) as lines:
        async for line in lines:
            yield line


def call(spool: Spool, **request: object) -> socket.socket | None:
    """Send a request without yielding to the event loop, or return None if that fails.

    `replies_on` reads the replies.
    """
    try:
        with ExitStack() as unless_sent, spool.address() as address:
            connection = unless_sent.enter_context(
                socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
            )
            connection.connect(address)
            connection.sendall(encode(request))
            unless_sent.pop_all()
    except OSError:
        return None
    return connection


async def replies_on(connection: socket.socket) -> AsyncGenerator[Any, None]:
    async with aclosing(_lines(*await asyncio.open_unix_connection(sock=connection, limit=_LONGEST_REPLY))) as lines:
        async for line in lines:
            yield line


async def _lines(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> AsyncGenerator[Any, None]:
    try:
        async for line in reader:
            if line.endswith(b"\n"):
                yield json.loads(line)
    except ConnectionError:
        with suppress(ConnectionError):
            await writer.wait_closed()  # it has the same error, which asyncio logs unless it is taken
    finally:
        writer.close()


async def ask(spool: Spool, **request: object) -> bool:
    """Send a request and wait for one reply. Return False if no supervisor was there to answer."""
    async with aclosing(replies(spool, **request)) as answers:
        return await anext(answers, None) is not None


def request_for(message: Message) -> dict[str, object]:
    """Turn a message into the request that a supervisor understands."""
    match message:
        case Input(offset, data, end):
            return {"op": "input", "offset": offset, "data": b64encode(data).decode(), "end": end}
        case Resize(rows, columns):
            return {"op": "resize", "rows": rows, "columns": columns}
        case Signal(number, target):
            return {"op": "signal", "number": number, "target": target}
        case TimeLimit(seconds):
            return {"op": "limit", "seconds": seconds}
        case Notice(text):
            return {"op": "notice", "text": text}
        case Switch(mode):
            return {"op": "mode", "mode": mode}
        case Pace(seconds):
            return {"op": "pace", "seconds": seconds}


async def send(spool: Spool, message: Message) -> None:
    await ask(spool, **request_for(message))


def make_empty(spool: Spool) -> None:
    """Make the spool's folder, in place of any that is there."""
    shutil.rmtree(spool.path, ignore_errors=True)
    os.mkdir(spool.path)


async def read_log(spool: Spool, offset: int, wakeups: AsyncGenerator[Any, None] | None) -> AsyncGenerator[Chunk, None]:
    """Yield the log from `offset`. With `wakeups`, read on at each of them, and once more when they end."""
    try:
        log = _LogReader(spool, offset)
    except FileNotFoundError:
        return
    try:
        if wakeups:
            async with aclosing(wakeups):
                async for _ in wakeups:
                    for chunk in log.read():
                        yield chunk
                        await asyncio.sleep(0)
        for chunk in log.read():
            yield chunk
            await asyncio.sleep(0)  # a quick reader of a long log must not keep the loop to itself
    finally:
        log.close()


def output_size(spool: Spool) -> int:
    try:
        return os.stat(spool.file("log")).st_size
    except FileNotFoundError:
        return 0


async def metrics(spool: Spool) -> bytes:
    try:
        file = open(spool.file(METRICS), "rb")  # noqa: ASYNC230, SIM115  at once, since release moves it
    except FileNotFoundError:
        return b""
    with file:
        return await asyncio.to_thread(file.read, _MOST_METRICS)


def archived(home: Path, attempt: AttemptId) -> Spool:
    """Return where a released attempt's log is, whichever engine ran it."""
    return Spool(f"{home}/logs/{attempt.run // 1000}/{attempt}")


def release(home: Path, attempt: AttemptId, spool: Spool) -> None:
    """Remove an attempt's spool, all but its log, which moves to `archived`."""
    try:
        put_away(spool, archived(home, attempt))
    except OSError as error:
        raise Unreachable(f"its log could not be put away: {error.strerror}") from error


def put_away(spool: Spool, archive: Spool) -> None:
    """Move a spool's log and metrics to `archive`, and remove the rest. If both are empty, nothing is left."""
    kept = _KEPT if spool.size("log") or spool.size(METRICS) else ()
    with os.scandir(spool.path) as listing:
        entries = list(listing)
    for entry in entries:
        if entry.is_dir(follow_symlinks=False):
            remove_tree(entry.path)
        elif entry.name not in kept:
            removals.unlink(entry.path)
    if os.path.lexists(archive.path):  # left by an earlier database that had the same ids
        os.rename(archive.path, f"{archive.path}.replaced-{os.urandom(4).hex()}")
    if not kept:
        with suppress(OSError):  # it has something that cannot be removed, and must still leave the spools
            os.rmdir(spool.path)
            return
    Path(archive.path).parent.mkdir(parents=True, exist_ok=True)
    os.rename(spool.path, archive.path)


class _LogReader:
    """Reads a log and tells its stderr from its stdout. It holds the folder open, since release moves it."""

    def __init__(self, spool: Spool, offset: int) -> None:
        self._folder = os.open(spool.path, os.O_PATH)
        self._open = [self._folder]
        self._log = self._file("log")
        self._ranges: int | None = None
        self._offset = offset

    def read(self) -> Iterator[Chunk]:
        """Yield the log up to the size that it had when this was called."""
        if self._log is None:
            return
        size = os.fstat(self._log).st_size
        while self._offset < size:
            for stderr, end in self._stretches(size):
                while self._offset < min(end, size):
                    data = os.pread(self._log, min(min(end, size) - self._offset, _CHUNK), self._offset)
                    if not data:
                        return
                    self._offset += len(data)
                    yield Chunk(data, stderr)

    def _stretches(self, size: int) -> list[tuple[bool, int]]:
        """Return the next stretches of the log: whether each is stderr, and where it ends.

        A progress bar makes a range for each redraw. So the first is found by bisection, and neighbours are joined.
        """
        self._ranges = self._ranges or self._file("log.stderr")
        if not (ranges := self._ranges):
            return [(False, size)]

        def read(first: int, count: int) -> list[tuple[int, int]]:
            data = os.pread(ranges, count * STDERR_RANGE.size, first * STDERR_RANGE.size)
            return list(STDERR_RANGE.iter_unpack(data[: len(data) - len(data) % STDERR_RANGE.size]))

        indices = range(os.fstat(ranges).st_size // STDERR_RANGE.size)
        first = bisect_right(indices, self._offset, key=lambda index: read(index, 1)[0][1])
        stretches: list[tuple[bool, int]] = []
        for start, end in read(first, _RANGES_AT_A_TIME):
            if stretches and stretches[-1][1] == start:
                stretches[-1] = (True, end)
            else:
                stretches += [(False, start), (True, end)]
        # A damaged file may have no range that leads on.
        return stretches if any(end > self._offset for _, end in stretches) else [(False, size)]

    def _file(self, name: str) -> int | None:
        try:
            self._open.append(os.open(name, os.O_RDONLY, dir_fd=self._folder))
        except FileNotFoundError:
            return None
        return self._open[-1]

    def close(self) -> None:
        for fd in self._open:
            os.close(fd)
