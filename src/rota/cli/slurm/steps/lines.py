"""srun's connections to the supervisors of its job."""

from __future__ import annotations

import os
import socket

from rota.model.errors import NotAllowed, RotaError
from rota.supervisor.channel import Caller, proof

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from rota.client.calls import Json
    from rota.supervisor.reactor import Reactor

_CONNECT_TIMEOUT = 10


class Line:
    """Messages are kept until they are asked for, or until something listens."""

    def __init__(self, reactor: Reactor, connection: socket.socket) -> None:
        self._reactor = reactor
        self._inbox: list[Json] = []
        self._listener: Callable[[Json], None] = self._inbox.append
        self.caller = Caller(reactor, connection, lambda _, message: self._listener(message))
        self.send = self.caller.send

    def receive(self) -> Json:
        self._reactor.run(until=lambda: self._inbox or self.caller.closed)
        message = self._inbox.pop(0) if self._inbox else {"error": "Job/step already completing or completed"}
        if "error" in message:
            raise RotaError(message["error"])
        return message

    def listen(self, listener: Callable[[Json], None]) -> None:
        self._listener = listener
        while self._inbox:
            listener(self._inbox.pop(0))


class Allocation:
    """The job, as the supervisor on this node describes it."""

    def __init__(self, reactor: Reactor, spool: str) -> None:
        self.reactor, self._spool = reactor, spool
        self._spare: Line | None = self._connect_here()
        description = self._spare.receive()
        self.nodes: list[Json] = description["nodes"]
        self.variables: dict[str, str] = description["variables"]
        self.logs: list[str] = description["logs"]
        self.append: bool = description["append"]
        self.rank: int = description["rank"]
        self._secret: str = description["secret"]

    def line(self, rank: int) -> Line:
        """A new connection to the supervisor of that node."""
        if rank == self.rank and self._spare:
            line, self._spare = self._spare, None
            return line
        line = self._connect_here() if rank == self.rank else self._connect_peer(self.nodes[rank])
        line.receive()
        return line

    def _connect_here(self) -> Line:
        connection = socket.socket(socket.AF_UNIX)
        try:
            folder = os.open(self._spool, os.O_PATH)  # the socket's own path may be too long to connect to
            connection.connect(f"/proc/self/fd/{folder}/steps")
            os.close(folder)
        except PermissionError:
            raise NotAllowed("Access/permission denied") from None
        except OSError:
            raise RotaError("Job/step already completing or completed") from None
        return Line(self.reactor, connection)

    def _connect_peer(self, node: Json) -> Line:
        try:
            connection = socket.create_connection(tuple(node["address"]), _CONNECT_TIMEOUT)
        except OSError as error:
            raise RotaError(f"Node {node['name']} cannot be reached: {error.strerror or error}") from None
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        line = Line(self.reactor, connection)
        line.send({"proof": proof(self._secret, line.receive()["challenge"])})
        return line
