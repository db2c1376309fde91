"""A passage to the supervisor in a pod, by a forwarded port."""

import asyncio
import socket
from contextlib import suppress

import aiohttp

from rota.engines.kubernetes.api import Api, broken_as_unreachable
from rota.engines.passages import Bridges
from rota.supervisor.pods import ENTRANCE_PORT

_DATA = b"\0"  # a frame's first byte is its channel, and the other has errors


async def passage(api: Api, pod: str, bridges: Bridges) -> socket.socket:
    forward = await api.forward(pod, ENTRANCE_PORT)
    opened: set[bytes] = set()

    async def receive() -> bytes:
        while True:
            with broken_as_unreachable():
                frame = await forward.receive()
            if frame.type is not aiohttp.WSMsgType.BINARY:
                return b""
            channel, data = frame.data[:1], frame.data[1:]
            if channel not in opened:  # the first of each has only the port
                opened.add(channel)
            elif data:
                return bytes(data) if channel == _DATA else b""

    async def send(data: bytes) -> None:
        with broken_as_unreachable():
            await forward.send_bytes(_DATA + data)

    async def close() -> None:
        with suppress(TimeoutError):  # the far end often never answers
            async with asyncio.timeout(1):
                await forward.close()

    return bridges.make(receive, send, close)
