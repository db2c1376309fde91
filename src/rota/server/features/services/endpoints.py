"""Balances requests among the replicas that are ready for them."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager, suppress

from rota.model.errors import RotaError, Unavailable
from rota.server.attempts.exec_endpoint import ExecEndpoints
from rota.server.core.live import LiveRuns

Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]

CONNECT_ERRORS = (OSError, RotaError)

_CONNECT_TIMEOUT = 15
_READY_TIMEOUT = 30  # for a replica to become ready, so that a restart looks like a slow answer
_RETRY_DELAY = 0.3


class Endpoint:
    """A place in a run to which requests can be sent. `target` is a port or a socket's path."""

    def __init__(self, live: LiveRuns, exec_endpoints: ExecEndpoints, run: int, target: int | str, token: str) -> None:
        self._live, self._exec_endpoints = live, exec_endpoints
        self.run, self.target, self.token = run, target, token
        self.ready = False
        self.requests = 0  # under way
        self.last_turn = 0
        self.check_requested = asyncio.Event()

    async def connect(self, target: int | None = None) -> Connection:
        if not (run := self._live.get(self.run)):
            raise ConnectionRefusedError(f"run {self.run} has ended")
        async with asyncio.timeout(_CONNECT_TIMEOUT):
            return await self._exec_endpoints.connect(run, target or self.target)

    def request_check(self) -> None:
        """Ask for a health check now, because a request has failed."""
        self.check_requested.set()


class Endpoints:
    """The endpoints that take requests for one route.

    `why_none` gives the error's text when there is none. `freed` is called with each that has finished its last
    request.
    """

    def __init__(self, why_none: Callable[[], str], freed: Callable[[Endpoint], None] = lambda _: None) -> None:
        self._why_none, self._freed = why_none, freed
        self._open: set[Endpoint] = set()
        self._opened = asyncio.Event()
        self._turns = itertools.count(1)
        self.expected = False  # an endpoint may be ready soon, so a request should wait for it

    def __bool__(self) -> bool:
        return bool(self._open)

    def offer(self, endpoint: Endpoint, offered: bool = True) -> None:
        """Add an endpoint to those that take requests, or with `offered` false remove it."""
        if offered:
            self._open.add(endpoint)
        else:
            self._open.discard(endpoint)
        if self._open:
            self._opened.set()
        else:
            self._opened.clear()

    async def wait(self, seconds: float) -> None:
        """Wait up to `seconds` for an endpoint to take requests."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not self._open:
                    await self._opened.wait()

    @asynccontextmanager
    async def one(self, failed: Collection[Endpoint] = ()) -> AsyncIterator[Endpoint]:
        """Give the least busy endpoint, taking turns among equals. Those that have `failed` this request come last."""
        if self._open and self._open.issubset(failed):
            await asyncio.sleep(_RETRY_DELAY)
        if not self._open and self.expected:
            await self.wait(_READY_TIMEOUT)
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
