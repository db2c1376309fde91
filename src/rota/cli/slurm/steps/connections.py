"""srun's connections to the supervisors of its job."""

from __future__ import annotations

import os
import socket

from rota.model.errors import NotAllowed, RotaError
from rota.node.channel import Caller, proof

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from rota.client.calls import Json
    from rota.node.reactor import Callback, Reactor

_CONNECT_TIMEOUT = 10
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 8


class _Busy(Exception):
    """The supervisor has all the steps that it can hold."""


class SupervisorConnection:
    """A connection to one supervisor. Messages queue until `receive` takes them or a listener is set."""

    def __init__(self, reactor: Reactor, connection: socket.socket) -> None:
        self._reactor = reactor
        self._inbox: list[Json] = []
        self._listener: Callable[[Json], None] = self._inbox.append
        self.caller = Caller(reactor, connection, lambda _, message: self._listener(message))
        self.send = self.caller.send

    def receive(self) -> Json:
        self._reactor.run(until=lambda: self._inbox or self.caller.closed)
        message = self._inbox.pop(0) if self._inbox else {"error": "Job/step already completing or completed"}
        if "busy" in message:
            self.caller.close()
            raise _Busy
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
        supervisor, description = self._retry_while_busy(lambda: self._open(None), lambda: None)
        supervisor.caller.close()
        self.nodes: list[Json] = description["nodes"]
        self.variables: dict[str, str] = description["variables"]
        # The SLURM_* variables of a run that is no Slurm job. An earlier release's supervisor sends none.
        self.slurm_variables: dict[str, str] = description.get("slurm_variables", {})
        self.logs: list[str] = description["logs"]
        self.append: bool = description["append"]
        self.rank: int = description["rank"]
        self._secret: str = description["secret"]

    def ask(self, rank: int, request: Json, on_delay: Callback = lambda: None) -> tuple[SupervisorConnection, Json]:
        """Send a request to the supervisor of the node of this rank. Return the new connection and the answer."""

        def attempt() -> tuple[SupervisorConnection, Json]:
            supervisor, _ = self._open(None if rank == self.rank else self.nodes[rank])
            supervisor.send(request)
            return supervisor, supervisor.receive()

        return self._retry_while_busy(attempt, on_delay)

    def _retry_while_busy(
        self, attempt: Callable[[], tuple[SupervisorConnection, Json]], on_delay: Callback
    ) -> tuple[SupervisorConnection, Json]:
        pause = _FIRST_PAUSE
        while True:
            try:
                return attempt()
            except _Busy:
                on_delay()
                self.reactor.run_for(pause * (1 + os.urandom(1)[0] / 256))  # so that many sruns do not retry at once
                pause = min(2 * pause, _LONGEST_PAUSE)

    def _open(self, peer: Json | None) -> tuple[SupervisorConnection, Json]:
        """Connect to a peer's supervisor, or to this node's for None. Return the connection and its greeting."""
        supervisor = self._connect_peer(peer) if peer else self._connect_here()
        return supervisor, supervisor.receive()

    def _connect_here(self) -> SupervisorConnection:
        connection = socket.socket(socket.AF_UNIX)
        try:
            folder = os.open(self._spool, os.O_PATH)  # the socket's own path may be too long to connect to
            connection.connect(f"/proc/self/fd/{folder}/steps")
            os.close(folder)
        except PermissionError:
            raise NotAllowed("Access/permission denied") from None
        except OSError:
            raise RotaError("Job/step already completing or completed") from None
        return SupervisorConnection(self.reactor, connection)

    def _connect_peer(self, node: Json) -> SupervisorConnection:
        try:
            connection = socket.create_connection(tuple(node["address"]), _CONNECT_TIMEOUT)
        except OSError as error:
            raise RotaError(f"Node {node['name']} cannot be reached: {error.strerror or error}") from None
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        supervisor = SupervisorConnection(self.reactor, connection)
        supervisor.send({"proof": proof(self._secret, supervisor.receive()["challenge"])})
        return supervisor
