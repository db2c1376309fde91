"""Puts control's parts together, and runs their loops."""

import asyncio
from collections.abc import AsyncIterator, Coroutine, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

from rota.control.arrays import Arrays
from rota.control.attempts import Attempts
from rota.control.dependencies import Dependents
from rota.control.explanations import Explanations
from rota.control.launches import Launches
from rota.control.listening import Listener
from rota.control.live import LiveRuns
from rota.control.people import People
from rota.control.pools import Pools
from rota.control.queue import Queue
from rota.control.runs import Runs
from rota.control.scheduler import Scheduler
from rota.control.streams import Streams
from rota.control.submissions import Submissions
from rota.engines.protocol import Engine
from rota.model.pools import Pool
from rota.store.store import Store


class Control:
    def __init__(self, home: Path, store: Store, engines: Mapping[Pool, Engine], grace: float) -> None:
        self.home, self.store = home, store
        self.live = live = LiveRuns(store)
        self.people = People(store, live)
        self.pools = Pools(engines, lambda: self.scheduler.rules_changed())
        self.queue = Queue(live)
        arrays = Arrays(live, store)
        launches = Launches(home, store, self.people, grace)
        self.attempts = Attempts(live, self.pools, launches, store.journal, self._spawn)
        self.scheduler: Scheduler = Scheduler(live, self.queue, self.pools, arrays, self.attempts)
        self.submissions = Submissions(home, store, live, self.pools, arrays, Dependents(live, arrays))
        self.runs = Runs(store, live, arrays, self.attempts)
        self.streams = Streams(live, arrays, self.pools)
        self.explanations = Explanations(self.pools, self.scheduler, self.attempts)
        self._group = asyncio.TaskGroup()
        self._tasks: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """A fault in any loop ends them all. Work goes on regardless, and the next server adopts it."""
        async with AsyncExitStack() as stack:
            for state in self.pools:
                await state.engine.open()
                stack.push_async_callback(state.engine.close)
            await stack.enter_async_context(self._group)
            stack.callback(self._cancel_tasks)
            self._spawn(self.store.journal.run())
            self.live.restore()
            listeners = [Listener(state, self.pools, self.live, self.attempts) for state in self.pools]
            for listener in listeners:
                self._spawn(listener.run())
            await asyncio.gather(*(listener.tried.wait() for listener in listeners))
            self._spawn(self.scheduler.run())
            yield
            await self.store.journal.commit_if_possible()

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        task = self._group.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _cancel_tasks(self) -> None:
        for task in self._tasks:
            task.cancel()
