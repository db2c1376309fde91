"""The state that all of a server's pages share, and the limits that keep browsers from taking its time."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakValueDictionary

from starlette.requests import Request
from starlette.responses import Response

from rota.model.errors import NotAllowed
from rota.server.core.core import Core
from rota.server.http.console.rendering import Templates
from rota.server.http.context import ServerInfo


class TooManyTries(NotAllowed):
    code = "too_many_tries"
    http_status = 429


class Throttle:
    """Lets each address fail a few times a minute."""

    most, period = 10, 60

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._since = clock, -math.inf
        self._failures: dict[str, int] = {}

    @contextmanager
    def attempt(self, address: str) -> Iterator[None]:
        """Count one attempt. It is a failure until it has succeeded, so that many at once gain nothing."""
        if (now := self._clock()) >= self._since + self.period:
            self._since, self._failures = now, {}
        failures = self._failures
        if failures.get(address, 0) >= self.most:
            raise TooManyTries("Too many sign-ins from this address have failed. Try again in a minute.")
        failures[address] = failures.get(address, 0) + 1
        yield
        failures[address] -= 1


class Pacer:
    """Spaces work out so that it takes a tenth of a core. Many open pages then slow only one another."""

    _SHARE, _LONGEST = 0.1, 1

    def __init__(self) -> None:
        self._turn = asyncio.Lock()

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        await self._turn.acquire()
        loop, began = asyncio.get_running_loop(), time.process_time()
        overdue = loop.call_later(self._LONGEST, self._turn.release)  # the work may be waiting for a slow cluster
        try:
            yield
        finally:
            if loop.time() < overdue.when():
                overdue.cancel()
                rest = (time.process_time() - began) * (1 / self._SHARE - 1)
                loop.call_later(min(rest, self._LONGEST), self._turn.release)


class Recent:
    """A cache of one text that is slow to make and the same for everyone. Concurrent callers share one result."""

    def __init__(self) -> None:
        self._making = asyncio.Lock()
        self._text, self._made_at = "", -math.inf

    async def get(self, make: Callable[[], Awaitable[str]], max_age: float) -> str:
        oldest = time.monotonic() - max_age
        if self._made_at < oldest:
            async with self._making:
                if self._made_at < oldest:
                    began = time.monotonic()
                    self._text, self._made_at = await make(), began
        return self._text


class Actions:
    """The answers to the latest actions that succeeded, so that a form which is sent twice is acted on once."""

    _KEPT = 2000
    _LARGEST = 4096  # bytes. An action answers with an address, so anything larger is a preview, which changes nothing.

    def __init__(self) -> None:
        self._began = time.monotonic()
        self._answers: dict[str, Response] = {}
        self._turns = WeakValueDictionary[str, asyncio.Lock]()

    async def once(self, key: str, act: Callable[[], Awaitable[Response]]) -> Response:
        """Return the earlier answer for this key, or else act. A second try waits for one that is under way."""
        async with self._turns.setdefault(key, asyncio.Lock()):
            answer = self._answers.get(key) or await act()
            if len(answer.body) <= self._LARGEST:
                self._answers[key] = answer
            if len(self._answers) > self._KEPT:
                del self._answers[next(iter(self._answers))]
            return answer

    def may_be_forgotten(self, key: str, age: float) -> bool:
        """Return whether an action that was first sent `age` seconds ago may have been done by an earlier server."""
        return key not in self._answers and key not in self._turns and age > time.monotonic() - self._began


class Notice(NamedTuple):
    """A message about what a form has done, which the next page shows once."""

    text: str
    secret: str | None = None
    warnings: Sequence[str] = ()


@dataclass(frozen=True)
class ConsoleState:
    core: Core
    server: ServerInfo
    templates: Templates
    sign_ins: Throttle = field(default_factory=Throttle)
    refreshes: Pacer = field(default_factory=Pacer)
    summary: Recent = field(default_factory=Recent)
    simulating: asyncio.Lock = field(default_factory=asyncio.Lock)
    actions: Actions = field(default_factory=Actions)
    notices: dict[str, Notice] = field(default_factory=dict)  # by session

    @staticmethod
    def of(request: Request) -> "ConsoleState":
        console: ConsoleState = request.app.state.console
        return console
