"""The places that a request can be sent to, and the choice among them."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager, suppress

from rota.model.errors import RotaError, Unavailable
from rota.server.attempts.exec_endpoint import ExecEndpoints
from rota.server.core.live import LiveRuns

Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]

NO_WAY_IN = (OSError, RotaError)

_TO_CONNECT = 15
_PATIENCE = 30  # for a replica to become ready, so that a restart looks like a slow answer
_SECOND_CHANCE = 0.3


class Endpoint:
    def __init__(self, live: LiveRuns, exec_endpoints: ExecEndpoints, run: int, target: int | str, token: str) -> None:
        """`target` is a port or a socket's path."""
        self._live, self._exec_endpoints = live, exec_endpoints
        self.run, self.target, self.token = run, target, token
        self.ready = False
        self.requests = 0  # under way
        self.last_turn = 0
        self.doubted = asyncio.Event()

    async def connect(self, target: int | None = None) -> Connection:
        if not (run := self._live.get(self.run)):
            raise ConnectionRefusedError(f"run {self.run} has ended")
        async with asyncio.timeout(_TO_CONNECT):
            return await self._exec_endpoints.connect(run, target or self.target)

    def doubt(self) -> None:
        """A request failed, so it should be checked now."""
        self.doubted.set()


class Endpoints:
    def __init__(self, why_none: Callable[[], str], freed: Callable[[Endpoint], None] = lambda _: None) -> None:
        """`freed` is told of each that has just finished its last request."""
        self._why_none, self._freed = why_none, freed
        self._open: set[Endpoint] = set()
        self._opened = asyncio.Event()
        self._turns = itertools.count(1)
        self.expected = False  # one may open soon, and is worth a wait

    def __bool__(self) -> bool:
        return bool(self._open)

    def offer(self, endpoint: Endpoint, offered: bool = True) -> None:
        (self._open.add if offered else self._open.discard)(endpoint)
        (self._opened.set if self._open else self._opened.clear)()

    async def wait(self, seconds: float) -> None:
        """Until there is one, or the time is up."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not self._open:
                    await self._opened.wait()

    @asynccontextmanager
    async def one(self, failed: Collection[Endpoint] = ()) -> AsyncIterator[Endpoint]:
        """The least busy, in turn. Those that have `failed` this request come last."""
        if self._open and self._open.issubset(failed):
            await asyncio.sleep(_SECOND_CHANCE)
        if not self._open and self.expected:
            await self.wait(_PATIENCE)
        if not self._open:
            raise Unavailable(self._why_none())
        endpoint = min(self._open, key=lambda each: (each in failed, each.requests, each.last_turn))
        endpoint.requests, endpoint.last_turn = endpoint.requests + 1, next(self._turns)
        try:
            yield endpoint
        finally:
            endpoint.requests -= 1
            if not endpoint.requests:
                self._freed(endpoint)
