"""What the four engines have in common: the base classes, and helpers for tasks, retries and attempt folders."""

import asyncio
import logging
import os
import pwd
import re
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection, Coroutine, Sequence
from contextlib import aclosing, suppress
from pathlib import Path
from typing import Any, TypeVar

from rota.engines import spools
from rota.engines.protocol import Chunk, Report, Unreachable
from rota.model.nodes import Inventory
from rota.model.people import Account
from rota.model.runs import AttemptId, Cause, Outcome
from rota.model.storage.volumes import Backing, Volume
from rota.node.spool import Spool
from rota.storage import quarantine

log = logging.getLogger(__name__)

T = TypeVar("T")


class BaseEngine(ABC):
    """The shared part of an `Engine`: its event queue, its logs, and defaults for the calls that few engines need.

    Each attempt has a spool, or the server's copy of a remote one, in `spool_folder` until it is released.
    """

    def __init__(self, home: Path, spool_folder: Path) -> None:
        self.home, self._spool_folder = home, spool_folder
        # `events` raises a queued Unreachable, and answers a queued None with a fresh inventory.
        self._events: asyncio.Queue[Report | Inventory | Unreachable | None] = asyncio.Queue()
        self._background = Background()

    @abstractmethod
    async def inventory(self) -> Inventory: ...

    async def login(self, account: Account) -> Sequence[str]:
        """Return no command: everyone's work goes in under the server's own credentials."""
        return ()

    async def drain(self, node: str, reason: str | None) -> None:  # noqa: B027
        """Do nothing: the planner keeps away from a drained node by itself, and a cloud pool has no standing nodes."""

    async def events(self) -> AsyncGenerator[Report | Inventory, None]:
        watching = asyncio.create_task(self._watch_inventory())
        try:
            while True:
                event = await self._events.get()
                if isinstance(event, Unreachable):
                    raise event
                yield await self.inventory() if event is None else event
        finally:
            await cancel_all([watching])

    def publish(self, report: Report) -> None:
        """Queue a report for `events`."""
        self._events.put_nowait(report)

    async def output(self, attempt: AttemptId, offset: int, follow: bool) -> AsyncGenerator[Chunk, None]:
        wakeups = self._log_wakeups(attempt) if follow else None
        async with aclosing(spools.read_log(self._logs(attempt), offset, wakeups)) as chunks:
            async for chunk in chunks:
                yield chunk

    async def output_size(self, attempt: AttemptId) -> int:
        return spools.output_size(self._logs(attempt))

    async def metrics(self, attempt: AttemptId) -> bytes:
        return await spools.metrics(self._logs(attempt))

    @abstractmethod
    def _is_tracked(self, attempt: AttemptId) -> bool:
        """Return whether the attempt has been started and not yet released."""

    def _log_wakeups(self, attempt: AttemptId) -> AsyncGenerator[Any, None] | None:
        """Return a generator that yields whenever the attempt's log may have grown, and ends when it cannot."""
        return None

    async def _watch_inventory(self) -> None:  # noqa: B027
        """Queue changes to the inventory, in an engine that polls for them only while `events` is being read."""

    def _spool(self, attempt: AttemptId) -> Spool:
        return Spool(f"{self._spool_folder}/{attempt}")

    def _logs(self, attempt: AttemptId) -> Spool:
        """Return the folder that has the attempt's log now. Release moves it from the spool to the archive."""
        return self._spool(attempt) if self._is_tracked(attempt) else spools.archived(self.home, attempt)

    def _discard_events(self) -> None:
        """Empty the queue. Whatever piled up in it is older than the reports that `attempts` is about to return."""
        while not self._events.empty():
            self._events.get_nowait()

    def _report_stopped(self, attempt: AttemptId) -> None:
        """Give an outcome to an attempt that was told to stop, but that this engine never had."""
        self.publish(Report(attempt, outcome=Outcome(Cause.STOPPED, time.time())))


class BaseStorage:
    """Defaults for a `Storage` whose volumes never move, and need no work to be resized."""

    async def locate_volume(self, volume: Volume) -> Backing | None:
        return None

    async def resize_volume(self, volume: Volume, account: Account) -> Backing | None:
        return None


class Reporter:
    """Publishes one attempt's report when it changes, and wakes those who follow the attempt's log."""

    def __init__(self, publish: Callable[[Report], None]) -> None:
        self._publish = publish
        self._changed = asyncio.Event()  # replaced at each update
        self._published: Report | None = None

    def update(self, report: Report) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
        if report != self._published:
            self._published = report
            self._publish(report)

    async def updates(self, is_over: Callable[[], bool]) -> AsyncGenerator[None, None]:
        """Yield now and after each update, until the attempt is over."""
        while not is_over():
            changed = self._changed
            yield
            await changed.wait()


class Background:
    """A set of tasks that run until it is closed.

    It holds references to them, which the event loop does not. Unlike in a TaskGroup, one that fails ends no other.
    """

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def close(self) -> None:
        await cancel_all(self._tasks)


async def cancel_all(tasks: Collection[asyncio.Task[Any]]) -> None:
    """Cancel the tasks, and wait until they have ended."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def first_of(*coroutines: Coroutine[None, None, T]) -> T:
    """Return the result of the coroutine that ends first. The others are cancelled, and waited for."""
    tasks = list(map(asyncio.create_task, coroutines))
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        await cancel_all(tasks)


async def all_of(*coroutines: Coroutine[None, None, T]) -> list[T]:
    """Run the coroutines at once, and return their results. If one raises, the others are cancelled."""
    tasks = list(map(asyncio.create_task, coroutines))
    try:
        return await asyncio.gather(*tasks)
    finally:
        await cancel_all(tasks)


async def wait_for_event(event: asyncio.Event, seconds: float | None = None) -> None:
    """Return when the event is set, or after that many seconds."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()


async def retry(
    step: Callable[[], Awaitable[T]],
    pause: float,
    errors: tuple[type[Exception], ...] = (Unreachable,),
    on_error: Callable[[Exception], None] | None = None,
) -> T:
    """Call `step` until it raises none of `errors`, with `pause` seconds between tries, and return its result."""
    while True:
        try:
            return await step()
        except errors as error:
            if on_error:
                on_error(error)
        await asyncio.sleep(pause)


def attempt_folders(home: Path, parent: Path) -> dict[AttemptId, Path]:
    """Return the folders in `parent` that are named for an attempt. Any other entry goes to quarantine."""
    found = {}
    for path in sorted(parent.iterdir()):
        if (name := re.fullmatch(r"([1-9][0-9]{0,17})\.([1-9][0-9]{0,8})", path.name)) and path.is_dir():
            found[AttemptId(int(name[1]), int(name[2]))] = path
        else:
            set_aside(home, path)
    return found


def set_aside(home: Path, path: Path) -> None:
    """Move a file or folder to quarantine, named for its place in the server's folder. A failure is only logged."""
    try:
        quarantine.move(home, path, "-".join(path.relative_to(home).parts))
    except OSError as error:
        log.error("%s cannot be set aside: %s", path, error.strerror)


def owner_tag(folder: Path) -> str:
    """Return the random tag that marks a pool's pods or machines. It is made in the pool's folder at first use."""
    if not (folder / "owner").exists():
        Spool(str(folder)).swap("owner", secrets.token_hex(4).encode(), sync=True)
    return (folder / "owner").read_text()


def account_of(who: int | str) -> Account | None:
    """Look up a Unix account by uid or name. None may also mean that the directory service is down."""
    try:
        entry = pwd.getpwuid(who) if isinstance(who, int) else pwd.getpwnam(who)
    except (KeyError, ValueError):
        if who != os.geteuid():
            return None
        # A container may run the server under a uid that has no name.
        return Account(str(who), os.geteuid(), os.getegid(), (), os.environ.get("HOME", "/"), "/bin/sh")
    groups = tuple(os.getgrouplist(entry.pw_name, entry.pw_gid))
    return Account(entry.pw_name, entry.pw_uid, entry.pw_gid, groups, entry.pw_dir, entry.pw_shell)
