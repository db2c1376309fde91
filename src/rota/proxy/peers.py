"""One end of an HTTP/1.1 connection. h11 keeps the protocol's rules, so the two ends cannot disagree on a message."""

import asyncio
from typing import Any

import h11

_PIECE = 1 << 16

BROKEN = (OSError, EOFError, h11.ProtocolError)


class Peer:
    def __init__(self, role: Any, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """`role` is what the proxy is to it: `h11.SERVER` or `h11.CLIENT`."""
        self.http = h11.Connection(role, max_incomplete_event_size=_PIECE)
        self._reader, self._writer = reader, writer

    async def receive(self) -> Any:
        """The next event. Raises EOFError where there will be none."""
        while (event := self.http.next_event()) is h11.NEED_DATA:
            self.http.receive_data(await self._reader.read(_PIECE))
        if isinstance(event, h11.ConnectionClosed):
            raise EOFError
        return event

    async def send(self, *events: Any) -> None:
        self._writer.write(b"".join(self.http.send(event) or b"" for event in events))
        await self._writer.drain()

    async def hung_up(self) -> bool:
        """Waits until it does, or until it sends something more, which is kept for later."""
        try:
            self.http.receive_data(data := await self._reader.read(_PIECE))
        except OSError:
            return True
        return not data

    def start_over(self) -> bool:
        """Readies it for another exchange, if it can have one."""
        if reusable := self.http.our_state is self.http.their_state is h11.DONE:
            self.http.start_next_cycle()
        return reusable

    @property
    def open(self) -> bool:
        return not (self._reader.at_eof() or self._writer.is_closing())

    async def pour_into(self, other: "Peer") -> None:
        """All that it sends from now on, once the two have switched to another protocol."""
        other._writer.write(self.http.trailing_data[0])
        while data := await self._reader.read(_PIECE):
            other._writer.write(data)
            await other._writer.drain()

    def close(self) -> None:
        self._writer.close()
