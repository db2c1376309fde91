"""SSH channels that go no faster than the slower of their two sides."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import suppress

import asyncssh

from rota.engines.passages import CHUNK, Stream


class Channel:
    """The part of an asyncssh session that every kind shares. `run` lasts no longer than the channel."""

    def __init__(self) -> None:
        self._received: list[bytes] = []
        self._ended = False
        self._news, self._writable = asyncio.Event(), asyncio.Event()
        self._writable.set()
        self._task: asyncio.Task[None] | None = None
        self.on_close: Callable[[], None] = lambda: None

    async def run(self) -> None:
        raise NotImplementedError

    async def incoming(self) -> AsyncIterator[bytes]:
        """All that waits is taken at once, since asyncssh opens its whole window again at any delivery."""
        while self._received or not self._ended:
            self.channel.resume_reading()
            await self._news.wait()
            self._news.clear()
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
        self._task = asyncio.create_task(self._see_through())

    def data_received(self, data: bytes, datatype: asyncssh.DataType) -> None:
        self._received.append(data)
        self._news.set()

    def eof_received(self) -> bool:
        self._ended = True
        self._news.set()
        return True

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    async def _see_through(self) -> None:
        self.channel.pause_reading()
        try:
            with suppress(OSError):  # either side has gone
                await self.run()
        finally:
            self.channel.close()


class Forward(Channel, asyncssh.SSHTCPSession[bytes], asyncssh.SSHUNIXSession[bytes]):
    """To a port or a socket of the run's."""

    def __init__(self, stream: Stream) -> None:
        super().__init__()
        self._reader, self._writer = stream

    async def run(self) -> None:
        with suppress(ExceptionGroup):
            async with asyncio.TaskGroup() as group:
                group.create_task(self._carry_in())
                group.create_task(self._carry_out())

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if not self._writer.is_closing():
            self._writer.write(b"".join(self._received))  # it came just before the close
            self._writer.close()

    async def _carry_in(self) -> None:
        async for data in self.incoming():
            self._writer.write(data)
            await self._writer.drain()
        self._writer.write_eof()

    async def _carry_out(self) -> None:
        while data := await self._reader.read(CHUNK):
            await self.send(data)
        self.channel.write_eof()
