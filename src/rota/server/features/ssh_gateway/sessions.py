"""The channels of an SSH connection: sessions and forwards. Each goes no faster than the slower of its two sides."""

import asyncio
import signal
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, closing, suppress

import asyncssh

from rota.engines.exec_client import CHUNK, Command, Process, Stream
from rota.engines.protocol import Resize
from rota.model.errors import RotaError
from rota.server.attempts import exec_endpoint

_FAILED = 255  # the exit status with which ssh itself fails
_LARGEST_SIDE = 65535


class Channel:
    """The part of an asyncssh session that every kind shares. `run` lasts no longer than the channel."""

    def __init__(self) -> None:
        self._received: list[bytes] = []
        self._ended = False
        self._input_arrived, self._writable = asyncio.Event(), asyncio.Event()
        self._writable.set()
        self._task: asyncio.Task[None] | None = None
        self.on_close: Callable[[], None] = lambda: None

    async def run(self) -> None:
        raise NotImplementedError

    async def incoming(self) -> AsyncIterator[bytes]:
        """Yield what the client sends.

        All waiting data is taken at once, since asyncssh opens its whole window again at any delivery.
        """
        while self._received or not self._ended:
            self.channel.resume_reading()
            await self._input_arrived.wait()
            self._input_arrived.clear()
            self.channel.pause_reading()
            data, self._received = b"".join(self._received), []
            if data:
                yield data

    async def send(self, data: bytes, stderr: bool = False) -> None:
        self.channel.write(data, asyncssh.EXTENDED_DATA_STDERR if stderr else None)
        await self._writable.wait()

    def connection_made(self, chan: asyncssh.channel.SSHChannel[bytes]) -> None:
        self.channel = chan

    def connection_lost(self, exc: Exception | None) -> None:
        self.on_close()
        if self._task:
            self._task.cancel()

    def session_started(self) -> None:
        self._task = asyncio.create_task(self._run_and_close())

    def data_received(self, data: bytes, datatype: asyncssh.DataType) -> None:
        self._received.append(data)
        self._input_arrived.set()

    def eof_received(self) -> bool:
        self._ended = True
        self._input_arrived.set()
        return True

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    async def _run_and_close(self) -> None:
        self.channel.pause_reading()
        try:
            with suppress(OSError):  # either side has gone
                await self.run()
        finally:
            self.channel.close()


class Forward(Channel, asyncssh.SSHTCPSession[bytes], asyncssh.SSHUNIXSession[bytes]):
    """A channel that forwards to a port or a Unix socket in the run."""

    def __init__(self, stream: Stream) -> None:
        super().__init__()
        self._reader, self._writer = stream

    async def run(self) -> None:
        with suppress(ExceptionGroup):
            async with asyncio.TaskGroup() as group:
                group.create_task(self._copy_in())
                group.create_task(self._copy_out())

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if not self._writer.is_closing():
            self._writer.write(b"".join(self._received))  # it came just before the close
            self._writer.close()

    async def _copy_in(self) -> None:
        async for data in self.incoming():
            self._writer.write(data)
            await self._writer.drain()
        self._writer.write_eof()

    async def _copy_out(self) -> None:
        while data := await self._reader.read(CHUNK):
            await self.send(data)
        self.channel.write_eof()


class SshSession(Channel, asyncssh.SSHServerSession[bytes]):
    """A channel that runs a shell, a command or sftp in the run."""

    channel: asyncssh.SSHServerChannel[bytes]

    def __init__(self, execute: Callable[[Command], Awaitable[Process]]) -> None:
        super().__init__()
        self._execute = execute
        self._process: Process | None = None

    async def run(self) -> None:
        try:
            self.channel.exit(await self._relay(await self._execute(self._command())))
        except RotaError as error:
            end = "\n" if self.channel.get_terminal_type() is None else "\r\n"
            await self.send(f"rota: {error}\n".replace("\n", end).encode(errors="replace"), stderr=True)
            self.channel.exit(_FAILED)

    def shell_requested(self) -> bool:
        return True

    def exec_requested(self, command: str) -> bool:
        return True

    def subsystem_requested(self, subsystem: str) -> bool:
        return subsystem == "sftp"

    def terminal_size_changed(self, width: int, height: int, pixwidth: int, pixheight: int) -> None:
        if self._process:
            self._process.resize(self._window())

    def signal_received(self, signal_name: str) -> None:
        if self._process and (number := signal.Signals.__members__.get(f"SIG{signal_name}")):
            self._process.signal(number)

    def _window(self) -> Resize:
        columns, rows, _, _ = self.channel.get_terminal_size()
        return Resize(min(rows, _LARGEST_SIDE), min(columns, _LARGEST_SIDE))

    def _command(self) -> Command:
        channel = self.channel
        if channel.get_subsystem():
            return Command(exec_endpoint.sftp_server(), sftp=True)
        words = exec_endpoint.shell(channel.get_command())
        if (terminal := channel.get_terminal_type()) is None:
            return Command(words, dict(channel.get_environment()))
        return Command(words, {**channel.get_environment(), "TERM": terminal or "dumb"}, self._window())

    async def _relay(self, process: Process) -> int:
        self._process, feeding = process, asyncio.create_task(self._feed(process))
        try:
            process.resize(self._window())  # it may have changed meanwhile
            with closing(process):
                async with aclosing(process.output()) as chunks:
                    async for data, stderr in chunks:
                        await self.send(data, stderr)
        finally:
            feeding.cancel()
        if not process.exit:
            raise RotaError("The connection to the run was lost.")
        return process.exit.code

    async def _feed(self, process: Process) -> None:
        async for data in self.incoming():
            await process.write(data)
        await process.write(b"")
