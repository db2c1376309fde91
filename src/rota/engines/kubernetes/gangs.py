"""A gang: an attempt's pods. No work starts until all of them run, and when one ends the rest are stopped."""

import asyncio
import os
import secrets
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import TypeAdapter

from rota.engines import spools
from rota.engines.artifacts import keep_artifacts
from rota.engines.base import Reporter, cancel_all
from rota.engines.kubernetes.agent_connection import AgentConnection, Garbled
from rota.engines.kubernetes.cluster import ClusterConnection
from rota.engines.kubernetes.folders import RUN_FOLDER, outputs_on_claim, run_folder_on_claim
from rota.engines.kubernetes.manifests import ADDRESS, pod_name
from rota.engines.kubernetes.members import Member, PodPlacement
from rota.engines.kubernetes.spools import files_for
from rota.engines.kubernetes.symptoms import INTERRUPTED
from rota.engines.protocol import Launch, Rejected, Report
from rota.engines.uploads import deliver, undelivered
from rota.model.runs import AttemptId, Cause, Outcome
from rota.model.words import listed
from rota.node.pods import RCLONE, SPOOL
from rota.node.pods.agent import STRANDED
from rota.node.spool import Spool
from rota.node.supervisor.uploads import ARCHIVE, OUTPUTS

_RECORD, _RECORD_SIZE = "record", 8192
_KEEP_THEM = "Write to a bucket, or ask an admin to give the pool a scratch claim."
_SPREADS_TO_GANG = (Cause.LOST, Cause.OUT_OF_MEMORY, Cause.LAUNCH_FAILED)


@dataclass(frozen=True, slots=True)
class Record:
    """An attempt's record, by which a later server takes it over. It is stored beside the copy of the log."""

    nodes: tuple[str, ...]
    slots: tuple[str, ...]
    made_at: float
    shipped_to: str | None  # where its shipped folder is, in words
    grace: float
    time_limit: float | None
    begun: bool = False  # the job may have been started
    started_at: float | None = None
    outcome: Outcome | None = None
    drains: bool = False  # it can write to a bucket
    finishing: Outcome | None = None  # once no process of the job's is left in any of its pods
    uid: int | None = None  # its owner's
    remark: str = ""  # for its outcome
    has_pull_secret: bool = False

    @classmethod
    def of(cls, launch: Launch, cluster: ClusterConnection) -> "Record":
        """Return a new attempt's record. Raises Rejected if its pods would not be safe to make."""
        _require_own_groups(launch, cluster)
        claim = cluster.settings.scratch
        where = f"{run_folder_on_claim(cluster.owner, launch)} on claim {claim}" if claim else "its pod, which is gone"
        nodes = tuple(share.node for share in launch.shares)
        slots = tuple(slot for share in launch.shares for slot in share.slots)
        record = cls(nodes, slots, time.time(), where if launch.upload else None, launch.grace, launch.grant.time)
        record = replace(record, has_pull_secret=bool(launch.image_login))
        if lacking := [resource for resource, amount in cluster.rdma_for(launch).items() if not amount]:
            record = replace(record, remark=f"Its pods had no {listed(lacking)}: a node had none to spare for them.")
        return replace(record, uid=launch.account.uid, drains=not all(each.read_only for each in launch.buckets))

    @classmethod
    def read(cls, copy: Spool) -> "Record":
        """Read the record in an attempt's folder. Raises OSError or ValueError."""
        return _RECORDS.validate_json(Path(copy.file(_RECORD)).read_bytes())

    def make_folder(self, copy: Spool) -> None:
        spools.make_empty(copy)
        copy.write("log", b"")
        self.write(copy)

    def write(self, copy: Spool) -> None:
        """Write the record, and sync it once the job may have started. Until then, nothing is lost with it."""
        copy.swap(_RECORD, _RECORDS.dump_json(self).ljust(_RECORD_SIZE), sync=self.begun)

    def rewrite(self, copy: Spool) -> None:
        """Write the record, in place if the disk is full.

        With its pod gone and no outcome recorded, a job would be run again.
        """
        try:
            self.write(copy)
        except OSError:
            with open(copy.file(_RECORD), "r+b", buffering=0) as file:
                file.write(_RECORDS.dump_json(self).ljust(copy.size(_RECORD)))
                os.fsync(file.fileno())


_RECORDS = TypeAdapter(Record)


class Gang:
    overstay = 900.0  # for packing and sending outputs, beyond the grace period
    longest_stage_out = 86400.0  # its pods have their GPUs meanwhile, and nobody is charged

    def __init__(
        self,
        cluster: ClusterConnection,
        attempt: AttemptId,
        copy: Spool,
        record: Record,
        publish: Callable[[Report], None],
    ) -> None:
        self._cluster, self.attempt, self.copy, self.record = cluster, attempt, copy, record
        self._reporter = Reporter(publish)
        self.members: list[Member] = []
        self.turn = asyncio.Event()  # set when it may make its pods
        self._launch: Launch | None = None
        self._secret = secrets.token_hex(16)
        self._stopping = asyncio.Event()
        self._timed_out = False  # and its pods had to be deleted

    def make_members(self, launch: Launch | None = None, python_from: str | None = None) -> None:
        """Make a member for each node. With no launch, they take over the pods of an earlier server."""
        cluster, self._launch = self._cluster, launch
        deadline = time.monotonic() + cluster.settings.start_within
        manifests = cluster.manifests(launch, python_from) if launch else None
        for rank, node in enumerate(self.record.nodes):
            name = pod_name(cluster.owner, self.attempt, rank)
            placement = PodPlacement(self.attempt, rank, name, node, None if rank else self.copy, deadline)
            self.members.append(Member(cluster, self, placement, manifests[rank] if manifests else None))

    @property
    def begun(self) -> bool:
        return self.record.begun

    @property
    def staging_out(self) -> bool:
        return bool(self.record.finishing and not self.record.outcome)

    def report(self) -> Report:
        first = self.members[0].status
        note = next(filter(None, (member.note for member in self.members)), "" if first.cause else first.note[:1000])
        note = note or next(filter(None, (member.status.sending[:1000] for member in self.members)), "")
        finishing = self.record.finishing if self.staging_out else None
        own = replace(spools.report_of(self.attempt, first), note=note, finishing=finishing)
        return replace(own, started_at=self.record.started_at, outcome=self.record.outcome)

    def changed(self) -> None:
        """Bring the record up to date with the members, and publish the report."""
        if self.record.drains and any(member.finishing for member in self.members):
            self.stop()
            if not self.record.finishing and all(member.finishing for member in self.members):
                self._save(finishing=self.members[0].finishing)
        if not self.record.started_at and (self.members[0].status.started_at or self.members[0].status.cause):
            claimed = self.members[0].status.started_at or 0
            self._save(started_at=min(max(claimed, self.record.made_at), time.time()))
        self._reporter.update(self.report())

    def changes(self) -> AsyncGenerator[None, None]:
        """Yield now, and whenever the log may have grown, until the attempt is over."""
        return self._reporter.updates(lambda: bool(self.record.outcome))

    def stop(self) -> None:
        self._stopping.set()

    def retime(self, seconds: float | None) -> None:
        self._save(time_limit=seconds)

    async def run(self, home: Path) -> Outcome:
        """Run the attempt to its outcome. When this returns, all that its pods had is on the server's disk."""
        outcome = await self._deliver(home, await self._until_over())
        if self.record.remark and self.record.started_at:
            outcome = replace(outcome, remark=f"{outcome.remark} {self.record.remark}".strip())
        if self.record.drains and self.record.started_at and not outcome.drained:
            remark = f"{outcome.remark} Its latest writes to its buckets may have been lost with its pod."
            outcome = replace(outcome, remark=remark.strip())
        if self.members[0].status.cause and (uid := self.record.uid) is not None:
            claim, folder = self._cluster.settings.scratch, outputs_on_claim(self._cluster.owner, self.attempt.run, uid)
            if lack := await asyncio.to_thread(keep_artifacts, home, self.attempt.run, uid, self.copy):
                rest = f"The rest are in {folder} on claim {claim}." if claim else "The rest went with its pod."
                remark = f"{outcome.remark} Not all of its artifacts came back: {lack}. {rest}".strip()
                outcome = replace(outcome, remark=remark) if claim else undelivered(outcome, f"{remark} {_KEEP_THEM}")
        if nodes := [each.placement.node for each in self.members[1:] if each.status.note.endswith(STRANDED)]:
            lost = f"What it wrote to $ROTA_OUTPUTS on {listed(nodes)} went with the pods there. {_KEEP_THEM}"
            return undelivered(outcome, f"{outcome.remark} {lost}".strip())
        return outcome

    async def _deliver(self, home: Path, outcome: Outcome) -> Outcome:
        self.changed()
        outcome = replace(outcome, at=max(outcome.at, self.record.started_at or 0))
        if not (self.record.started_at and self.record.shipped_to):
            return outcome
        outputs = Path(self.copy.file(OUTPUTS))
        if not self.members[0].status.cause:
            await asyncio.to_thread(outputs.unlink, missing_ok=True)  # it is not whole
        outcome = await deliver(home, self.attempt, outputs, outcome, self.record.shipped_to)
        if self._cluster.settings.scratch:
            # Any other run may be requeued, to go on from its checkpoints.
            if (outcome.cause, outcome.exit_code, outcome.outputs_safe) == (Cause.EXITED, 0, True):
                await self.members[0].clear(RUN_FOLDER)
        elif len(self.members) > 1:
            remark = "Only its first node's files came back, since the pool has no scratch claim."
            return replace(outcome, remark=f"{outcome.remark} {remark}".strip())
        return outcome

    def conclude(self, outcome: Outcome) -> None:
        self._save(outcome=outcome)
        self.changed()

    async def stage(self, member: Member, agent: AgentConnection) -> Outcome | None:
        """Send a pod its spool and start its supervisor, or return an outcome if that cannot be done.

        The first pod goes last, since it starts the job.
        """
        if not (launch := self._launch):
            return Outcome(Cause.REQUEUED, time.time(), detail=INTERRUPTED)
        if ADDRESS not in member.environment:
            raise Garbled("it did not give its address")
        for each in self.members:
            await each.arrived.wait()
        rank, settings = member.placement.rank, self._cluster.settings
        found = [each.environment for each in self.members]
        for path, data in files_for(launch, rank, settings, found, self._secret).items():
            await agent.send("put", data, path=path, offset=0)
        if launch.buckets and launch.rclone:
            await agent.upload(Path(launch.rclone), RCLONE)
        if launch.upload and not (rank and settings.scratch):
            await agent.upload(launch.upload, f"{SPOOL}/{ARCHIVE}")
        if rank == 0:
            for each in self.members[1:]:
                await each.ready.wait()
            self._save(begun=True)
        await agent.send("begin")
        return None

    async def _until_over(self) -> Outcome:
        helpers = [asyncio.create_task(each) for each in (self._take_turn(), self._delete_if_overstaying())]
        members = [asyncio.create_task(member.run()) for member in self.members]
        tasks: list[asyncio.Task[object]] = [*members, asyncio.create_task(self._stopping.wait())]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            if not self.begun:
                return next((task.result() for task in members if task.done()), Outcome(Cause.STOPPED, time.time()))
            self.stop()
            tasks += [asyncio.create_task(member.stop()) for member in self.members]
            outcome = _combined_outcome(await asyncio.gather(*members))
            return replace(outcome, cause=Cause.TIMEOUT) if self._timed_out else outcome
        finally:
            await cancel_all([*tasks, *helpers])

    async def _take_turn(self) -> None:
        """Let the members make their pods, one gang at a time.

        Two gangs that each had a part of a ResourceQuota would wait for each other.
        """
        async with self._cluster.making if self._launch and len(self.members) > 1 else nullcontext():
            self.turn.set()
            for member in self.members:
                await member.made.wait()

    async def _delete_if_overstaying(self) -> None:
        """Delete the pods if they run on long after a stop or the time limit.

        A supervisor in a pod is its owner's process, so a job can keep it from ending the work.
        """
        overdue, every = 0.0, self.overstay / 10
        while overdue < self.record.grace + (self.longest_stage_out if self.staging_out else self.overstay):
            await asyncio.sleep(every)
            due = self._stopping.is_set() or self._is_past_limit()
            # While the cluster cannot be reached, nor can the pod's log be saved.
            overdue = overdue + every if due and not self._cluster.error else 0
        self._timed_out = not self._stopping.is_set()
        await asyncio.gather(*(self._cluster.delete(member.placement.pod) for member in self.members))

    def _is_past_limit(self) -> bool:
        started_at, limit = self.record.started_at, self.record.time_limit
        return bool(started_at and limit and time.time() > started_at + limit)

    def _save(self, **changes: object) -> None:
        self.record = replace(self.record, **changes)  # type: ignore[arg-type]
        with suppress(OSError):  # a full disk must not keep work from ending
            self.record.rewrite(self.copy)


def _require_own_groups(launch: Launch, cluster: ClusterConnection) -> None:
    """Refuse an image of a user's choice where its /etc/group could open other people's files in shared folders."""
    settings = cluster.settings
    if settings.any_image or not (settings.shared and launch.request.image) or launch.account.uid in (0, os.geteuid()):
        return
    if lax := [share.node for share in launch.shares if not cluster.has_strict_groups(share.node)]:
        raise Rejected(
            f"Node {lax[0]} would give it the groups of its image, which could open other people's files in the "
            "pool's shared folders. Leave out --image, or ask an admin for a runtime with supplementalGroupsPolicy, "
            "or to set any-image=yes on the pool."
        )


def _combined_outcome(outcomes: Sequence[Outcome]) -> Outcome:
    """Return the first node's outcome, with another node's cause if the first only failed because of that one."""
    first, *others = outcomes
    first = replace(first, drained=all(each.drained for each in outcomes))
    suffered = first.cause is Cause.STOPPED or (first.cause is Cause.EXITED and first.exit_code)
    if suffered and (other := next((each for each in others if each.cause in _SPREADS_TO_GANG), None)):
        return replace(
            first, cause=other.cause, detail=other.detail, no_gpu=other.no_gpu, broken_node=other.broken_node
        )
    return first
