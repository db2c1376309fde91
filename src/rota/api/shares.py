"""What one origin may take of the server at once, so that its flood is refused and holds up nobody else."""

import asyncio
from collections import defaultdict

from starlette.types import Message, Send

from rota.control.origins import Origin
from rota.model.errors import Busy
from rota.model.sizes import MAX_BODY
from rota.model.words import format_size

MAX_HELD = 4 * MAX_BODY  # of bodies being worked on, and of answers not yet read
_LARGE = 1 << 18


class Share:
    def __init__(self) -> None:
        self.calls = self.held = 0
        self._turn = asyncio.Lock()

    async def take_turn(self) -> None:
        """Its calls begin one to each round of the event loop, so another's call never waits behind them all."""
        if self.calls > 1:
            async with self._turn:
                await asyncio.sleep(0)

    def require_room(self, size: int) -> None:
        if self.held + size > MAX_HELD:
            raise Busy(
                f"Your calls' bodies and unread answers have reached the limit of {format_size(MAX_HELD)} at once. "
                "Make fewer at a time."
            )

    async def deliver(self, message: Message, send: Send) -> None:
        """A large answer counts until it has been read. A stream needs no counting, since it waits for its reader."""
        if (size := len(message.get("body", b""))) < _LARGE or message.get("more_body"):
            return await send(message)
        self.held += size
        try:
            await send({**message, "more_body": True})
            await send({**message, "body": b""})  # uvicorn holds this back until the body has drained
        finally:
            self.held -= size


class Shares:
    def __init__(self, most_calls: int) -> None:
        self._most_calls = most_calls
        self._shares = defaultdict[Origin, Share](Share)

    def enter(self, origin: Origin) -> Share:
        if (share := self._shares[origin]).calls >= self._most_calls:
            raise Busy(
                f"You have {self._most_calls:,} calls under way, which is the limit. "
                "Make fewer at a time, or ask an admin to raise max_calls in config.toml."
            )
        share.calls += 1
        return share

    def leave(self, origin: Origin) -> None:
        self._shares[origin].calls -= 1
        if not self._shares[origin].calls:
            del self._shares[origin]
