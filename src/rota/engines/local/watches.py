"""Follows one attempt's supervisor to an outcome, and finds the outcome itself if the supervisor dies."""

import asyncio
import os
import socket
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from rota.engines import spooled
from rota.engines.local import leftovers
from rota.engines.local.leases import Lease
from rota.engines.local.orphans import sweep
from rota.engines.parcels import Depot, deliver
from rota.engines.protocol import Report
from rota.model.runs import AttemptId, Cause, Outcome
from rota.supervisor.cgroups import Cgroup
from rota.supervisor.parcels import OUTPUTS, PARCEL
from rota.supervisor.spool import Spool, Status, boot_id, load_status


@dataclass
class Watch:
    home: Path
    attempt: AttemptId
    spool: Spool
    cgroup: Cgroup
    lease: Lease
    tell: Callable[[Report], None]
    status: Status = field(default_factory=Status)
    heard: asyncio.Event = field(default_factory=asyncio.Event)
    delivered: Outcome | None = None  # a shipped job's outcome, with what became of its outputs
    line: socket.socket | None = None

    @property
    def report(self) -> Report:
        report = spooled.report_of(self.attempt, self.status)
        return replace(report, outcome=self.delivered) if self.delivered else report

    async def follow(self) -> None:
        """For as long as its supervisor lives."""
        line, self.line = self.line, None
        async for reply in spooled.replies_on(line) if line else spooled.replies(self.spool, op="watch"):
            await self._hear(load_status(reply))

    async def conclude(self, status: Status) -> None:
        """From the status that its supervisor left."""
        if not (status.cause or status.finishing):
            rebooted = status.boot not in (None, boot_id())
            await self._hear(replace(status, note="Its supervisor is gone, and its processes are being ended."))
            await sweep(self.spool, self.cgroup)
            if rebooted:  # a file's time comes from a coarser clock, and so can be just before the start
                ended_at = max(self.spool.last_beat(), status.started_at or 0)
                status = replace(status, finishing=Cause.LOST, ended_at=ended_at, note="Its machine was restarted.")
            else:
                status = replace(status.ended_now(), finishing=Cause.LOST, note="Its supervisor died.")
        if not status.cause:
            async for sending in leftovers.drain(self.spool):
                await self._hear(replace(status, sending=sending))
            status = replace(status, cause=status.finishing, unsent_in="")
        await self._hear(status)

    async def _hear(self, status: Status) -> None:
        outcome = spooled.report_of(self.attempt, status).outcome
        if outcome and os.access(self.spool.file(PARCEL), os.F_OK):
            await self._hear(replace(status, cause=None, note="Its outputs are being brought back."))
            outputs, where = Path(self.spool.file(OUTPUTS)), str(Depot(self.home).folder(self.attempt.run))
            self.delivered = await deliver(self.home, self.attempt, outputs, outcome, where)
        self.status = status
        self.heard.set()
        self.tell(self.report)
