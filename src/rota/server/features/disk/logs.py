"""Removes ended runs' logs and metrics: when their owner or an admin asks, and with their samples after `keep_logs`.

logs/N/RUN.ATTEMPT/  an attempt's log and metrics, where N is RUN // 1000. One that printed nothing has no folder.
logs/N/removed       the ids of the runs whose logs were removed on request, one on each line
"""

import asyncio
import os
import re
import time
from collections.abc import Iterator, Set
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from rota.engines.spools import archived
from rota.model.errors import NotFound, Refused, Unavailable
from rota.model.people import Principal
from rota.model.requests import RunRef
from rota.model.runs import Run
from rota.model.words import format_duration
from rota.node.folders import remove_tree
from rota.server.core.audit import Audit
from rota.server.core.live import LiveRuns
from rota.server.core.permissions import require_owner, require_self
from rota.server.core.store.history import ended_runs
from rota.server.core.store.store import Store
from rota.server.people.directory import Directory
from rota.server.runs.arrays import Arrays

REMOVED = "removed"

_ARCHIVE = re.compile(r"(\d+)\.\d+")
_ARCHIVE_TIMEOUT = 5
_SWEEP_MARKER = "logs/removed-until"  # runs that ended before this file's mtime may have lost their logs


class Removed(NamedTuple):
    runs: int
    bytes: int


def archives_in(group: Path) -> Iterator[tuple[int, Path]]:
    """Yield each attempt's folder in one of the folders logs/N, with its run's id."""
    with suppress(FileNotFoundError, NotADirectoryError):
        for name in os.listdir(group):
            if match := _ARCHIVE.fullmatch(name):
                yield int(match[1]), group / name


def remove(home: Path, runs: Set[int]) -> Removed:
    """Remove the logs of those runs. Raises OSError."""
    count = size = 0
    for number in {run // 1000 for run in runs}:
        group, gone = home / "logs" / str(number), set()
        for run, folder in archives_in(group):
            if run in runs:
                size += sum(file.lstat().st_blocks * 512 for file in folder.glob("*"))
                remove_tree(folder)
                gone.add(run)
        if gone:  # only now, since the disk may have been full
            with (group / REMOVED).open("a") as file:
                file.writelines(f"{run}\n" for run in gone)
        count += len(gone)
    return Removed(count, size)


def was_removed(home: Path, run: int) -> bool:
    try:
        return b"%d" % run in (home / "logs" / str(run // 1000) / REMOVED).read_bytes().split()
    except OSError:
        return False


class LogRemoval:
    """Removes logs on request, for `rota logs remove`."""

    def __init__(self, home: Path, store: Store, arrays: Arrays, directory: Directory, audit: Audit) -> None:
        self._home, self._store, self._arrays, self._directory, self._audit = home, store, arrays, directory, audit
        self._lock = asyncio.Lock()  # so that removals take one of the shared threads at most

    async def of_run(self, principal: Principal, ref: RunRef) -> Removed:
        """Remove an ended run's logs. An array's id means each of its tasks that has ended."""
        require_owner(principal, self._arrays.find(RunRef(ref.id)), "remove the log of")
        run = self._arrays.find(ref)
        if run.request.array:
            return await self._remove(principal, run.label, await self._ended(run.owner, run.id, None))
        if not run.state.ended:
            raise Refused(f"Run {run.label} has not ended, and is still writing its log. Wait, or end it first.")
        until = time.monotonic() + _ARCHIVE_TIMEOUT  # its log is archived a moment after it has ended
        while run.attempts and os.access(f"{self._home}/spool/{run.attempts[-1].id}", os.F_OK):
            if time.monotonic() > until:
                break
            await asyncio.sleep(0.05)
        return await self._remove(principal, run.label, {run.id})

    async def of_person(self, principal: Principal, user: str | None, older_than: int | None) -> Removed:
        """Remove the logs of all a person's ended runs, or of those that ended over `older_than` seconds ago."""
        require_self(principal, user, "remove someone else's logs")
        person = principal.person if user is None else self._directory.person(user, past=True)
        runs = await self._ended(person.id, None, None if older_than is None else time.time() - older_than)
        age = "" if older_than is None else f", older than {format_duration(older_than)}"
        return await self._remove(principal, f"all of {person.name}'s{age}", runs)

    async def _ended(self, owner: int, array: int | None, before: float | None) -> set[int]:
        await self._store.journal.commit_if_possible()
        return await asyncio.to_thread(ended_runs, self._store.database, owner, array, before)

    async def _remove(self, principal: Principal, target: str, runs: set[int]) -> Removed:
        try:
            async with self._lock:
                removed = await asyncio.to_thread(remove, self._home, runs)
        except OSError as error:
            raise Unavailable(f"{error.filename} could not be removed or written: {error.strerror}.") from None
        await self._audit.record(principal, "logs remove", target, removed._asdict())
        return removed


class Retention:
    """Removes the logs, metrics and samples of runs that ended over `keep` seconds ago. None keeps them for ever."""

    def __init__(self, home: Path, live: LiveRuns, keep: float | None) -> None:
        self._home, self._live, self._keep = home, live, keep

    def require_log(self, run: Run) -> None:
        """Raise NotFound if an ended run's log has been removed. An empty log has no file either, and passes."""
        archives = (archived(self._home, each.id).file("log") for each in run.attempts)
        if not (run.ended_at and run.attempts) or any(map(os.path.exists, archives)):
            return
        if was_removed(self._home, run.id):
            raise NotFound(f"The log of run {run.label} has been removed, with `rota logs remove`.")
        with suppress(FileNotFoundError):
            if run.ended_at <= (self._home / _SWEEP_MARKER).stat().st_mtime:
                rule = f" Logs are kept for {format_duration(self._keep)} (keep_logs)." if self._keep else ""
                raise NotFound(f"The log of run {run.label} has been removed.{rule}")

    async def run(self) -> None:
        while self._keep:
            with suppress(OSError, Unavailable):
                await self._sweep(time.time() - self._keep)
            await asyncio.sleep(min(self._keep, 3600))

    async def _sweep(self, before: float) -> None:
        marker = self._home / _SWEEP_MARKER
        if not marker.exists() or marker.stat().st_mtime < before:  # raising keep_logs brings no log back
            marker.touch()
            os.utime(marker, (before, before))
        for group in await asyncio.to_thread(_groups, self._home):
            for run_id, path in await asyncio.to_thread(_older_in, group, before):
                # Files with no record, or whose record has no attempt, are of runs that a restore has forgotten.
                run = self._live.find(run_id)
                if run and run.attempts and run.ended_at and run.ended_at < before:
                    await asyncio.to_thread(_remove, path)
                else:
                    await asyncio.sleep(0)
            with suppress(OSError):
                if _changed_at(group / REMOVED) < before:
                    (group / REMOVED).unlink(missing_ok=True)
                group.rmdir()


def _groups(home: Path) -> list[Path]:
    """Return the folders that each hold the logs or the samples of a thousand runs."""
    return [*home.glob("logs/[0-9]*"), *home.glob("samples/[0-9]*")]


def _older_in(group: Path, before: float) -> list[tuple[int, Path]]:
    archives = [(run, folder) for run, folder in archives_in(group) if _changed_at(folder / "log") < before]
    samples = [file for file in group.glob("*.json") if file.stem.isdecimal() and _changed_at(file) < before]
    return archives + [(int(file.stem), file) for file in samples]


def _changed_at(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except OSError:
        return 0


def _remove(path: Path) -> None:
    if path.is_dir():
        remove_tree(path)
    else:
        path.unlink(missing_ok=True)
