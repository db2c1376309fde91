"""Lets a route take its connection over, for talk that goes both ways. The client asks with `Upgrade: rota`."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import closing

from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from rota.engines.passages import Stream
from rota.model.errors import Refused

ASKED = (b"upgrade", b"rota")
TAKE_OVER = "rota.take_over"  # in the scope of a request that asked: gives its transport, which HTTP then leaves alone

_LONGEST_LINE = 1 << 20
_AGREED = b"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: rota\r\n\r\n"


def require_upgrade(request: Request) -> None:
    if TAKE_OVER not in request.scope:
        raise Refused("This route takes its connection over. Send `Connection: Upgrade` and `Upgrade: rota`.")


class Upgraded(Response):
    def __init__(self, talk: Callable[[Stream], Awaitable[None]], status_code: int = 101) -> None:
        super().__init__(status_code=status_code)
        self._talk = talk

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        transport: asyncio.Transport = scope[TAKE_OVER]()
        if transport.is_closing():
            raise ClientDisconnect
        protocol = asyncio.StreamReaderProtocol(reader := asyncio.StreamReader(_LONGEST_LINE))
        transport.set_protocol(protocol)
        protocol.connection_made(transport)
        with closing(asyncio.StreamWriter(transport, protocol, reader, asyncio.get_running_loop())) as writer:
            writer.write(_AGREED)
            try:
                await self._talk((reader, writer))
            except asyncio.CancelledError:
                transport.abort()  # a close would wait for a caller who does not read
                raise
