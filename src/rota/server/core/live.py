"""The runs that have not ended, held in memory, and the one place where any run changes."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

from rota.model.errors import Unavailable
from rota.model.runs import FIRST_ID, Rejoining, Run, share_parts
from rota.model.states import NEXT, State
from rota.server.core.hooks import Hook
from rota.server.core.store.attempt_pages import with_pages_stored
from rota.server.core.store.store import Store

log = logging.getLogger(__name__)

Observer = Callable[[Run | None, Run], None]


class LiveRuns:
    """Every change to a run goes through `add` or `update`, which save it and tell the observers."""

    def __init__(self, store: Store, observers: Hook[Observer]) -> None:
        self._store = store
        self._runs: dict[int, Run] = {}
        self._last_id = store.last_id(Run) or FIRST_ID - 1
        self._observers = observers
        self._untold: deque[tuple[Run | None, Run]] = deque()
        self._changes: dict[int, asyncio.Event] = {}

    def observe(self, observer: Observer) -> None:
        """Add an observer, which is called in order with the run before and after each change.

        It may make changes of its own.
        """
        self._observers.add(observer)

    def restore(self) -> None:
        """Load the runs that an earlier server left, and tell the observers of them as if they were new."""
        self._runs = {run.id: run for run in self._store.live_runs() if not run.state.ended}
        self._tell([(None, run) for run in self._runs.values()])

    def __iter__(self) -> Iterator[Run]:
        return iter(self._runs.values())

    def __len__(self) -> int:
        return len(self._runs)

    def __getitem__(self, run_id: int) -> Run:
        """Return the latest version of a run that is known to exist, ended or not."""
        if run := self.find(run_id):
            return run
        raise KeyError(run_id)

    def get(self, run_id: int) -> Run | None:
        """Return a live run, or None if it has ended."""
        return self._runs.get(run_id)

    def find(self, run_id: int) -> Run | None:
        """Return a run, live or ended, or None if there is none with this id."""
        return self._runs.get(run_id) or self._store.run(run_id)

    @property
    def next_id(self) -> int:
        return self._last_id + 1

    def at_the_back(self, run: Run) -> Run:
        """Return a copy of the run that queues behind all the runs submitted so far."""
        return replace(run, rejoined=Rejoining(self._last_id, time.time()))

    def skip_to_id(self, first: int) -> None:
        """Give no new run an id below `first`."""
        self._last_id = max(self._last_id, first - 1)

    def new_id(self) -> int:
        self._last_id += 1
        return self._last_id

    def add(self, run: Run) -> Run:
        return self._apply(None, share_parts(run))

    def update(self, run: Run) -> Run:
        before = self[run.id]
        if run.state is not before.state and run.state not in NEXT[before.state]:
            raise ValueError(f"run {run.id} cannot go from {before.state} to {run.state}")
        return self._apply(before, run)

    async def changed(self, run_id: int) -> None:
        """Wait for the run's next change."""
        await self._changes.setdefault(run_id, asyncio.Event()).wait()

    async def until(self, run_id: int, done: Callable[[State], bool], seconds: float) -> Run:
        """Wait up to `seconds` for the run's state to satisfy `done`, and return the run as it is then."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not done(self[run_id].state):
                    await self.changed(run_id)
        return self[run_id]

    def wake(self, run_id: int) -> None:
        """Wake whoever waits for the run to change."""
        if event := self._changes.pop(run_id, None):
            event.set()

    def _apply(self, before: Run | None, run: Run) -> Run:
        run = with_pages_stored(self._store.journal, run)
        if run.state.ended:
            self._runs.pop(run.id, None)
        else:
            self._runs[run.id] = run
        self._store.journal.put(run)
        self.wake(run.id)
        self._tell([(before, run)])
        return self[run.id]

    def _tell(self, changes: list[tuple[Run | None, Run]]) -> None:
        # A queue and not recursion, since one failure can cancel a chain of thousands.
        already_telling = bool(self._untold)
        self._untold += changes
        while self._untold and not already_telling:
            try:
                self._tell_all(*self._untold[0])
            except Unavailable as fault:
                # Only some observers have been told, so memory is inconsistent and must not reach the disk.
                self._store.journal.abandon(fault)
                raise
            finally:
                self._untold.popleft()

    def _tell_all(self, before: Run | None, run: Run) -> None:
        """Call every observer.

        An observer's error is only logged, since a restarted server would meet it again with the same run.
        """
        for observer in self._observers:
            try:
                observer(before, run)
            except Unavailable:
                raise
            except Exception:
                log.exception("%s failed for run %s", observer.__qualname__, run.id)
