"""Background tasks. An unexpected error ends only the task that met it, and `rota doctor` reports it."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager
from pathlib import Path

from rota.model.checks import Check, Health
from rota.model.errors import Unavailable
from rota.model.words import counted

log = logging.getLogger(__name__)

_FIRST_PAUSE, _LONGEST_PAUSE = 1, 60


class Tasks:
    """Background tasks that fail alone: an error in one is logged, and the others go on."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[None]] = set()

    def spawn(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._on_done)
        return task

    async def close(self) -> None:
        """Cancel the tasks that are left, and wait for them."""
        while self._tasks:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks)

    def _on_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            _log(error, "A background task failed")


async def keep_running(loop: Callable[[], Awaitable[None]]) -> None:
    """Run a loop until it returns, and start it again after each error."""
    pause = _FIRST_PAUSE
    while True:
        began = asyncio.get_running_loop().time()
        try:
            return await loop()
        except Exception as error:
            _log(error, f"{loop.__qualname__} failed, and will start again")
        lasted = asyncio.get_running_loop().time() - began
        await asyncio.sleep(pause := _FIRST_PAUSE if lasted > _LONGEST_PAUSE else min(2 * pause, _LONGEST_PAUSE))


@contextmanager
def contained(what: str) -> Iterator[None]:
    """Log an unexpected error as the failure of `what`, and go on. Unavailable is still raised."""
    try:
        yield
    except Unavailable:
        raise
    except Exception:
        log.exception("%s failed", what)


def unexpected(error: Exception) -> str:
    """Return a sentence about an error for a run's reason. Anyone may read that, so it has no details."""
    return f"Rota met an unexpected error ({type(error).__name__}). An admin finds the details in the server's log."


def _log(error: BaseException, message: str) -> None:
    if isinstance(error, Unavailable):
        log.warning("%s: %s", message, error)
    else:
        log.error(message, exc_info=error)


class FaultLog(logging.Handler):
    """Counts the unexpected errors that any part of the server has logged."""

    def __init__(self, home: Path) -> None:
        super().__init__(logging.ERROR)
        self._home, self._count, self._latest = home, 0, ""

    @contextmanager
    def listening(self) -> Iterator[None]:
        logging.getLogger("rota").addHandler(self)
        try:
            yield
        finally:
            logging.getLogger("rota").removeHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        if record.exc_info:
            self._count, self._latest = self._count + 1, record.getMessage()

    def checks(self) -> Iterator[Check]:
        if self._count:
            detail = f"The server has met {counted(self._count, 'unexpected error')}. The latest: {self._latest}."
            hint = f"This is a fault in Rota. {self._home / 'server.log'} has the details to report."
            yield Check("Faults", Health.WARNING, detail, hint)
