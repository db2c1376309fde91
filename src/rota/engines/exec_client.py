"""The client of a supervisor's exec endpoint, which runs commands in an attempt and connects to its ports.

It works over a tunnel from any engine's `enter`. A job's owner may control the far end, so no answer is trusted.
"""

import asyncio
import errno
import json
import os
import socket
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from rota.engines.base import Background
from rota.engines.protocol import Chunk, Rejected, Resize, Unreachable
from rota.engines.remote.connection import checked, last_words
from rota.node.channel import encode
from rota.node.exec import PIECE, SOCKET
from rota.node.spool import Spool

Stream = tuple[asyncio.StreamReader, asyncio.StreamWriter]

CHUNK = 1 << 18
WINDOW = 4  # pieces of input that may be on their way
NO_EXEC_ENDPOINT = "it has ended, or an earlier release of Rota started it"

_TIMEOUT = 30
_LONGEST_LINE = 4096


class NotListening(Rejected):
    """None of the attempt's processes listens on that port or socket."""


@dataclass(frozen=True, slots=True)
class Command:
    """A command to run inside an attempt."""

    words: Sequence[str]
    variables: Mapping[str, str] = field(default_factory=dict)  # on top of the work's own
    window: Resize | None = None  # with one it has a terminal, and otherwise pipes
    sftp: bool = False  # the command is an SFTP server, which a supervisor that sees the files may be itself


class Exit(NamedTuple):
    code: int  # 128 plus the signal, where one killed it
    signal: int | None = None


async def to_spool(spool: Spool) -> socket.socket:
    """Open a tunnel to the exec endpoint of a supervisor on this machine."""
    tunnel = socket.socket(socket.AF_UNIX)
    tunnel.setblocking(False)
    try:
        with spool.address(SOCKET) as address:
            async with asyncio.timeout(_TIMEOUT):
                while (number := tunnel.connect_ex(address)) == errno.EAGAIN:  # noqa: ASYNC110  its backlog is full
                    await asyncio.sleep(0.01)
        if number:
            raise OSError(number, os.strerror(number))
    except BaseException as error:
        tunnel.close()
        if isinstance(error, FileNotFoundError | ConnectionError):
            raise Rejected(NO_EXEC_ENDPOINT) from None
        if isinstance(error, OSError):
            raise Unreachable(error.strerror or "its supervisor gave no answer") from None
        raise
    return tunnel


async def connect(tunnel: socket.socket, target: int | str) -> Stream:
    """Connect to a port or Unix socket inside the attempt. The tunnel is consumed, whatever the result."""
    try:
        if received := await _ask(tunnel, {"op": "connect", "target": target}):
            tunnel.close()
            tunnel = received
            return await asyncio.open_connection(sock=tunnel, limit=CHUNK)
        loop, reader = asyncio.get_running_loop(), asyncio.StreamReader(CHUNK)
        transport, protocol = await loop.create_connection(lambda: asyncio.StreamReaderProtocol(reader), sock=tunnel)
        transport.write(b"\n")
        return reader, _PieceWriter(transport, protocol, reader, loop)
    except BaseException:
        tunnel.close()
        raise


class _PieceWriter(asyncio.StreamWriter):
    """Frames what is written, for a port forwarder that relays the connection and cannot hand its socket over."""

    def write(self, data: bytes | bytearray | memoryview) -> None:
        if data:
            super().write(PIECE.pack(len(data)) + data)

    def writelines(self, data: Iterable[bytes | bytearray | memoryview]) -> None:
        self.write(b"".join(data))

    def write_eof(self) -> None:
        if not self.is_closing():
            super().write(PIECE.pack(0))


async def execute(tunnel: socket.socket, command: Command) -> "Process":
    """Start a command inside the attempt. The tunnel is consumed, whatever the result."""
    request = {"op": "execute", **asdict(command)}
    try:
        return await Process.start(await asyncio.open_connection(sock=tunnel, limit=CHUNK), request)
    except BaseException:
        tunnel.close()
        raise


class Process:
    """A command that runs inside an attempt.

    Someone must be reading `output` for a `write` to return. `close` hangs the command up.
    """

    def __init__(self, stream: Stream) -> None:
        self._reader, self._writer = stream
        self._window = asyncio.Semaphore(WINDOW)
        self.exit: Exit | None = None  # once the output is over, unless the connection was lost

    @classmethod
    async def start(cls, stream: Stream, request: object) -> "Process":
        process = cls(stream)
        try:
            stream[1].write(encode(request))
            async with asyncio.timeout(_TIMEOUT):
                _require_success(await stream[0].readline())
        except (OSError, ValueError):
            process.close()
            raise Unreachable("its supervisor gave no answer") from None
        except BaseException:
            process.close()
            raise
        return process

    async def output(self) -> AsyncGenerator[Chunk, None]:
        try:
            with suppress(OSError, EOFError, ValueError, TypeError, KeyError, RecursionError):
                while "exit_code" not in (message := json.loads(await self._reader.readline())):
                    if "taken" in message:
                        self._window.release()
                    elif 0 <= (size := message["size"]) <= CHUNK:
                        yield Chunk(await self._reader.readexactly(size), bool(message["stderr"]))
                    else:
                        return
                self.exit = checked(Exit, (message["exit_code"], message["signal"]))
        finally:
            self.close()

    async def write(self, data: bytes) -> None:
        """Write to the command's stdin. Empty data closes it, and data for a command that has ended is dropped."""
        for start in range(0, len(data) or 1, CHUNK):
            await self._window.acquire()
            piece = data[start : start + CHUNK]
            if not self._send({"op": "input", "size": len(piece)}, piece):
                self._window.release()

    def resize(self, window: Resize) -> None:
        self._send({"op": "resize", "window": window})

    def signal(self, number: int) -> None:
        self._send({"op": "signal", "number": number})

    def close(self) -> None:
        self._writer.transport.abort()
        self._window.release()

    def _send(self, message: object, data: bytes = b"") -> bool:
        if self._writer.is_closing():
            return False
        self._writer.write(encode(message) + data)
        return True


class Bridges:
    """Turns connections that are not sockets of this machine into tunnels, by relaying them through socket pairs."""

    def __init__(self) -> None:
        self._background = Background()

    def make(
        self,
        receive: Callable[[], Awaitable[bytes]],
        send: Callable[[bytes], Awaitable[None]],
        close: Callable[[], Awaitable[None]],
    ) -> socket.socket:
        """Return a socket that is relayed through the three functions.

        `receive` returns no bytes at the end of the stream. Any of them may raise Unreachable.
        """
        ours, theirs = socket.socketpair()
        ours.setblocking(False)

        async def relay() -> None:
            try:
                with ours, suppress(ExceptionGroup):
                    async with asyncio.TaskGroup() as group:
                        outward = group.create_task(_outward(ours, receive))
                        await _inward(ours, send)
                        outward.cancel()
            finally:
                with suppress(Unreachable):
                    await close()

        self._background.start(relay())
        return theirs

    async def close(self) -> None:
        await self._background.close()


async def _outward(ours: socket.socket, receive: Callable[[], Awaitable[bytes]]) -> None:
    while data := await receive():
        await asyncio.get_running_loop().sock_sendall(ours, data)
    ours.shutdown(socket.SHUT_WR)


async def _inward(ours: socket.socket, send: Callable[[bytes], Awaitable[None]]) -> None:
    while data := await asyncio.get_running_loop().sock_recv(ours, CHUNK):
        with suppress(Unreachable):  # what the far end said before it went is still to come
            await send(data)


async def _ask(tunnel: socket.socket, request: object) -> socket.socket | None:
    """Send a request, and return the socket that came with the answer, if one did."""
    loop, line, received = asyncio.get_running_loop(), b"", None
    tunnel.setblocking(False)
    try:
        async with asyncio.timeout(_TIMEOUT):
            await loop.sock_sendall(tunnel, encode(request))
            while not line.endswith(b"\n") and len(line) < _LONGEST_LINE:
                await _readable(tunnel)
                data, fds, _, _ = socket.recv_fds(tunnel, _LONGEST_LINE, 1)
                for fd in fds:
                    os.set_inheritable(fd, False)
                    received = socket.socket(fileno=fd)
                line += data or b"\n"
        _require_success(line)
    except (OSError, ValueError):
        raise Unreachable("its supervisor gave no answer") from None
    return received


async def _readable(tunnel: socket.socket) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(tunnel, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(tunnel)


def _require_success(line: bytes) -> None:
    """Raise Rejected if the answer is an error, or ValueError if the line is no answer at all."""
    answer: dict[str, Any] = checked(dict[str, Any], json.loads(line[:_LONGEST_LINE]))
    if "error" in answer:
        raise (NotListening if answer.get("refused") else Rejected)(last_words(str(answer["error"])))
