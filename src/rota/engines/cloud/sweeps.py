"""Terminates machines that have the pool's tag and no attempt.

It looks after each launch and teardown until all has been quiet for a while, and else once a day.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import TypeAdapter

from rota.engines.cloud.orders import Found
from rota.engines.cloud.skypilot import SkyPilot
from rota.engines.protocol import Unreachable
from rota.supervisor.spool import Spool

log = logging.getLogger(__name__)

KEPT_DAYS = 7

_DAY = 86400
_SETTLED = 240  # by then, a request that was on its way when a launch was cut short has made its machine
_FILE = "sweeps.json"


@dataclass
class _Notes:
    regions: set[str] = field(default_factory=set)  # all that the pool has ever had
    kept: dict[str, float] = field(default_factory=dict)  # until when, by attempt
    unstopped: set[str] = field(default_factory=set)  # those of them that the cloud has yet to stop
    stirred_at: float = 0
    swept_at: float = 0  # when the latest sweep that found nothing began


_NOTES = TypeAdapter(_Notes)


class Sweeper:
    def __init__(self, folder: Path, skypilot: SkyPilot, regions: Sequence[str], owned: Callable[[str], bool]) -> None:
        self._folder, self._skypilot, self._owned, self._regions = folder, skypilot, owned, set(regions)
        self._sweeping = asyncio.Lock()
        self.trouble = ""
        try:
            self._notes = _NOTES.validate_json((folder / _FILE).read_bytes())
        except (OSError, ValueError):
            self._notes = _Notes()

    @property
    def kept(self) -> list[str]:
        return [attempt for attempt, until in self._notes.kept.items() if until > time.time()]

    @property
    def is_due(self) -> bool:
        notes = self._notes
        return notes.swept_at < max(notes.stirred_at + _SETTLED, time.time() - _DAY)

    def expect_strays(self, keeping: str | None = None) -> None:
        """Call it before the cloud is asked for anything. Raises OSError."""
        self._notes.stirred_at = time.time()
        self._notes.regions |= self._regions
        self._notes.kept |= {keeping: time.time() + KEPT_DAYS * _DAY} if keeping else {}
        self._save()

    def stop_later(self, attempt: str) -> None:
        """Only once, since an admin may start a kept machine for its results."""
        self._notes.unstopped.add(attempt)
        self._notes.stirred_at = time.time()
        with suppress(OSError):
            self._save()

    async def run(self) -> None:
        """A pool that is being added has its first sweep from whoever vets it."""
        if not self._notes.swept_at and not self._notes.stirred_at:
            await asyncio.sleep(_SETTLED)
        while True:
            if self.is_due:
                try:
                    await self.sweep()
                except Unreachable as error:
                    log.warning("Stray cloud machines could not be looked for: %s", error)
            await asyncio.sleep(_SETTLED)

    async def sweep(self) -> None:
        """Raises Unreachable."""
        async with self._sweeping:
            try:
                await self._sweep(sorted(self._notes.regions | self._regions))
            except Unreachable as error:
                self.trouble = str(error)
                raise
            self.trouble = ""

    async def _sweep(self, regions: list[str]) -> None:
        began, found = time.time(), await self._skypilot.call(list[Found], "machines", regions=regions)
        unowned, kept = {each.attempt for each in found if not self._owned(each.attempt)}, set(self.kept)
        strays = dict.fromkeys(unowned & self._notes.unstopped, "stop") | dict.fromkeys(unowned - kept, "terminate")
        failures = []
        for attempt, op in sorted(strays.items()):
            log.warning("The cloud machines of attempt %r belong to no run, and are being told to %s", attempt, op)
            try:
                await self._skypilot.call(list[Found], op, attempt=attempt, regions=regions)
                self._notes.unstopped.discard(attempt)
            except Unreachable as error:  # one that will not go must not shield the rest
                failures.append(error)
        if not strays:
            self._notes.swept_at = began
            self._notes.kept = {attempt: self._notes.kept[attempt] for attempt in self.kept}
            self._notes.unstopped &= set(self._notes.kept)
        with suppress(OSError):
            self._save()
        if failures:
            raise failures[0]

    def _save(self) -> None:
        Spool(str(self._folder)).swap(_FILE, _NOTES.dump_json(self._notes), sync=True)
