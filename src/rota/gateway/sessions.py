"""One SSH channel that runs a shell, a command or sftp."""

import asyncio
import signal
from collections.abc import Awaitable, Callable
from contextlib import aclosing, closing, suppress

import asyncssh

from rota.control import guests
from rota.engines.passages import Command, Process
from rota.engines.protocol import Resize
from rota.model.errors import RotaError

_FAILED = 255  # as ssh itself does
_LARGEST_SIDE = 65535


class Session(asyncssh.SSHServerSession[bytes]):
    def __init__(self, execute: Callable[[Command], Awaitable[Process]]) -> None:
        self._execute = execute
        self._input: asyncio.Queue[bytes] = asyncio.Queue()
        self._writable = asyncio.Event()
        self._writable.set()
        self._process: Process | None = None
        self._task: asyncio.Task[None] | None = None

    def connection_made(self, chan: asyncssh.SSHServerChannel[bytes]) -> None:
        self._channel = chan

    def connection_lost(self, exc: Exception | None) -> None:
        if self._task:
            self._task.cancel()

    def shell_requested(self) -> bool:
        return True

    def exec_requested(self, command: str) -> bool:
        return True

    def subsystem_requested(self, subsystem: str) -> bool:
        return subsystem == "sftp"

    def session_started(self) -> None:
        self._task = asyncio.create_task(self._run())

    def data_received(self, data: bytes, datatype: asyncssh.DataType) -> None:
        if data:
            self._input.put_nowait(data)
            self._channel.pause_reading()

    def eof_received(self) -> bool:
        self._input.put_nowait(b"")
        return True

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    def terminal_size_changed(self, width: int, height: int, pixwidth: int, pixheight: int) -> None:
        if self._process:
            self._process.resize(self._window())

    def signal_received(self, signal_name: str) -> None:
        if self._process and (number := signal.Signals.__members__.get(f"SIG{signal_name}")):
            self._process.signal(number)

    def _window(self) -> Resize:
        columns, rows, _, _ = self._channel.get_terminal_size()
        return Resize(min(rows, _LARGEST_SIDE), min(columns, _LARGEST_SIDE))

    def _command(self) -> Command:
        channel = self._channel
        if channel.get_subsystem():
            return Command(guests.sftp_server(), sftp=True)
        words = guests.shell(channel.get_command())
        if (terminal := channel.get_terminal_type()) is None:
            return Command(words, dict(channel.get_environment()))
        return Command(words, {**channel.get_environment(), "TERM": terminal or "dumb"}, self._window())

    async def _run(self) -> None:
        with suppress(BrokenPipeError):  # the client has closed the channel
            try:
                self._channel.exit(await self._relay(await self._execute(self._command())))
            except RotaError as error:
                end = "\n" if self._channel.get_terminal_type() is None else "\r\n"
                self._channel.write_stderr(f"rota: {error}\n".replace("\n", end).encode(errors="replace"))
                self._channel.exit(_FAILED)

    async def _relay(self, process: Process) -> int:
        self._process, feeding = process, asyncio.create_task(self._feed(process))
        try:
            process.resize(self._window())  # it may have changed meanwhile
            with closing(process):
                async with aclosing(process.output()) as chunks:
                    async for data, stderr in chunks:
                        self._channel.write(data, asyncssh.EXTENDED_DATA_STDERR if stderr else None)
                        await self._writable.wait()
        finally:
            feeding.cancel()
        if not process.exit:
            raise RotaError("The connection to the run was lost.")
        return process.exit.code

    async def _feed(self, process: Process) -> None:
        while data := await self._input.get():
            await process.write(data)
            self._channel.resume_reading()
        await process.write(b"")
