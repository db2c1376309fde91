"""A tunnel to a remote job's exec endpoint. The remote helper connects to the job's node, and relays the bytes."""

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
from rota.node.exec import ADDRESS_FILE
from rota.node.spool import Spool

_TO_OPEN = 10  # a supervisor looks at its inbox every second
_LONGEST_LINE = 4096


@dataclass(frozen=True)
class ExecAddress:
    """Where a job's exec endpoint listens, and the secret that both ends must prove that they know."""

    host: str
    port: int
    secret: str


async def find_exec_address(connection: HelperConnection, spool: Spool) -> ExecAddress:
    """Ask the supervisor to open its exec port, and return the address. A job has none open until it is asked."""
    await mirrors.is_taken(connection, await mirrors.post(connection, spool, {"op": "publish"}), _TO_OPEN)
    with suppress(ValueError, RecursionError):
        if piece := await connection.read(spool.file(ADDRESS_FILE)):
            return checked(ExecAddress, json.loads(piece.data))
    raise Rejected(NO_EXEC_ENDPOINT)


async def open_tunnel(connection: HelperConnection, address: ExecAddress, bridges: Bridges) -> socket.socket:
    try:
        relay = _Relay(connection, await connection.call_unqueued(int, "dial", host=address.host, port=address.port))
    except Unreachable as error:
        raise Unreachable(f"its login node cannot call port {address.port} of the job's node: {error}") from None
    try:
        answer = proof(address.secret, await relay.read_field("challenge"))
        await relay.send(encode({"proof": answer}))
        if await relay.read_field("proof") != proof(address.secret, answer):
            raise Rejected(NO_EXEC_ENDPOINT)
    except BaseException:
        with suppress(Unreachable):
            await relay.close()
        raise
    return bridges.make(relay.receive, relay.send, relay.close)


class _Relay:
    """A TCP connection that the remote helper holds for the server."""

    def __init__(self, connection: HelperConnection, number: int) -> None:
        self._connection, self._number = connection, number

    async def read_field(self, name: str) -> str:
        """Read a line of JSON, and return one of its fields."""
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
            sent: int = await self._connection.call_unqueued(int, "push", call=self._number, content=content)
            data = data[sent:]

    async def close(self) -> None:
        await self._connection.call_unqueued(None, "hang_up", call=self._number)

    async def _pull(self) -> bytes | None:
        return await self._connection.call_unqueued(Base64Bytes | None, "pull", call=self._number)
