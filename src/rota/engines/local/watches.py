"""Follows one attempt's supervisor to an outcome.

If the supervisor dies, as in a crash or a reboot, this ends the processes that it left, finishes the stage-out of its
buckets, and finds the outcome itself.
"""

import asyncio
import fcntl
import json
import os
import signal
import socket
import sys
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from subprocess import Popen

import psutil

from rota.engines import spools
from rota.engines.local.launcher import BOOT
from rota.engines.local.leases import Lease
from rota.engines.local.spec import MARK
from rota.engines.protocol import Report
from rota.engines.remote.connection import checked
from rota.engines.uploads import UploadStore, deliver
from rota.engines.volumes import LocalVolumes
from rota.model.runs import AttemptId, Cause, Outcome
from rota.node import processes
from rota.node.buckets.plans import PLAN, BucketPlan
from rota.node.buckets.resume import add_to_log
from rota.node.folders import remove_tree
from rota.node.isolation import container
from rota.node.isolation.cgroups import Cgroup
from rota.node.spool import Spool, Status, boot_id, load_status
from rota.node.supervisor.uploads import ARCHIVE, OUTPUTS
from rota.storage import quarantine
from rota.storage.guard.client import verdict

_POLL_EVERY, _BETWEEN_MOUNTERS = 0.25, 5

_NEEDED = {"pid", "started_at", "cause", "ended_at", "exit_code", "signal"}  # every release's status has these
_RESTARTED = "Its machine was restarted."


@dataclass
class Watch:
    """The local engine's state for one attempt."""

    home: Path
    attempt: AttemptId
    spool: Spool
    cgroup: Cgroup
    lease: Lease
    publish: Callable[[Report], None]
    volumes: LocalVolumes
    status: Status = field(default_factory=Status)
    has_status: asyncio.Event = field(default_factory=asyncio.Event)
    delivered: Outcome | None = None  # the outcome, with what became of its volumes and shipped outputs
    connection: socket.socket | None = None

    @property
    def report(self) -> Report:
        report = spools.report_of(self.attempt, self.status)
        return replace(report, outcome=self.delivered or report.outcome, cpu_ids=tuple(self.lease.cpu_ids))

    async def follow(self) -> None:
        """Take each status that the supervisor sends, for as long as it lives."""
        connection, self.connection = self.connection, None
        async for reply in spools.replies_on(connection) if connection else spools.replies(self.spool, op="watch"):
            await self._update(load_status(reply))

    def last_status(self) -> Status:
        """Read the status that the supervisor left. A damaged one is set aside, and stands for an unknown result."""
        path, status = Path(self.spool.file("status")), None
        with suppress(FileNotFoundError, IsADirectoryError, ValueError, TypeError, AttributeError):
            status = _valid_status(json.loads(path.read_bytes()), self.spool)
        if not (status and status.pid) and (unsynced := _lost_with_power(self.spool, status)):
            return unsynced
        if status or not os.path.lexists(self.spool.file("control")):  # which is made as the supervisor is launched
            return status or Status()
        with suppress(OSError):
            quarantine.write(self.home, f"spool-{self.attempt}-status", path.read_bytes() if path.is_file() else b"")
        # It is charged for no longer than it is known to have run.
        ended_at = max((each.lstat().st_mtime for each in path.parent.iterdir() if each != path), default=0)
        note = "Its status file was damaged. Read its log, and requeue it if it had not finished."
        return Status(finishing=Cause.UNKNOWN, ended_at=ended_at, note=note)

    async def conclude(self, status: Status) -> None:
        """Bring the attempt to an outcome from the status that its supervisor left."""
        if status.finishing and not status.pid:  # it is not the supervisor's own, so nothing has been cleaned up
            await kill_orphans(self.spool, self.cgroup)
        if not (status.cause or status.finishing):
            rebooted = status.boot not in (None, boot_id())
            await self._update(replace(status, note="Its supervisor is gone, and its processes are being ended."))
            await kill_orphans(self.spool, self.cgroup)
            if rebooted:  # a file's time comes from a coarser clock, and so can be just before the start
                ended_at = max(self.spool.last_beat(), status.started_at or 0)
                status = replace(status, finishing=Cause.LOST, ended_at=ended_at, note=_RESTARTED)
            else:
                status = replace(status.ended_now(), finishing=Cause.LOST, note="Its supervisor died.")
        if not status.cause:
            async for sending in resume_stage_out(self.spool):
                await self._update(replace(status, sending=sending))
            status = replace(status, cause=status.finishing, unsent_in="")
        await self._update(status)

    async def _update(self, status: Status) -> None:
        """Publish a status. Before an outcome, the attempt's volumes are flushed and its outputs delivered."""
        if (status.cause or status.finishing) and (why := verdict(self.spool)):
            status = replace(status, cause=status.cause and Cause.DISK_FULL, finishing=Cause.DISK_FULL, note=why)
        outcome = spools.report_of(self.attempt, status).outcome
        if outcome and self.volumes.has(self.attempt):
            await self._update(replace(status, cause=None, note="Its volumes are being flushed."))
            outcome = replace(outcome, unsent=await self.volumes.flush(self.attempt))
        if outcome and os.access(self.spool.file(ARCHIVE), os.F_OK):
            await self._update(replace(status, cause=None, note="Its outputs are being brought back."))
            outputs, where = Path(self.spool.file(OUTPUTS)), str(UploadStore(self.home).folder(self.attempt.run))
            outcome = await deliver(self.home, self.attempt, outputs, outcome, where)
        self.status, self.delivered = status, outcome
        self.has_status.set()
        self.publish(self.report)


def _lost_with_power(spool: Spool, status: Status | None) -> Status | None:
    """Return the status for an attempt of an earlier boot whose supervisor's own never reached the disk, or else None.

    It may have run, so it is not started again as the same attempt. Nothing shows for how long, so it is not charged.
    """
    link, path = Path(spool.file(BOOT)), Path(spool.file("status"))
    if not link.is_symlink() or os.readlink(link) == boot_id():
        return None
    if not status and path.is_file() and path.read_bytes().strip(b"\0"):  # it was written, and damaged afterwards
        return None
    launched_at = link.lstat().st_mtime
    return Status(started_at=launched_at, ended_at=launched_at, finishing=Cause.LOST, note=_RESTARTED)


def _valid_status(written: dict[str, object], spool: Spool) -> Status | None:
    """Return the status if it is as a supervisor could have written it. Raises ValueError for a wrong value."""
    status = checked(Status, written)
    Cause(status.cause or status.finishing or Cause.LOST)
    with suppress(OSError, ValueError, TypeError, AttributeError):  # damaged steps cost only themselves
        status = replace(status, steps=spool.status().steps)
    return status if written.keys() >= _NEEDED else None


async def kill_orphans(spool: Spool, cgroup: Cgroup) -> None:
    """Kill what a dead supervisor left. It returns only when every process is gone, however long that takes."""
    by_mark = not cgroup.exists()  # an earlier server, with no cgroups, may have started it
    while pids := cgroup.pids() | (await asyncio.to_thread(_marked, spool.path) if by_mark else set()):
        cgroup.kill()
        processes.send(pids, signal.SIGKILL)
        await asyncio.sleep(0.05)
    cgroup.remove()
    with suppress(OSError, ValueError):  # a power loss may have cost the spec
        if (spec := spool.spec()).container and spool.status().boot == boot_id():
            container.stop(spec.container)
        await asyncio.to_thread(remove_tree, spec.runtime_folder)


def _marked(path: str) -> set[int]:
    """Return the pids of the processes whose environment names this spool, and of their descendants."""
    found = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.environ().get(MARK) == path:
                found |= {process.pid, *(child.pid for child in process.children(recursive=True))}
    return found


async def resume_stage_out(spool: Spool) -> AsyncGenerator[str, None]:
    """Send what a dead supervisor left to its buckets, and yield notes on the progress until all has arrived."""
    while plan := BucketPlan.read(spool):
        yield f"What it wrote to its buckets is kept in {plan.folder}, and is being sent."
        while _has_mounter(spool):  # noqa: ASYNC110  an earlier server started it
            await asyncio.sleep(_POLL_EVERY)
        message = {}
        reader, writer, mounter = await _start_mounter(spool)
        try:
            async for line in reader:
                message = json.loads(line)
                if note := message.get("note") or message.get("failed"):
                    yield note
                elif "say" in message:
                    add_to_log(spool, message["say"])
            await asyncio.to_thread(mounter.wait)
        finally:
            writer.close()
        failed = "drained" not in message and BucketPlan.read(spool)
        await asyncio.sleep(_BETWEEN_MOUNTERS if failed else 0)


async def _start_mounter(spool: Spool) -> tuple[asyncio.StreamReader, asyncio.StreamWriter, Popen[bytes]]:
    """Start a mounter with Popen, so that it outlives the server as asyncio's own processes do not."""
    ours, theirs = socket.socketpair()
    with theirs:
        command = [sys.executable, "-P", "-m", "rota.node.buckets.mounter", spool.path]
        mounter = Popen(command, stdin=theirs.fileno(), start_new_session=True)  # noqa: ASYNC220
    return *await asyncio.open_connection(sock=ours), mounter


def _has_mounter(spool: Spool) -> bool:
    """Return whether a mounter holds the lock on the spool's bucket plan."""
    try:
        with open(spool.file(PLAN)) as plan:
            fcntl.flock(plan, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
