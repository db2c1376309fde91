"""Removes the logs, metrics and samples of runs that ended long ago."""

import asyncio
import os
import time
from contextlib import suppress
from pathlib import Path

from rota.control.live import LiveRuns
from rota.engines.spooled import archived
from rota.model.errors import NotFound, Unavailable
from rota.model.runs import Run
from rota.model.words import format_duration
from rota.storage import logs
from rota.supervisor.folders import remove_tree

_GONE = "logs/removed-until"  # its time is the latest at which a run whose log was removed can have ended


class Retention:
    def __init__(self, home: Path, live: LiveRuns, keep: float | None) -> None:
        """`keep` is in seconds from a run's end. None is for ever."""
        self._home, self._live, self._keep = home, live, keep

    def require_log(self, run: Run) -> None:
        """Raise NotFound if an ended run's log has been removed. An empty log has no file either, and passes."""
        archives = (archived(self._home, each.id).file("log") for each in run.attempts)
        if not (run.ended_at and run.attempts) or any(map(os.path.exists, archives)):
            return
        if logs.was_removed(self._home, run.id):
            raise NotFound(f"The log of run {run.label} has been removed, with `rota logs remove`.")
        with suppress(FileNotFoundError):
            if run.ended_at <= (self._home / _GONE).stat().st_mtime:
                rule = f" Logs are kept for {format_duration(self._keep)} (keep_logs)." if self._keep else ""
                raise NotFound(f"The log of run {run.label} has been removed.{rule}")

    async def run(self) -> None:
        while self._keep:
            with suppress(OSError, Unavailable):
                await self._sweep(time.time() - self._keep)
            await asyncio.sleep(min(self._keep, 3600))

    async def _sweep(self, before: float) -> None:
        marker = self._home / _GONE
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
                if _changed_at(group / logs.REMOVED) < before:
                    (group / logs.REMOVED).unlink(missing_ok=True)
                group.rmdir()


def _groups(home: Path) -> list[Path]:
    """Return the folders that each hold the logs or the samples of a thousand runs."""
    return [*home.glob("logs/[0-9]*"), *home.glob("samples/[0-9]*")]


def _older_in(group: Path, before: float) -> list[tuple[int, Path]]:
    archives = [(run, folder) for run, folder in logs.archives_in(group) if _changed_at(folder / "log") < before]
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
