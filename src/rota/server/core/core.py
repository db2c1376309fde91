"""`Core`, which holds the store, the live runs, the hooks and every other part of the server."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any, TypeVar

from fastapi import APIRouter

from rota.server.core.audit import Audit
from rota.server.core.hooks import Hooks
from rota.server.core.live import LiveRuns
from rota.server.core.store.store import Store
from rota.server.core.tasks import FaultLog, Tasks, contained, keep_running

T = TypeVar("T")


class Core:
    """The server's parts, each found by its class, as in `core[Ledger]`."""

    def __init__(self, home: Path, store: Store) -> None:
        self.home, self.store = home, store
        self.hooks = Hooks()
        self.live = LiveRuns(store, self.hooks.on_run_changed)
        self.audit = Audit(store)
        self.faults = FaultLog(home)
        self.routers: list[tuple[str, APIRouter]] = []  # each with its prefix
        self.page_modules: list[str] = []
        self._parts: dict[type, Any] = {}
        self._tasks = Tasks()
        self.spawn = self._tasks.spawn

    def add(self, part: T) -> T:
        """Make a part available to routes, pages and the parts that are installed later, and return it."""
        self._parts[type(part)] = part
        return part

    def __getitem__(self, kind: type[T]) -> T:
        part: T = self._parts[kind]
        return part

    def add_routes(self, router: APIRouter, prefix: str = "/v1") -> None:
        self.routers.append((prefix, router))

    def add_pages(self, module: str) -> None:
        """Add a module of console pages by name. It is imported when the console is first opened."""
        self.page_modules.append(module)

    def rules_changed(self) -> None:
        """Tell the parts that depend on people, limits, grants or pools that one of those has changed."""
        for tell in self.hooks.on_rules_changed:
            tell()

    @asynccontextmanager
    async def running(self, start_listeners: Callable[[], Awaitable[None]]) -> AsyncIterator[None]:
        """Restore the last server's state, and run the loops for the length of the block.

        `start_listeners` connects to the pools' engines. Only the loss of the database ends the loops early.
        """
        self.hooks.freeze()
        async with AsyncExitStack() as stack:
            group = await stack.enter_async_context(asyncio.TaskGroup())
            stack.callback(group.create_task(self.store.journal.run()).cancel)
            stack.push_async_callback(self._tasks.close)
            for step in (*self.hooks.before_runs_restored, self.live.restore, *self.hooks.after_runs_restored):
                await result_of(step())
            await start_listeners()
            for step in self.hooks.after_pools_heard:
                with contained(step.__qualname__):
                    await result_of(step())
            for loop in self.hooks.loops:
                self.spawn(keep_running(loop))
            yield
            await self.store.journal.commit_if_possible()


async def result_of(value: T | Awaitable[T]) -> T:
    """Return the result of a hook's function, awaiting it if the function was a coroutine function."""
    return await value if inspect.isawaitable(value) else value
