"""The two sides of a handover: a personal server gives the GPUs up, and the shared server takes them over."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from rota.client.addresses import has_shared_server
from rota.model.checks import Check, Health
from rota.model.errors import Refused
from rota.model.gpus import Slot
from rota.model.people import Person, Principal
from rota.model.requests import Grant, Request
from rota.model.runs import Run
from rota.model.states import State
from rota.server.core.live import LiveRuns
from rota.server.core.pool_state import PoolState
from rota.server.features.handover.model import Claim, Handover, publish
from rota.server.features.handover.survey import OFFERED
from rota.server.pools.registry import Pools

_SURVEY_EVERY = 2
_GIVEN_UP = "the shared server gives out this machine's GPUs now, so submit the run there"


class GivingUp:
    """A personal server's side."""

    def __init__(self, home: Path, pools: Pools, pool: PoolState, live: LiveRuns) -> None:
        self._file, self._pools, self._pool, self._live = home / OFFERED, pools, pool, live
        self._has_gpus = not has_shared_server()
        self._published: list[str] | None = None
        self._file.unlink(missing_ok=True)  # an earlier server's list says nothing of this one

    def taken(self, slots: Sequence[Slot]) -> dict[str, str]:
        """Give the GPUs up if it is time, and return those that are the shared server's. Simulated ones never are."""
        self._has_gpus = not has_shared_server() or (self._has_gpus and any(map(self._waits_for_gpus, self._live)))
        offered = [slot.uuid for slot in slots if self._has_gpus]
        if offered != self._published:
            with suppress(OSError):  # the shared server waits until this works
                publish(self._file, offered)
                self._published = offered
        return {slot.uuid: _GIVEN_UP for slot in slots if not (self._has_gpus or slot.simulated)}

    def on_run_changed(self, before: Run | None, after: Run) -> None:
        """Give the GPUs up as soon as the last waiting run has started."""
        has_left_queue = before and self._waits_for_gpus(before) and not self._waits_for_gpus(after)
        if has_left_queue and self._has_gpus and has_shared_server():
            self._pools.heard(self._pool, self._pool.inventory)

    def validate_submit(self, _person: Person, _request: Request, grant: Grant) -> None:
        if self._needs_gpus(grant) and has_shared_server() and self._has_real_gpus():
            raise Refused(
                "This is your personal server, and the shared server gives out this machine's GPUs.\n"
                "Submit the run there: unset ROTA_HOME, and leave out `personal`."
            )

    def checks(self, _principal: Principal) -> Iterator[Check]:
        if has_shared_server() and self._has_real_gpus():
            yield Check(
                "Shared server", Health.OK, "It gives out this machine's GPUs, so no new run here can have one."
            )

    def _has_real_gpus(self) -> bool:
        return any(not slot.simulated for node in self._pool.inventory.nodes for slot in node.slots)

    def _needs_gpus(self, grant: Grant) -> bool:
        return grant.pool == self._pool.pool.name and bool(grant.shape.gpus.count)

    def _waits_for_gpus(self, run: Run) -> bool:
        waits = run.state is State.PENDING or run.unadmitted > 0
        return waits and not run.hold and self._needs_gpus(run.grant)


class TakingOver:
    """The shared server's side."""

    def __init__(self, home: Path, pools: Pools, handover: Handover) -> None:
        self._home, self._pools, self._handover = home, pools, handover
        self._claims = dict.fromkeys(handover.servers, Claim())

    async def survey(self) -> None:
        """Ask each personal server which GPUs it has, and forget those that have none."""
        claims = {server: await asyncio.to_thread(server.claim) for server in self._claims}
        self._claims = {server: claim for server, claim in claims.items() if claim}
        if self._claims.keys() != claims.keys():
            with suppress(OSError):  # the next server asks them again
                replace(self._handover, servers=tuple(self._claims)).save(self._home)

    async def keep_surveying(self) -> None:
        while self._claims:
            await asyncio.sleep(_SURVEY_EVERY)
            before = self._claims
            await self.survey()
            if self._claims != before:
                await self._pools.refresh()

    def taken(self, slots: Sequence[Slot]) -> dict[str, str]:
        """Return the GPUs that personal servers still have."""
        reasons: dict[str, str] = {}
        for server, claim in self._claims.items():
            whose = f"{server.user}'s personal server"
            for slot in slots:
                if slot.uuid in claim.held:
                    reasons[slot.uuid] = f"a run of {whose} holds it"
                elif claim.offers(slot):
                    reasons.setdefault(slot.uuid, f"{whose} has yet to hand it over")
        return reasons

    def checks(self, _principal: Principal) -> Iterator[Check]:
        for server in self._claims:
            detail = f"{server.user}'s is finishing its runs. Its GPUs pass to this server as those end."
            yield Check("Personal server", Health.OK, detail)
