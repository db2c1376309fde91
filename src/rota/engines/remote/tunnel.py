"""A passage to a job's supervisor: through the liaison, which calls its node from where it is logged in."""

import json
import socket
from base64 import b64encode
from contextlib import suppress
from dataclasses import dataclass

from pydantic import Base64Bytes

from rota.engines.exec_client import NO_EXEC_ENDPOINT, Bridges
from rota.engines.protocol import Rejected, Unreachable
from rota.engines.remote import mirrors
from rota.engines.remote.connection import HelperConnection, checked
from rota.node.channel import encode, proof
from rota.node.exec import DIRECTIONS
from rota.node.spool import Spool

_TO_OPEN = 10  # a supervisor looks at its inbox every second
_LONGEST_LINE = 4096


@dataclass(frozen=True)
class Directions:
    host: str
    port: int
    secret: str


async def directions_to(link: HelperConnection, spool: Spool) -> Directions:
    """A job has no port open until someone wants in."""
    await mirrors.is_taken(link, await mirrors.post(link, spool, {"op": "publish"}), _TO_OPEN)
    with suppress(ValueError, RecursionError):
        if piece := await link.read(spool.file(DIRECTIONS)):
            return checked(Directions, json.loads(piece.data))
    raise Rejected(NO_EXEC_ENDPOINT)


async def passage(link: HelperConnection, directions: Directions, bridges: Bridges) -> socket.socket:
    try:
        call = _Call(link, await link.call_unqueued(int, "dial", host=directions.host, port=directions.port))
    except Unreachable as error:
        raise Unreachable(f"its login node cannot call port {directions.port} of the job's node: {error}") from None
    try:
        answer = proof(directions.secret, await call.hear("challenge"))
        await call.send(encode({"proof": answer}))
        if await call.hear("proof") != proof(directions.secret, answer):
            raise Rejected(NO_EXEC_ENDPOINT)
    except BaseException:
        with suppress(Unreachable):
            await call.close()
        raise
    return bridges.make(call.receive, call.send, call.close)


class _Call:
    def __init__(self, link: HelperConnection, number: int) -> None:
        self._link, self._number = link, number

    async def hear(self, name: str) -> str:
        """A field of the next line."""
        line = b""
        while not line.endswith(b"\n") and len(line) < _LONGEST_LINE:
            line += await self._pull() or b"\n"
        try:
            return checked(dict[str, str], json.loads(line))[name]
        except (ValueError, KeyError, RecursionError):
            raise Rejected(NO_EXEC_ENDPOINT) from None

    async def receive(self) -> bytes:
        while (data := await self._pull()) is None:
            pass
        return data

    async def send(self, data: bytes) -> None:
        while data:
            content = b64encode(data).decode()
            sent: int = await self._link.call_unqueued(int, "push", call=self._number, content=content)
            data = data[sent:]

    async def close(self) -> None:
        await self._link.call_unqueued(None, "hang_up", call=self._number)

    async def _pull(self) -> bytes | None:
        return await self._link.call_unqueued(Base64Bytes | None, "pull", call=self._number)
