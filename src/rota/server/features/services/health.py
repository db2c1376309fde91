"""HealthChecks one replica's health: whether it is ready for requests, and when it must be replaced."""

import asyncio
import math
import re
import time
from collections.abc import Callable
from contextlib import closing, suppress

from rota.model.errors import Refused
from rota.model.requests import Role
from rota.model.states import State
from rota.model.words import format_duration
from rota.server.attempts.exec_endpoint import NobodyListens
from rota.server.core.live import LiveRuns
from rota.server.features.services.endpoints import CONNECT_ERRORS, Endpoint

_MIN_INTERVAL = 0.05


class HealthChecks:
    def __init__(self, live: LiveRuns, endpoint: Endpoint, role: Role, changed: Callable[[], None]) -> None:
        self._live, self._endpoint, self._role, self._changed = live, endpoint, role, changed
        self.checked = False  # at least once, by this server
        self.ready_since: float | None = None
        self.error_text = ""

    async def until_unhealthy(self) -> str:
        """Check the replica through all its attempts, until it must be replaced. Return the reason."""
        while True:
            run = self._live[self._endpoint.run]
            if run.state is not State.RUNNING:
                await self._live.changed(run.id)
            elif reason := await self._while_running(len(run.attempts), run.attempts[-1].started_at):
                return reason

    async def _while_running(self, attempt: int, started_at: float | None) -> str | None:
        """Check one attempt until it stops running. Return a reason if the replica must be replaced."""
        health, began = self._role.health, time.monotonic()
        # A replica that an earlier server kept for so long was ready once, and gets no new time to start up.
        past_startup = time.time() - (started_at or math.inf) > health.startup
        failures, failing_since, self.ready_since = 0, began, None
        while self._runs(attempt):
            self._endpoint.check_requested.clear()
            passed, now = await self._check(), time.monotonic()
            if not self._runs(attempt):
                break
            if passed:
                failures, self.ready_since = 0, self.ready_since or now
            elif passed is not None:  # otherwise its engine could not be reached, which says nothing of it
                failures, failing_since = failures + 1, failing_since if failures else now
            self._set_ready(bool(passed) or (self._endpoint.ready and passed is not None))
            if passed is False and not self.ready_since and now - began > health.startup:
                return f"It was not ready within {format_duration(health.startup)}: {self.error_text}."
            # A failed request triggers an early check. Such checks must not use up the allowed failures at once.
            long_enough = now - failing_since >= (health.failures - 1) * health.period
            if passed is False and (self.ready_since or past_startup) and failures >= health.failures and long_enough:
                return f"It failed {failures} health checks in a row: {self.error_text}."
            await self._sleep(health.period if self.ready_since else min((now - began) / 10, health.period))
        return None

    def _runs(self, attempt: int) -> bool:
        run = self._live.get(self._endpoint.run)
        return bool(run and run.state is State.RUNNING and len(run.attempts) == attempt)

    def _set_ready(self, ready: bool) -> None:
        self._endpoint.ready, self.checked = ready, True
        self._changed()

    async def _sleep(self, seconds: float) -> None:
        await asyncio.sleep(_MIN_INTERVAL)
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds - _MIN_INTERVAL):
                await self._endpoint.check_requested.wait()

    async def _check(self) -> bool | None:
        """Return whether the replica is healthy, or None if it could not be reached to ask.

        One that is only slow keeps getting requests until it has failed enough checks to be replaced.
        """
        endpoint, health = self._endpoint, self._role.health
        for port in self._role.ports:
            try:
                reader, writer = await endpoint.connect(port)
            except (NobodyListens, Refused):
                continue
            except CONNECT_ERRORS as error:
                self.error_text = f"it cannot be reached: {str(error).rstrip('.') or 'no answer'}"
                return None
            with closing(writer):
                endpoint.target = port
                self.error_text = await self._http_check(reader, writer, health.path) if health.path else ""
            return not self.error_text
        if self._role.ports:
            self.error_text = "nothing listens on " + " or ".join(["$PORT", *map(str, self._role.ports[1:])])
            endpoint.ready = False
        return not self._role.ports

    async def _http_check(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, path: str) -> str:
        """GET the health path. Return what is wrong, or an empty string."""
        head = f"GET {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {self._role.token}\r\n"
        writer.write(f"{head}Connection: close\r\n\r\n".encode())
        status = None
        with suppress(OSError, ValueError):
            async with asyncio.timeout(self._role.health.timeout):
                if status := re.match(rb"HTTP/1\.[01] ([0-9]{3})", await reader.readline()):
                    await reader.read(1 << 16)  # a server that is hung up on mid-answer logs an error
        if not status:
            return f"GET {path} got no answer"
        if int(status[1]) < 400:
            return ""
        self._endpoint.ready = False
        return f"GET {path} gave status {int(status[1])}"
