"""One SSH channel that runs a shell, a command or sftp."""

import asyncio
import signal
from collections.abc import Awaitable, Callable
from contextlib import aclosing, closing

import asyncssh

from rota.control import guests
from rota.engines.passages import Command, Process
from rota.engines.protocol import Resize
from rota.gateway.channels import Channel
from rota.model.errors import RotaError

_FAILED = 255  # as ssh itself does
_LARGEST_SIDE = 65535


class Session(Channel, asyncssh.SSHServerSession[bytes]):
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
            return Command(guests.sftp_server(), sftp=True)
        words = guests.shell(channel.get_command())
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
