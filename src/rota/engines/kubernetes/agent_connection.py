"""Connections to a pod through forwarded ports: to its pod agent, and to its supervisor's exec endpoint.

The job's owner controls the far end, so it is not trusted.
"""

import asyncio
import itertools
import socket
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import aiohttp

from rota.engines.exec_client import Bridges
from rota.engines.kubernetes.api import Api, Json, broken_as_unreachable
from rota.engines.protocol import Unreachable
from rota.node.channel import encode, split
from rota.node.pods import EXEC_PORT

_CHUNK = 1 << 18
_LONGEST_MESSAGE = 4 << 20
_TIMEOUT = 60
# A frame's first byte is its channel. The first frame of each has only the port.
_DATA, _ERRORS = b"\0", b"\1"


class Garbled(Exception):
    """The pod agent has failed, or has sent something that no real one would."""


@dataclass(frozen=True, slots=True)
class Greeting:
    begun: bool
    environment: dict[str, str]


class AgentConnection:
    """One connection to a pod agent. Its calls raise Unreachable once it is broken."""

    def __init__(self, socket: aiohttp.ClientWebSocketResponse) -> None:
        self._socket = socket
        self._opened: set[bytes] = set()
        self._messages: deque[Json] = deque()
        self._rest = b""
        self._numbers = itertools.count()
        self._answers: dict[int, asyncio.Future[bool]] = {}
        self._writing = asyncio.Lock()
        self._closed = False

    async def greeting(self, zipapp: bytes) -> Json:
        """Return the agent's first message. `zipapp` is compressed, and is sent only to a pod that lacks it."""
        with broken_as_unreachable():
            async with asyncio.timeout(_TIMEOUT):
                if first := await self.receive():
                    return first
                await self._write(b"%d\n%b" % (len(zipapp), zipapp))
                return await self.receive()

    async def close(self) -> None:
        self._closed = True
        for answer in self._answers.values():
            if not answer.done():
                answer.set_result(False)
        # The far end often never answers a close.
        await asyncio.wait([closing := asyncio.ensure_future(self._socket.close())], timeout=0.005)
        closing.cancel()

    async def send(self, op: str, data: bytes | None = None, **request: object) -> None:
        size = {} if data is None else {"size": len(data)}
        await self._write(encode({"op": op, **request, **size}) + (data or b""))

    async def upload(self, source: Path, path: str) -> None:
        with source.open("rb") as file:
            while data := await asyncio.to_thread(file.read, _CHUNK):
                await self.send("put", data, path=path, offset=file.tell() - len(data))

    async def ask(self, op: str, **request: object) -> None:
        """Send a request, and wait until it has been carried out. Someone must be calling `receive` meanwhile."""
        number = next(self._numbers)
        answer = self._answers[number] = asyncio.get_running_loop().create_future()
        try:
            await self.send(op, None, number=number, **request)
            if self._closed or not await answer:
                raise Unreachable("the connection to its pod was lost")
        finally:
            del self._answers[number]

    async def receive(self) -> Json:
        """Return the next message that is not an answer to `ask`."""
        while True:
            while not self._messages:
                await self._read()
            if not isinstance(message := self._messages.popleft(), dict):
                raise Garbled("it sent something that is not a message")
            if "error" in message:
                raise Garbled(str(message["error"])[:300])
            if not isinstance(number := message.get("answered"), int):
                return message
            if (answer := self._answers.get(number)) and not answer.done():
                answer.set_result(True)

    async def _read(self) -> None:
        with broken_as_unreachable():
            frame = await self._socket.receive()
        if frame.type is not aiohttp.WSMsgType.BINARY:
            raise Unreachable("the connection to its pod was lost")
        channel, data = frame.data[:1], frame.data[1:]
        if channel not in self._opened:
            self._opened.add(channel)
        elif channel == _ERRORS:
            raise Unreachable(data[-300:].decode(errors="replace").strip())
        else:
            try:
                messages, self._rest = split(self._rest + data)
            except (ValueError, RecursionError):
                raise Garbled("it sent something that is not JSON") from None
            if len(self._rest) > _LONGEST_MESSAGE:
                raise Garbled("it sent too long a message")
            self._messages += messages

    async def _write(self, data: bytes) -> None:
        async with self._writing:
            with broken_as_unreachable():
                for start in range(0, len(data), _CHUNK):
                    await self._socket.send_bytes(_DATA + data[start : start + _CHUNK])


async def open_tunnel(api: Api, pod: str, bridges: Bridges) -> socket.socket:
    """Open a tunnel to the exec endpoint of the supervisor in a pod."""
    forward = await api.forward(pod, EXEC_PORT)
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
