"""Removes the logs and samples of runs that ended long ago."""

import asyncio
import os
import time
from contextlib import suppress
from pathlib import Path

from rota.control.live import LiveRuns
from rota.control.samples import history_file
from rota.engines.spooled import archived
from rota.model.errors import NotFound, Unavailable
from rota.model.runs import Run
from rota.model.words import format_duration

_FILES = ("log", "log.stderr", "status")
_GONE = "logs/removed-until"  # its time is the latest at which a run whose log was removed can have ended


class Retention:
    def __init__(self, home: Path, live: LiveRuns, keep: float | None) -> None:
        """`keep` is in seconds from a run's end. None is for ever."""
        self._home, self._live, self._keep = home, live, keep

    def require_log(self, run: Run) -> None:
        with suppress(FileNotFoundError):
            swept = run.ended_at and run.attempts and run.ended_at <= (self._home / _GONE).stat().st_mtime
            if swept and not any(os.path.exists(archived(self._home, each.id).file("log")) for each in run.attempts):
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
        for folder in await asyncio.to_thread(_logs_older, self._home, before):
            run = self._live.find(run_id := int(folder.name.partition(".")[0]))
            if not run or (run.ended_at and run.ended_at < before):
                await asyncio.to_thread(_remove, folder, history_file(self._home, run_id))


def _logs_older(home: Path, before: float) -> list[Path]:
    return [log.parent for log in home.glob("logs/[0-9]*/[0-9]*.[0-9]*/log") if log.stat().st_mtime < before]


def _remove(folder: Path, samples: Path) -> None:
    samples.unlink(missing_ok=True)
    for name in _FILES:
        (folder / name).unlink(missing_ok=True)
    with suppress(OSError):
        folder.rmdir()
