"""Terminates stray machines: those that have the pool's tag and no attempt.

A sweep runs after each launch and teardown until all has been quiet for a while, and otherwise once a day.
"""

import asyncio
import logging
import time
from collections import ChainMap
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import TypeAdapter

from rota.engines.base import owner_tag
from rota.engines.cloud.messages import OWNER_TAG, Found
from rota.engines.cloud.skypilot import SkyPilot
from rota.engines.protocol import Unreachable
from rota.node.spool import Spool

log = logging.getLogger(__name__)


_WHERE = "made-in"

KEPT_DAYS = 7

_DAY = 86400
_SETTLED = 240  # by then, a request that was on its way when a launch was cut short has made its machine
_FILE = "sweeps.json"


@dataclass
class _State:
    regions: set[str] = field(default_factory=set)  # where there may be machines, whatever the pool's are now
    kept: dict[str, float] = field(default_factory=dict)  # until when, by attempt
    unstopped: set[str] = field(default_factory=set)  # those of them that the cloud has yet to stop
    stirred_at: float = 0  # when the latest launch or teardown began
    swept_at: float = 0  # when the latest sweep that found nothing began
    forgetful: bool = False  # the earlier file was damaged, so any stray may be one that was to be kept


_STATE = TypeAdapter(_State)


class Sweeper:
    def __init__(self, folder: Path, skypilot: SkyPilot, regions: Sequence[str], owned: Callable[[str], bool]) -> None:
        self._folder, self._skypilot, self._owned, self._regions = folder, skypilot, owned, set(regions)
        self._sweeping = asyncio.Lock()
        self.error = ""
        self.unseen: dict[str, str] = {}  # why, by each former region that the latest sweep could not look in
        try:
            self._state = _STATE.validate_json((folder / _FILE).read_bytes())
        except FileNotFoundError:
            self._state = _State()
        except (OSError, ValueError):
            self._state = _State(forgetful=True, stirred_at=time.time())

    @property
    def kept(self) -> list[str]:
        """The attempts whose stopped machines are kept for their results."""
        return [attempt for attempt, until in self._state.kept.items() if until > time.time()]

    @property
    def unsettled(self) -> bool:
        """Whether a later sweep may have a machine to terminate."""
        return bool(self._state.kept) or self._recently_active

    @property
    def is_due(self) -> bool:
        return self._recently_active or self._state.swept_at < time.time() - _DAY

    def expect_strays(self, keeping: str | None = None) -> None:
        """Record that sweeps are due, before the cloud is asked for anything. Raises OSError.

        `keeping` names an attempt whose machines are to be kept for their results.
        """
        self._state.stirred_at = time.time()
        self._state.regions |= self._regions
        if keeping:
            self._state.kept[keeping] = time.time() + KEPT_DAYS * _DAY
        self._save()

    def stop_later(self, attempt: str) -> None:
        """Have a sweep stop an attempt's machines, and keep them.

        They are stopped only once, since an admin may start them for their results.
        """
        self._state.unstopped.add(attempt)
        with suppress(OSError):
            self.expect_strays(keeping=attempt)

    async def run(self) -> None:
        """Sweep whenever that is due. A pool that is being added gets its first sweep when it is validated."""
        if not self._state.swept_at and not self._state.stirred_at:
            await asyncio.sleep(_SETTLED)
        while True:
            if self.is_due:
                try:
                    await self.sweep()
                except Unreachable as error:
                    log.warning("Stray cloud machines could not be looked for: %s", error)
            await asyncio.sleep(_SETTLED)

    async def sweep(self) -> None:
        """Sweep once. Raises Unreachable if any part failed, once it has done all that it can."""
        async with self._sweeping:
            failures = await self._sweep()
            with suppress(OSError):
                self._save()
            self.error = str(failures[0]) if failures else ""
            if failures:
                raise failures[0]

    @property
    def _recently_active(self) -> bool:
        return bool(self._state.stirred_at) and self._state.swept_at < self._state.stirred_at + _SETTLED

    async def _sweep(self) -> list[Unreachable]:
        state, began, once_kept = self._state, time.time(), set(self._state.kept)
        found, unreachable = await self._list_machines(sorted(state.regions | self._regions))
        self.unseen = {region: str(error) for region, error in unreachable.items() if region not in self._regions}
        failures = [error for region, error in unreachable.items() if region in self._regions]
        unowned = {each.attempt for each in found if not self._owned(each.attempt)}
        if state.forgetful:
            for attempt in unowned - once_kept:
                self.stop_later(attempt)
            state.forgetful = bool(unreachable)
        state.unstopped -= unowned - {each.attempt for each in found if each.running}
        strays = dict.fromkeys(unowned & state.unstopped, "stop") | dict.fromkeys(unowned - {*self.kept}, "terminate")
        for attempt, op in sorted(strays.items()):
            log.warning("The cloud machines of attempt %r belong to no run, and are being told to %s", attempt, op)
            try:
                regions = sorted({each.region for each in found if each.attempt == attempt})
                await self._skypilot.call(list[Found], op, attempt=attempt, regions=regions)
                state.unstopped.discard(attempt)
            except Unreachable as error:  # one that will not go must not shield the rest
                failures.append(error)
        over = once_kept - {*self.kept} if unreachable else once_kept - {each.attempt for each in found}
        state.kept = {attempt: until for attempt, until in state.kept.items() if attempt not in over}
        state.unstopped &= set(state.kept)
        if not strays and not failures:
            state.swept_at = began
            if not self._recently_active:
                state.regions = {each.region for each in found} | set(unreachable)
        return failures

    async def _list_machines(self, regions: list[str]) -> tuple[list[Found], dict[str, Unreachable]]:
        """Return the pool's machines, and the error of each region that cannot be asked.

        Such a region must not hide the others' machines.
        """
        try:
            return await self._skypilot.call(list[Found], "machines", regions=regions), {}
        except Unreachable as error:
            if len(regions) == 1:
                return [], {regions[0]: error}
        listings = [await self._list_machines([region]) for region in regions]
        return [each for found, _ in listings for each in found], dict(
            ChainMap(*(unreachable for _, unreachable in listings))
        )

    def _save(self) -> None:
        Spool(str(self._folder)).swap(_FILE, _STATE.dump_json(self._state), sync=True)


def require_original(folder: Path) -> None:
    """Raise Unreachable unless the pool's folder is where its tag was made.

    A copy of the server's folder has the same tag and the same run ids, so it would take the original's machines for
    its own, or for strays. Nothing tells a copy from a folder that has been moved, so an admin must.
    """
    here = _folder_identity(folder)
    if not (folder / _WHERE).exists():
        Spool(str(folder)).swap(_WHERE, here, sync=True)
    if (folder / _WHERE).read_bytes() != here:
        raise Unreachable(
            f"the server's folder has been copied or moved, so the machines tagged {OWNER_TAG}={owner_tag(folder)} "
            f"may be another server's. If that one is gone for good, delete {folder / _WHERE}. "
            "If not, add a pool with another name"
        )


def _folder_identity(folder: Path) -> bytes:
    machine = b""
    with suppress(OSError):
        machine = Path("/etc/machine-id").read_bytes().strip()
    return b"%s %d %s" % (machine, folder.stat().st_ino, bytes(folder.resolve()))
