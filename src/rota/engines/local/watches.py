"""Follows one attempt's supervisor to an outcome, and finds the outcome itself if the supervisor dies."""

import asyncio
import json
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from rota.engines import spooled
from rota.engines.links import checked
from rota.engines.local import leftovers
from rota.engines.local.leases import Lease
from rota.engines.local.orphans import sweep
from rota.engines.parcels import Depot, deliver
from rota.engines.protocol import Report
from rota.engines.volumes import LocalVolumes
from rota.model.runs import AttemptId, Cause, Outcome
from rota.storage import quarantine
from rota.storage.guard.client import verdict
from rota.supervisor.cgroups import Cgroup
from rota.supervisor.parcels import OUTPUTS, PARCEL
from rota.supervisor.spool import Spool, Status, boot_id, load_status

_NEEDED = {"pid", "started_at", "cause", "ended_at", "exit_code", "signal"}  # every release's status has these


@dataclass
class Watch:
    home: Path
    attempt: AttemptId
    spool: Spool
    cgroup: Cgroup
    lease: Lease
    tell: Callable[[Report], None]
    volumes: LocalVolumes
    status: Status = field(default_factory=Status)
    heard: asyncio.Event = field(default_factory=asyncio.Event)
    delivered: Outcome | None = None  # the outcome, with what became of its volumes and shipped outputs
    line: socket.socket | None = None

    @property
    def report(self) -> Report:
        report = spooled.report_of(self.attempt, self.status)
        return replace(report, outcome=self.delivered or report.outcome, cpu_ids=tuple(self.lease.cpu_ids))

    async def follow(self) -> None:
        """For as long as its supervisor lives."""
        line, self.line = self.line, None
        async for reply in spooled.replies_on(line) if line else spooled.replies(self.spool, op="watch"):
            await self._hear(load_status(reply))

    def last_status(self) -> Status:
        """Read the status that the supervisor left. A damaged one is set aside, and stands for an unknown result."""
        path, status = Path(self.spool.file("status")), None
        with suppress(FileNotFoundError, IsADirectoryError, ValueError, TypeError, AttributeError):
            status = _whole(json.loads(path.read_bytes()), self.spool)
        if status or not os.path.lexists(self.spool.file("control")):  # which is made as the supervisor is launched
            return status or Status()
        with suppress(OSError):
            quarantine.write(self.home, f"spool-{self.attempt}-status", path.read_bytes() if path.is_file() else b"")
        # It is charged for no longer than it is known to have run.
        ended_at = max((each.lstat().st_mtime for each in path.parent.iterdir() if each != path), default=0)
        note = "Its status file was damaged. Read its log, and requeue it if it had not finished."
        return Status(finishing=Cause.UNKNOWN, ended_at=ended_at, note=note)

    async def conclude(self, status: Status) -> None:
        """From the status that its supervisor left."""
        if status.finishing == Cause.UNKNOWN:
            await sweep(self.spool, self.cgroup)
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
        if (status.cause or status.finishing) and (why := verdict(self.spool)):
            status = replace(status, cause=status.cause and Cause.DISK_FULL, finishing=Cause.DISK_FULL, note=why)
        outcome = spooled.report_of(self.attempt, status).outcome
        if outcome and self.volumes.has(self.attempt):
            await self._hear(replace(status, cause=None, note="Its volumes are being flushed."))
            outcome = replace(outcome, unsent=await self.volumes.flush(self.attempt))
        if outcome and os.access(self.spool.file(PARCEL), os.F_OK):
            await self._hear(replace(status, cause=None, note="Its outputs are being brought back."))
            outputs, where = Path(self.spool.file(OUTPUTS)), str(Depot(self.home).folder(self.attempt.run))
            outcome = await deliver(self.home, self.attempt, outputs, outcome, where)
        self.status, self.delivered = status, outcome
        self.heard.set()
        self.tell(self.report)


def _whole(written: dict[str, object], spool: Spool) -> Status | None:
    """Return the status if it is as a supervisor could have written it. Raises ValueError for a wrong value."""
    status = checked(Status, written)
    Cause(status.cause or status.finishing or Cause.LOST)
    with suppress(OSError, ValueError, TypeError, AttributeError):  # damaged steps cost only themselves
        status = replace(status, steps=spool.status().steps)
    return status if written.keys() >= _NEEDED else None
