"""A real in-process server and store, on a clock that skips ahead whenever nothing is happening.

No process can follow such a clock, so the engine here only reports what a test says has happened.
"""

import asyncio
import selectors
import time
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from unittest.mock import patch

from rota.engines.protocol import Abilities, Report
from rota.model.credits import CREDIT
from rota.model.gpus import Slot, SlotKind
from rota.model.limits import Scope
from rota.model.nodes import Inventory, Node, Reading
from rota.model.people import Principal
from rota.model.runs import Cause, Outcome
from rota.server.people.directory import Directory
from rota.server.pools.service import PoolAdmin
from rota.server.quotas.ledger import Ledger
from rota.server.quotas.limits import Limits
from rota.server.quotas.reports import Reports
from tests.support.in_process import serving

MINUTE, HOUR, DAY = 60, 3600, 86400
POOL = "far"
NODE = Node("n1", 64_000, 256 << 30, tuple(Slot(f"GPU-{index}", SlotKind("A100"), index) for index in range(4)))

_TICK = 1e-6  # a timer is due only once the clock has passed it


class _Skipping(selectors.DefaultSelector):
    elapsed = 0.0
    stepped = 0.0  # by which the wall clock has been set ahead

    def select(self, timeout=None):
        assert timeout is not None, "everything waits, and for no timer"
        self.elapsed += timeout + _TICK
        return super().select(0)


class _Loop(asyncio.SelectorEventLoop):
    def __init__(self, selector):
        super().__init__(selector)
        self.clock, self.time = selector, lambda: selector.elapsed

    def run_in_executor(self, _, function, *arguments):
        """Run the function in the loop itself, because the clock would not wait for a thread."""

        async def call():
            return function(*arguments)

        return self.create_task(call())


class ScriptedEngine:
    """An engine that runs nothing. An attempt starts at once, and lasts until its time limit, a stop, or `end`."""

    abilities = Abilities()
    storage = None

    def __init__(self):
        self.reports, self.notices = {}, []
        self.ran = {}  # the latest report of every attempt, released or not
        self._events = asyncio.Queue()

    def end(self, attempt, cause=Cause.EXITED, exit_code=0, at=None):
        report = self.reports.get(attempt, Report(attempt))
        if not report.outcome:
            self._report(replace(report, outcome=Outcome(cause, at or time.time(), exit_code)))

    def read(self, utilization):
        self._events.put_nowait(Inventory((NODE,), {slot.uuid: Reading(utilization) for slot in NODE.slots}))

    def _report(self, report):
        self.reports[report.attempt] = self.ran[report.attempt] = report
        self._events.put_nowait(report)

    async def open(self):
        self._events = asyncio.Queue()

    async def close(self):
        pass

    async def inventory(self):
        return Inventory((NODE,))

    async def attempts(self):
        return list(self.reports.values())

    async def events(self):
        while True:
            yield await self._events.get()

    async def start(self, launch):
        if launch.attempt not in self.reports:
            self._report(Report(launch.attempt, time.time()))
            if limit := launch.grant.time:
                end = time.time() + limit
                asyncio.get_running_loop().call_later(limit, self._time_out, launch.attempt, end)

    def _time_out(self, attempt, at):
        if attempt in self.reports:
            self.end(attempt, Cause.TIMEOUT, at=at)

    async def stop(self, attempt):
        self.end(attempt, Cause.STOPPED)

    async def send(self, attempt, message):
        self.notices.append(message.text)

    async def release(self, attempt):
        self.reports.pop(attempt, None)


class SimulatedServer:
    """A server on the simulated clock, where Ann, Ben and Cyd share four GPUs at a credit an hour each.

    Every method returns once the server has nothing left to do.
    """

    def __init__(self, home, loop):
        self.home, self.loop, self.engine = home, loop, ScriptedEngine()
        self.start()
        self.admin = self.server.me
        for name in ("ann", "ben", "cyd"):
            # They share the tests' Unix account, since nothing is run.
            directory = self.core[Directory]
            directory.put(replace(self.admin.person, id=directory.next_id(), name=name, admin=False))
        self.set_pool(**{"price.gpu": 1})

    def start(self):
        async def serve(ready):
            async with serving(self.home, self.engine) as server:
                ready.set_result(server)
                await asyncio.Event().wait()

        ready = self.loop.create_future()
        self._task = self.loop.create_task(serve(ready))
        self.server = self.do(ready)
        self.core = self.server.core

    def kill(self):
        """Stop the server abruptly, so that whatever it has not committed is lost."""
        for task in asyncio.all_tasks(self.loop):
            task.cancel()
        self.loop.run_until_complete(asyncio.wait([self._task]))

    def restart(self, after=0):
        self.kill()
        self.loop.run_until_complete(asyncio.sleep(after))
        self.start()

    def do(self, work):
        """Run a coroutine in the server's loop, and return its result."""
        try:
            return self.loop.run_until_complete(work)
        finally:
            self.loop.run_until_complete(asyncio.sleep(0.001))
            if self._task.done():
                self._task.result()

    def wait(self, seconds):
        self.do(asyncio.sleep(seconds))

    def step_clock(self, seconds):
        self.loop.clock.stepped += seconds

    def submit(self, user="ann", **options):
        self.server.me = Principal(self.core[Directory].person(user))
        return self.do(self.server.submit(**{"gpus": "1"} | options))

    def __getitem__(self, run):
        return self.server[run]

    def end(self, run, *outcome):
        self.engine.end(self[run].attempt.id, *outcome)
        self.wait(0)

    def set_pool(self, **settings):
        self.do(self.core[PoolAdmin].change(self.admin, POOL, _typed(settings)))

    def set_limits(self, scope, lasts=None, **settings):
        self.do(self.core[Limits].change(self.admin, scope, _typed(settings), lasts))

    def grant(self, scope, amount):
        self.do(self.core[Ledger].grant(self.admin, scope, round(amount * CREDIT), ""))

    def balance(self, scope):
        """Return the credits available, held and spent, to a ten-thousandth of a credit."""
        amounts = self.core[Ledger].balance(scope, time.time())
        return tuple(None if amount is None else round(amount / CREDIT, 4) for amount in amounts)

    def usage(self, by):
        totals = self.do(self.core[Reports].usage(self.admin, [by], {}))
        return {name: usage for (name,), usage in totals.items()}

    def costs(self, by):
        return {name: round(usage.cost / CREDIT, 4) for name, usage in self.usage(by).items()}


ANN, BEN, CYD = (Scope("user", name) for name in ("ann", "ben", "cyd"))


def _typed(settings):
    return {key: str(value) for key, value in settings.items()}


@contextmanager
def simulated_server(home):
    """Yield a SimulatedServer whose clock starts twelve hours before the end of January 2031."""
    selector, start = _Skipping(), datetime(2031, 1, 31, 12, tzinfo=UTC).timestamp()
    loop = _Loop(selector)
    with (
        patch("time.time", lambda: start + selector.elapsed + selector.stepped),
        patch("time.clock_gettime", lambda _: selector.elapsed),
    ):
        world = SimulatedServer(home, loop)
        try:
            yield world
        finally:
            world.kill()
            loop.close()
