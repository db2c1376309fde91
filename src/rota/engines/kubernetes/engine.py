"""Runs each attempt as a gang of pods, and keeps a copy of its log on the server.

pods/POOL/owner     marks the pool's pods, so that several pools and servers can share a namespace
pods/POOL/ATTEMPT/  the attempt's record and log
"""

import asyncio
import logging
import shutil
import socket
import time
import zlib
from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from rota.engines import base, spools, zipapp
from rota.engines.base import BaseEngine, wait_for_event
from rota.engines.exec_client import NO_EXEC_ENDPOINT, Bridges
from rota.engines.kubernetes import agent_connection, capacity
from rota.engines.kubernetes.cluster import ClusterConnection
from rota.engines.kubernetes.dry_run import DryRun
from rota.engines.kubernetes.gangs import Gang, Record
from rota.engines.kubernetes.objects import Machine, Pod
from rota.engines.kubernetes.settings import read_settings
from rota.engines.kubernetes.spools import abilities_of
from rota.engines.kubernetes.storage import KubernetesStorage
from rota.engines.kubernetes.symptoms import WITHOUT_PYTHON
from rota.engines.protocol import Launch, Message, Rejected, Report, TimeLimit, Unreachable
from rota.model.checks import Check, Health
from rota.model.nodes import Inventory
from rota.model.pools import Pool
from rota.model.runs import AttemptId, Cause, Outcome
from rota.node.spool import Spool

log = logging.getLogger(__name__)

_SETTLE = 0.1  # a busy cluster's changes are taken together
_DELETE_TIMEOUT = 20  # a pod on a lost node never goes
_POLICY_EVERY, _POLICY_RETRY = 600, 10


class KubernetesEngine(BaseEngine):
    def __init__(self, home: Path, pool: Pool) -> None:
        super().__init__(home, home / "pods" / pool.name)
        self._name, self._settings = pool.name, read_settings(pool)
        self._image = pool.image
        self.abilities = abilities_of(self._settings)
        self._gangs: dict[str, Gang] = {}  # by attempt, as its pods' label has it
        self._without_python: set[str] = set()  # the images that have been seen to lack it
        self._deleting: set[str] = set()  # the pods that are being deleted
        self._full: set[str] = set()  # nodes, as of the latest inventory
        self._inventory_timer: asyncio.TimerHandle | None = None
        self._bridges = Bridges()
        self._policy_tried, self._policy_in_doubt = asyncio.Event(), asyncio.Event()

    async def open(self) -> None:
        for folder in (self.home / "logs", self._spool_folder.parent, self._spool_folder):
            folder.mkdir(mode=0o700, exist_ok=True)
        owner = base.owner_tag(self._spool_folder)
        program = await asyncio.to_thread(zlib.compress, zipapp.build(self.home).read_bytes())
        self._cluster = ClusterConnection(self._settings, owner, program, self._on_change)
        self._dry_run = DryRun(self._cluster, self._image)
        self.storage = KubernetesStorage(self.home, self._settings, self._cluster.api)
        for folder in self._spool_folder.glob("[0-9]*.[0-9]*"):
            try:
                attempt, record = AttemptId(*map(int, folder.name.split("."))), Record.read(Spool(str(folder)))
            except FileNotFoundError:  # an earlier server died while it made this, and before any pod
                shutil.rmtree(folder, ignore_errors=True)
            except (OSError, ValueError, TypeError):
                base.set_aside(self.home, folder)
            else:
                self._track(attempt, record)
        self._background.start(self._cluster.nodes.keep())
        self._background.start(self._cluster.pods.keep())
        self._background.start(self._follow_policy())

    async def close(self) -> None:
        await self._bridges.close()
        await self._background.close()
        await self._cluster.api.close()

    async def validate(self) -> None:
        await self._cluster.validate()
        await self._policy_tried.wait()
        await self._dry_run.validate()
        self._refresh_soon()

    async def inventory(self) -> Inventory:
        await self._policy_tried.wait()
        cluster = await self._seen()
        # A pod in stage-out still has its GPUs, though its attempt is over.
        staging_out = {name for name, gang in self._gangs.items() if gang.staging_out}
        others = (pod for pod in cluster.pods.items.values() if not cluster.owns(pod) or pod.attempt in staging_out)
        holders = (gang for gang in self._gangs.values() if not (gang.record.outcome or gang.staging_out))
        held = {slot for gang in holders for slot in gang.record.slots}
        self._full = cluster.full_nodes()
        machines = cluster.policy.apply(cluster.nodes.items.values())
        machines = [capacity.as_full(each) if each.name in self._full else each for each in machines]
        found, bounds = capacity.inventory(machines, self._settings.shapes, others, held), cluster.policy.limits.bounds
        return replace(found, nodes=tuple(replace(node, bounds=bounds) for node in found.nodes))

    async def attempts(self) -> Sequence[Report]:
        await self._seen()
        self._discard_events()
        return [gang.report() for gang in self._gangs.values()]

    async def start(self, launch: Launch) -> None:
        if launch.volumes:
            await self._wait_until_deleted(set(self._deleting))
        if str(launch.attempt) in self._gangs:
            return
        if launch.grant.image == self._image:  # it is everyone's, and may be on the nodes with no registry behind it
            launch = replace(launch, logins={})
        record = Record.of(launch, self._cluster)
        if login := launch.image_login:
            await self._cluster.make_pull_secret(launch.attempt, login)
        try:
            record.make_folder(self._spool(launch.attempt))
        except OSError as error:
            raise Unreachable(f"no place could be made for its log: {error.strerror}") from error
        self._track(launch.attempt, record, launch)

    async def stop(self, attempt: AttemptId) -> None:
        if gang := self._gangs.get(str(attempt)):
            gang.stop()
        else:
            self._report_stopped(attempt)

    async def send(self, attempt: AttemptId, message: Message) -> None:
        if (gang := self._gangs.get(str(attempt))) and gang.begun and not gang.record.outcome:
            if isinstance(message, TimeLimit):
                gang.retime(message.seconds)
            await gang.members[0].ask(spools.request_for(message))

    async def enter(self, attempt: AttemptId) -> socket.socket:
        if not ((gang := self._gangs.get(str(attempt))) and gang.begun) or gang.record.outcome:
            raise Rejected(NO_EXEC_ENDPOINT)
        return await agent_connection.open_tunnel(self._cluster.api, gang.members[0].placement.pod, self._bridges)

    async def release(self, attempt: AttemptId) -> None:
        if not ((gang := self._gangs.get(str(attempt))) and gang.record.outcome):
            return
        if gang.record.has_pull_secret:
            await self._cluster.delete_pull_secret(attempt)
        if str(attempt) in self._gangs:  # another call may have overtaken this one
            spools.release(self.home, attempt, gang.copy)
            del self._gangs[str(attempt)]

    async def checks(self) -> Sequence[Check]:
        name, settings = self._name, self._settings
        try:
            await self.validate()
            checks = [Check(f"pool {name}", Health.OK, f"Rota may run pods in namespace {settings.namespace}.")]
        except Rejected as refusal:
            checks = [Check(f"pool {name}", Health.ERROR, *str(refusal).splitlines())]
        if not (settings.scratch or settings.shared):
            detail = "No folder outlasts a pod, so a job that is requeued starts afresh."
            checks.append(Check(f"pool {name} storage", Health.WARNING, detail, f"rota pool set {name} scratch=CLAIM"))
        offered = {resource for node in self._cluster.nodes.items.values() for resource in +node.allocatable}
        if not settings.rdma and (rdma := min(filter(capacity.RDMA_RESOURCE.search, offered), default=None)):
            detail = f"Its nodes offer {rdma}, but no pod asks for it, so jobs on several nodes talk over TCP."
            checks.append(Check(f"pool {name} network", Health.WARNING, detail, f"rota pool set {name} rdma={rdma}"))
        return checks

    async def _follow_policy(self) -> None:
        """Learn what the cluster's admission does to pods, and again now and then, and after a failed start."""
        await self._cluster.nodes.tried.wait()
        while True:
            known, whole = self._cluster.policy, False
            with suppress(Rejected, Unreachable):  # `rota doctor` reports either
                whole = await self._dry_run.learn_policy()
            self._policy_tried.set()
            if self._cluster.policy != known:
                self._refresh_soon()
            await wait_for_event(self._policy_in_doubt, _POLICY_EVERY if whole else _POLICY_RETRY)
            self._policy_in_doubt.clear()

    async def _seen(self) -> ClusterConnection:
        """Return the cluster once it has been listed. Raises Unreachable if the copies may be out of date."""
        await self._cluster.nodes.tried.wait()
        await self._cluster.pods.tried.wait()
        if error := self._cluster.error:
            raise Unreachable(error)
        return self._cluster

    async def _wait_until_deleted(self, pods: set[str]) -> None:
        """Wait a while for these pods to go.

        While an ended attempt's pod has a disk mounted, that can go neither to another node nor to another group.
        """
        with suppress(TimeoutError):
            async with asyncio.timeout(_DELETE_TIMEOUT):
                while pods & self._deleting:  # noqa: ASYNC110
                    await asyncio.sleep(_SETTLE)

    def _is_tracked(self, attempt: AttemptId) -> bool:
        return str(attempt) in self._gangs

    def _log_wakeups(self, attempt: AttemptId) -> AsyncGenerator[None, None] | None:
        return gang.changes() if (gang := self._gangs.get(str(attempt))) else None

    def publish(self, report: Report) -> None:
        if (gang := self._gangs.get(str(report.attempt))) and gang.record.drains:
            self._events.put_nowait(None)  # its slots count as someone else's during stage-out, and then as free
        super().publish(report)

    def _track(self, attempt: AttemptId, record: Record, launch: Launch | None = None) -> None:
        gang = self._gangs[str(attempt)] = Gang(self._cluster, attempt, self._spool(attempt), record, self.publish)
        image = launch.grant.image if launch else None
        lent = image in self._without_python
        gang.make_members(launch, self._settings.python_image if lent else None)
        if not record.outcome:
            self._background.start(self._run(gang, image, lent))

    async def _run(self, gang: Gang, image: str | None, lent: bool) -> None:
        gang.changed()
        try:
            outcome = await gang.run(self.home)
        except Exception as error:  # or it would hold its slots for ever
            log.exception("Attempt %s could not be seen through", gang.attempt)
            outcome = Outcome(Cause.LOST, time.time(), detail=f"Rota met a fault of its own: {error!r:.200}.")
        if outcome.cause is Cause.LAUNCH_FAILED:
            self._policy_in_doubt.set()
        gang.conclude(self._lend_python(outcome, image, lent) if outcome.detail == WITHOUT_PYTHON else outcome)
        for member in gang.members:
            self._delete_if_over(self._cluster.pod(member.placement.pod))

    def _lend_python(self, outcome: Outcome, image: str | None, lent: bool) -> Outcome:
        """Return the outcome of an attempt whose image had no Python, and requeue it if one can be lent.

        An init container slows a start, so one lends a Python only to an image that has been seen to need it.
        """
        if lent:
            return replace(outcome, detail=f"{outcome.detail} That of its pool's python-image does not run in it.")
        if not self._settings.python_image:
            hint = (
                f"Use one that has, or have an admin run `rota pool set {self._name} python-image=IMAGE` to lend one."
            )
            return replace(outcome, detail=f"{outcome.detail} {hint}")
        if image:
            self._without_python.add(image)
        return replace(outcome, cause=Cause.REQUEUED, detail=f"{outcome.detail} It will be lent one.")

    def _on_change(self, what: Machine | Pod | None) -> None:
        if isinstance(what, Pod) and self._cluster.owns(what):
            gangs = [gang] if (gang := self._gangs.get(what.attempt)) else []
            if pod := self._cluster.pod(what.name):
                self._delete_if_over(pod)
            else:
                self._deleting.discard(what.name)
            if self._cluster.full_nodes() != self._full:
                self._refresh_soon()
        else:
            gangs = [] if isinstance(what, Pod) else list(self._gangs.values())
            self._refresh_soon()
        if what is None:
            for pod in self._cluster.pods.items.values():
                self._delete_if_over(pod)
        for gang in gangs:
            for member in gang.members:
                member.wake()

    def _refresh_soon(self) -> None:
        self._inventory_timer = self._inventory_timer or asyncio.get_running_loop().call_later(
            _SETTLE, self._ask_for_inventory
        )

    def _ask_for_inventory(self) -> None:
        self._inventory_timer = None
        self._events.put_nowait(None)

    def _delete_if_over(self, pod: Pod | None) -> None:
        """Delete a pod of this pool's whose attempt is over. One on a lost node stays until its kubelet is back."""
        if not (pod and self._cluster.owns(pod)) or pod.name in self._deleting:
            return
        gang = self._gangs.get(pod.attempt)
        if not gang or gang.record.outcome:
            self._deleting.add(pod.name)
            self._background.start(self._cluster.delete(pod.name))


make = KubernetesEngine
