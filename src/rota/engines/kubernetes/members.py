"""One pod of a gang, from its creation to its outcome."""

import asyncio
import math
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from http import HTTPStatus
from typing import NamedTuple, Protocol, TypeVar

from rota.engines import spools
from rota.engines.base import cancel_all, wait_for_event
from rota.engines.kubernetes import symptoms
from rota.engines.kubernetes.agent_connection import AgentConnection, Garbled, Greeting
from rota.engines.kubernetes.api import Declined, Json
from rota.engines.kubernetes.cluster import ClusterConnection
from rota.engines.kubernetes.symptoms import Symptom
from rota.engines.protocol import Unreachable
from rota.engines.remote.connection import checked
from rota.model.runs import AttemptId, Cause, Outcome
from rota.node.pods import AGENT_PORT
from rota.node.pods.agent import SENT
from rota.node.spool import Spool, Status

T = TypeVar("T")

# The kubelet reports a running container a second or so late. So a new pod is called eagerly for a little while,
# starting just before the time in which the quickest of the latest pods answered.
_EAGER_LEAD, _EAGER_UNTIL, _EAGER_EVERY = 0.1, 3, 0.05
_RETRY = 1
_RECONNECTING = 10


class PodPlacement(NamedTuple):
    """Which pod of which attempt a member is, and where and by when it is to start."""

    attempt: AttemptId
    rank: int
    pod: str
    node: str  # as planned
    copy: Spool | None  # where the first member keeps what its pod agent sends
    deadline: float  # for its start, by the monotonic clock


class GangContext(Protocol):
    """What a member needs of its gang."""

    turn: asyncio.Event

    @property
    def begun(self) -> bool: ...

    async def stage(self, member: "Member", agent: AgentConnection) -> Outcome | None: ...

    def changed(self) -> None: ...

    def stop(self) -> None: ...


class Member:
    """Drives one pod with two tasks: one talks to its pod agent, and one monitors what Kubernetes says of it.

    With no manifest, an earlier server made the pod.
    """

    def __init__(
        self, cluster: ClusterConnection, gang: GangContext, placement: PodPlacement, manifest: Json | None
    ) -> None:
        self._cluster, self._gang, self.placement, self._manifest = cluster, gang, placement, manifest
        self.environment: dict[str, str] = {}  # the one that its container started with
        self.made, self.arrived, self.started = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self.ready = asyncio.Event()  # set when it can run steps, with its buckets in place
        self.status, self.note = Status(), ""
        self.finishing: Outcome | None = None  # from when its processes are gone
        self._agent: AgentConnection | None = None
        self._following = asyncio.Event()
        self._wake_communicate, self._wake_monitor = (
            asyncio.Event(),
            asyncio.Event(),
        )  # each wakes that one of its two tasks
        self._seen = manifest is None
        self._node: str | None = None
        self._error = ""  # with the latest call
        self._eviction = ""
        self._ran = False  # whether its pod was running when it was last seen
        self._live_until = 0.0  # when the latest connection that had shown it at work broke
        self._stopping = self._seen_live = self._over = False

    async def run(self) -> Outcome:
        tasks = [asyncio.create_task(each) for each in (self._communicate(), self._monitor())]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            outcome = next(task for task in tasks if task.done()).result()
            if self._eviction and outcome.cause in (Cause.STOPPED, Cause.LOST):
                return replace(outcome, cause=Cause.LOST, detail=self._eviction)
            return outcome
        finally:
            self._over = True
            self._following.set()
            await cancel_all(tasks)

    def wake(self) -> None:
        """Take note that the pod or a node has changed."""
        self._wake_communicate.set()
        self._wake_monitor.set()
        if not (pod := self._cluster.pod(self.placement.pod)):
            return
        self._ran = pod.runs
        if self._agent and self.started.is_set() and pod.deleted:
            # Only the first node can tell every task, and all must have their grace period to save in.
            self._eviction = symptoms.of_deletion(pod).words
            self._gang.stop()

    async def stop(self) -> None:
        """Tell the supervisor to stop. If the pod cannot be reached now, it is told when it next can be."""
        self._stopping = True
        if self._agent and self._following.is_set():
            with suppress(Unreachable):
                await self._agent.send("ask", number=-1, request={"op": "stop"})

    async def ask(self, request: object) -> None:
        await wait_for_event(self._following, _RECONNECTING)
        if self._agent and self._following.is_set():
            await self._agent.ask("ask", request=request)
        elif not self._over:
            raise Unreachable(self._error or "its pod cannot be reached")

    async def clear(self, folder: str) -> None:
        """Have the pod agent empty a folder, if it can be reached."""
        with suppress(Unreachable, Garbled, TimeoutError):
            async with asyncio.timeout(_RECONNECTING), self._connection() as (agent, _):
                await agent.send("clear", folder=folder)
                await agent.receive()

    async def _communicate(self) -> Outcome:
        """Create the pod, stage it and follow it to its outcome, and connect again after each break."""
        if refusal := await self._create():
            return refusal
        self.made.set()
        bound_at = await self._until_bound()
        while True:
            waited = time.monotonic() - bound_at
            eager = waited < _EAGER_UNTIL and not self.arrived.is_set()
            if not (eager or self._is_running()):
                await _wait(self._wake_communicate)
                continue
            try:
                async with self._connection() as (agent, greeting):
                    self.environment = greeting.environment
                    self.arrived.set()
                    if eager:
                        self._cluster.starts.append(waited)
                    failure = None if greeting.begun else await self._gang.stage(self, agent)
                    return failure or await self._follow(agent)
            except Garbled as error:
                return await self._give_up(f"Rota's program in its pod failed: {error}.")
            except (Unreachable, OSError) as error:
                self._error = str(error)
            await asyncio.sleep(_EAGER_EVERY if eager else _RETRY)

    async def _give_up(self, words: str) -> Outcome:
        """Return the outcome for a pod whose agent has failed.

        Work that has started keeps its slots until it is gone.
        """
        if not self.started.is_set():
            return Outcome(Cause.LAUNCH_FAILED, time.time(), detail=words)
        self._eviction = words
        await self._cluster.delete(self.placement.pod)
        while self._ran:
            await _wait(self._wake_communicate)
        return Outcome(Cause.LOST, time.time(), detail=words)

    async def _create(self) -> Outcome | None:
        """Create the pod in its gang's turn. Return an outcome only if Kubernetes refuses it for good."""
        if not self._gang.turn.is_set():
            self._error = "an earlier job's pods come first"
            await self._gang.turn.wait()
            self._error = ""
        while self._manifest:
            try:
                await self._cluster.api.call("POST", self._cluster.api.pods, self._manifest)
                break
            except Declined as refusal:
                if refusal.status == HTTPStatus.CONFLICT and "already exists" in str(refusal):
                    break  # the answer to an earlier try was lost
                if refusal.status != HTTPStatus.CONFLICT and "exceeded quota" not in str(refusal):
                    return Outcome(Cause.LAUNCH_FAILED, time.time(), detail=f"Kubernetes refused its pod: {refusal}.")
                self._error = str(refusal)
            except Unreachable as error:
                self._error = str(error)
            await asyncio.sleep(5 * _RETRY)
        self._error = ""
        return None

    async def _until_bound(self) -> float:
        """Wait until the pod is bound to a node, and return when that was.

        Return the distant past for a pod that is not worth calling before the kubelet says that it runs.
        """
        while not ((pod := self._cluster.pod(self.placement.pod)) and pod.node):
            await _wait(self._wake_communicate)
        if not self._manifest or self._manifest["spec"]["initContainers"]:
            return -math.inf
        bound_at = time.monotonic()
        await asyncio.sleep(min(self._cluster.starts, default=0.4) - _EAGER_LEAD)
        return bound_at

    @asynccontextmanager
    async def _connection(self) -> AsyncIterator[tuple[AgentConnection, Greeting]]:
        agent = AgentConnection(await self._cluster.api.forward(self.placement.pod, AGENT_PORT))
        try:
            greeting = _checked(Greeting, await agent.greeting(self._cluster.zipapp))
            self._agent, self._error = agent, ""
            yield agent, greeting
        finally:
            self._agent = None
            if self._seen_live:
                self._seen_live, self._live_until = False, time.time()
            if not self._over:
                self._following.clear()
            self._wake_monitor.set()
            await agent.close()

    async def _follow(self, agent: AgentConnection) -> Outcome:
        copy = self.placement.copy
        await agent.send("follow", offsets={name: copy.size(name) for name in SENT} if copy else {})
        self._following.set()
        if self._stopping:
            await self.stop()
        while True:
            message = await agent.receive()
            if copy and message.get("file") in SENT:
                _append(copy.file(message["file"]), _checked(bytes, message.get("data")))
            elif outcome := self._update(_checked(Status, message.get("status"))):
                return outcome
            self._gang.changed()

    def _update(self, status: Status) -> Outcome | None:
        """Take a status from the pod, and return its outcome if it has one."""
        if {status.cause, status.finishing} - {None, *Cause}:
            raise Garbled("it gave an unknown cause")
        self.status = status
        self.started.set()
        if status.started_at:
            self.ready.set()
        report = spools.report_of(self.placement.attempt, status)
        if not self.finishing and (outcome := report.outcome or report.finishing):
            self.finishing = self._sanitized(outcome)
        if not (report.outcome and self.finishing):
            self._seen_live = True
            return None
        return replace(self._sanitized(report.outcome), at=self.finishing.at)

    def _sanitized(self, outcome: Outcome) -> Outcome:
        # The pod's clock is its owner's to set, so it counts only where the server did not see the end.
        at = time.time() if self._seen_live or not outcome.at else min(max(outcome.at, self._live_until), time.time())
        return replace(outcome, at=at, detail=outcome.detail[:1000].encode(errors="replace").decode())

    async def _monitor(self) -> Outcome:
        """Wait until something has been wrong with the pod for long enough, and return the outcome for that."""
        kind, since = None, 0.0
        while True:
            symptom = None if self._cluster.error else self._symptom()
            if kind != (symptom and symptom.kind):
                kind, since = symptom and symptom.kind, time.monotonic()
            if symptom and self._is_fatal(symptom, time.monotonic() - since):
                return Outcome(symptom.cause, time.time(), detail=symptom.words)
            if self.note != (note := symptom.words if symptom else ""):
                self.note = note
                self._gang.changed()
            await _wait(self._wake_monitor, _RETRY if symptom else None)

    def _is_fatal(self, symptom: Symptom, lasted: float) -> bool:
        late = not self._gang.begun and time.monotonic() > self.placement.deadline
        return late or (symptom.patience is not None and lasted >= symptom.patience)

    def _symptom(self) -> Symptom | None:
        cluster, begun = self._cluster, self._gang.begun
        if self._agent and self.started.is_set():
            return None  # whatever Kubernetes says, there may be more to read
        if pod := cluster.pod(self.placement.pod):
            self._seen, self._node = True, pod.node
        if (node := cluster.node(self._node)) and node.silent:
            return symptoms.of_silent_node(node.name, cluster.settings.lost_after, begun)
        if begun and self._ran and not (pod and node):
            return symptoms.of_vanishing("Its pod" if node else f"Node {self._node}", cluster.settings.lost_after)
        if not (pod or begun or self._manifest):
            return Symptom(Cause.REQUEUED, symptoms.INTERRUPTED)
        if not self._seen:
            return Symptom(Cause.LAUNCH_FAILED, f"Its pod has yet to be made{_because(self._error)}.", None)
        on_demand = bool(cluster.settings.shape_of(self.placement.node))
        crowded = bool(
            pod and pod.unschedulable and not on_demand and cluster.is_crowded(self.placement.node, pod.requests)
        )
        has_secrets = bool(self._manifest and self._manifest["spec"]["imagePullSecrets"])
        if (symptom := symptoms.of_pod(pod, begun, on_demand, crowded, has_secrets)) or self._agent:
            return symptom
        return Symptom(Cause.LAUNCH_FAILED, f"Its pod has not answered{_because(self._error)}.", None)

    def _is_running(self) -> bool:
        return bool((pod := self._cluster.pod(self.placement.pod)) and pod.runs)


async def _wait(news: asyncio.Event, seconds: float | None = None) -> None:
    await wait_for_event(news, seconds)
    news.clear()


def _because(cause: str) -> str:
    return f": {cause}" if cause else ""


def _checked(kind: type[T], value: object) -> T:
    try:
        return checked(kind, value)
    except ValueError:
        raise Garbled("it sent a message of the wrong form") from None


def _append(path: str, data: bytes) -> None:
    with open(path, "ab") as file:
        file.write(data)
