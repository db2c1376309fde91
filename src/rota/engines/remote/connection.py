"""The server's side of one connection to the remote helper, node/remote/helper.py.

Whoever logged in controls the far end, so no answer is trusted.
"""

import asyncio
import inspect
import itertools
import json
import os
import shlex
import socket
from asyncio.subprocess import Process
from base64 import b64encode
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pydantic import Base64Bytes, ConfigDict, TypeAdapter

from rota.engines.protocol import Unreachable
from rota.node.channel import encode
from rota.node.remote import helper

T = TypeVar("T")
_Stream = tuple[asyncio.StreamReader, asyncio.StreamWriter]

CHUNK = 1 << 20
# Every shell reads this alike, whichever one ssh hands it to. A login's profile is what puts Slurm on PATH.
SHELL = ("bash", "-ls")

_LONGEST_LINE = 32 << 20
_TIMEOUT = 120
_AT_ONCE = 16
_PYTHONS = ("python3", *(f"python3.{minor}" for minor in range(15, 7, -1)))


class Ran(NamedTuple):
    """The result of a command that the helper ran."""

    status: int
    stdout: str
    stderr: str


@dataclass(frozen=True)
class Piece:
    """A part of a file that the helper read."""

    data: Base64Bytes
    size: int  # of the whole file
    changed_at: float


def checked(kind: type[T], data: object) -> T:
    """Validate untrusted JSON data as a `kind`, and return it. Raises ValueError."""
    value: T = _adapter(kind).validate_python([data])[0]  # type: ignore[arg-type]
    return value


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(list[kind], config=ConfigDict(allow_inf_nan=False))


def last_words(text: str, lines: int = 2) -> str:
    """Return the last lines that a program printed, made safe to use as part of a sentence."""
    printed = [line.strip().rstrip(".") for line in text.splitlines() if line.strip()]
    return "".join(char if char.isprintable() else "?" for char in "; ".join(printed[-lines:])[-600:])


class HelperConnection:
    """A connection to one remote helper. Calls may overlap, and any may raise Unreachable."""

    patience: float | None = None  # seconds to wait for an answer, where the default is too short

    def __init__(self, process: Process, channel: _Stream, errors: _Stream) -> None:
        self.process, (self._stdout, self._stdin), self._errors = process, channel, errors
        self._numbers = itertools.count(1)
        self._answers: dict[int, asyncio.Future[tuple[object, str | None]]] = {}
        self._in_flight = asyncio.Semaphore(_AT_ONCE)
        self._greeted = asyncio.Event()
        self.stderr = ""
        self.ended = asyncio.create_task(self._listen())

    @classmethod
    async def start(cls, spawn: Callable[..., Awaitable[Process]]) -> "HelperConnection":
        """Start a process that is, or leads to, SHELL, by calling `spawn` with its standard streams.

        The streams are sockets of this connection's own, since ssh may hand them to a master connection that outlives
        the process.
        """
        (channel, their_channel), (errors, their_errors) = socket.socketpair(), socket.socketpair()
        with their_channel, their_errors, ExitStack() as on_failure:
            streams = []
            for each in (channel, errors):
                streams.append(await asyncio.open_connection(sock=each, limit=_LONGEST_LINE))
                on_failure.callback(streams[-1][1].close)
            process = await spawn(stdin=their_channel, stdout=their_channel, stderr=their_errors)
            on_failure.pop_all()
        return cls(process, *streams)

    async def open(self, python: str | None, more_path: str) -> bool:
        """Send the helper's source, and wait for its greeting. Return False if it ended first: `stderr` says why."""
        source = inspect.getsource(helper).encode()
        self._stdin.write(_bootstrap([python] if python else _PYTHONS, more_path, len(source)).encode() + source)
        greeted = asyncio.create_task(self._greeted.wait())
        try:
            await asyncio.wait([greeted, self.ended], timeout=_TIMEOUT, return_when=asyncio.FIRST_COMPLETED)
        finally:
            greeted.cancel()
            if not self._greeted.is_set():
                await self.close()
        return self._greeted.is_set()

    @property
    def lost(self) -> bool:
        return self._stdin.is_closing()

    async def close(self) -> None:
        self._stdin.transport.abort()
        await asyncio.wait([self.ended])

    async def call(self, kind: type[T] | Any, op: str, **arguments: object) -> T:
        """Call the helper's function `op`, and return its result, which must be a `kind`."""
        async with self._in_flight:
            return await self.call_unqueued(kind, op, **arguments)

    async def call_unqueued(self, kind: type[T] | Any, op: str, **arguments: object) -> T:
        """Do as `call` does, outside the limit on calls in flight. This is for operations that only wait."""
        if self.lost:
            raise Unreachable("the connection was lost")
        number = next(self._numbers)
        answer = self._answers[number] = asyncio.get_running_loop().create_future()
        try:
            self._stdin.write(encode([number, op, arguments]))
            async with asyncio.timeout(self.patience or _TIMEOUT):  # wait_for can swallow a cancellation
                value, error = await answer
            if error is not None:
                raise Unreachable(last_words(error))
            return checked(kind, value)
        except (TimeoutError, ValueError):
            await self.close()
            raise Unreachable("the cluster gave no proper answer") from None
        finally:
            del self._answers[number]

    async def put(self, files: Mapping[str, bytes], folders: Sequence[str] = (), mode: int = 0o600) -> None:
        contents = {path: b64encode(data).decode() for path, data in files.items()}
        await self.call(None, "put", folders=folders, files=contents, mode=mode)

    async def read(self, path: str, offset: int = 0, most: int = CHUNK) -> Piece | None:
        return await self.call(Piece | None, "read", path=path, offset=offset, most=most)

    async def upload(self, source: Path, path: str) -> None:
        """Copy a file to `path`.

        It resumes where an earlier call broke off, so `path` must never hold anything else.
        """
        there = await self.read(path, most=0)
        with source.open("rb") as file:
            if there and there.size == os.fstat(file.fileno()).st_size:
                return
            for offset in itertools.count(file.seek(there.size // CHUNK * CHUNK if there else 0), CHUNK):
                data = file.read(CHUNK)
                await self.call(None, "write", path=path, offset=offset, content=b64encode(data).decode())
                if len(data) < CHUNK:
                    return

    async def _listen(self) -> None:
        last = [asyncio.create_task(self._read_stderr()), asyncio.create_task(self.process.wait())]
        try:
            await self._read_answers()
            self._stdin.transport.abort()
            # ssh's last words come just after its output ends. Something that a profile started may hold stderr open.
            await asyncio.wait(last, timeout=1)
        finally:
            self._errors[1].close()
            with suppress(ProcessLookupError):
                self.process.kill()
            for answer in self._answers.values():
                if not answer.done():
                    answer.set_result((None, "the connection was lost"))
        await asyncio.wait(last)

    async def _read_answers(self) -> None:
        with suppress(OSError, ValueError, RecursionError):
            async for line in self._stdout:
                if not self._greeted.is_set():
                    if line == helper.GREETING:
                        self._greeted.set()
                    continue
                number, value, error = checked(tuple[int, object, str | None], json.loads(line))
                if (answer := self._answers.get(number)) and not answer.done():
                    answer.set_result((value, error))

    async def _read_stderr(self) -> None:
        while data := await self._errors[0].read(4096):
            self.stderr = (self.stderr + data.decode(errors="replace"))[-4096:]


def _bootstrap(pythons: Sequence[str], more_path: str, size: int) -> str:
    """Return one line of shell that either becomes the helper or exits, so the shell never reads what follows it."""
    recent = "import sys; sys.exit(sys.version_info < (3, 8))"
    start = f"import sys; exec(sys.stdin.buffer.read({size}))"
    lacking = "Python 3.8 or later was not found there. Name one with python=PATH."
    return (
        f'PATH="$PATH"{shlex.quote(more_path and f":{more_path}")}; for python in {shlex.join(pythons)}; do '
        f'"$python" -ISc "{recent}" </dev/null 2>/dev/null && exec "$python" -ISc "{start}" rota-liaison; '
        f'done; echo "{lacking}" >&2; exit 127\n'
    )
