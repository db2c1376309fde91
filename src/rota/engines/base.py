"""The calls about logs, for an engine whose attempts each have a spool, or a copy of one, on the server's disk.

Work that goes on beside its starter, until that is closed.

Lists the attempts in an engine's folder, and sets aside whatever else is there.

Unix accounts, as the system knows them.
"""

import asyncio
import logging
import os
import pwd
import re
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Coroutine
from contextlib import aclosing
from pathlib import Path
from typing import Any

from rota.engines import spools
from rota.engines.protocol import Chunk
from rota.model.people import Account
from rota.model.runs import AttemptId
from rota.node.spool import Spool
from rota.storage import quarantine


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


class SpooledLogs(ABC):
    async def output(self, attempt: AttemptId, offset: int, follow: bool) -> AsyncGenerator[Chunk, None]:
        growth = self._growth(attempt) if follow else None
        async with aclosing(spools.read_log(self._logs(attempt), offset, growth)) as chunks:
            async for chunk in chunks:
                yield chunk

    async def output_size(self, attempt: AttemptId) -> int:
        return spools.output_size(self._logs(attempt))

    async def metrics(self, attempt: AttemptId) -> bytes:
        return await spools.metrics(self._logs(attempt))

    @abstractmethod
    def _logs(self, attempt: AttemptId) -> Spool:
        """Where they are now, since release moves them."""

    @abstractmethod
    def _growth(self, attempt: AttemptId) -> AsyncGenerator[Any, None] | None:
        """Yields whenever its log may have grown, until it cannot."""


log = logging.getLogger(__name__)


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


def account_of(who: int | str) -> Account | None:
    """By uid or name. None may also mean that the directory is down."""
    try:
        entry = pwd.getpwuid(who) if isinstance(who, int) else pwd.getpwnam(who)
    except (KeyError, ValueError):
        if who != os.geteuid():
            return None
        # A container may run the server under a uid that has no name.
        return Account(str(who), os.geteuid(), os.getegid(), (), os.environ.get("HOME", "/"), "/bin/sh")
    groups = tuple(os.getgrouplist(entry.pw_name, entry.pw_gid))
    return Account(entry.pw_name, entry.pw_uid, entry.pw_gid, groups, entry.pw_dir, entry.pw_shell)
