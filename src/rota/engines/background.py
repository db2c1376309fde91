"""Work that goes on beside its starter, until that is closed."""

import asyncio
from collections.abc import Coroutine


class Background:
    """Holds its tasks, as the event loop does not. Unlike in a TaskGroup, one that fails ends no other."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self, work: Coroutine[None, None, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    async def close(self) -> None:
        """Cancels what is left, and waits for it."""
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
