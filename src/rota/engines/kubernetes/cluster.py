"""A pool's connection to its cluster, with the server's copies of the cluster's nodes and pods."""

import asyncio
from collections import Counter, deque
from collections.abc import Callable
from contextlib import aclosing, suppress
from http import HTTPStatus
from typing import Generic, TypeVar

from rota.engines.base import retry
from rota.engines.kubernetes.api import Api, Declined, Json
from rota.engines.kubernetes.capacity import fair_part
from rota.engines.kubernetes.manifests import PodOptions, pod_for, pull_secret, secret_name
from rota.engines.kubernetes.objects import Amounts, Machine, Pod, Policy, read_node, read_pod
from rota.engines.kubernetes.settings import Settings
from rota.engines.protocol import Launch, Rejected, Unreachable
from rota.model.nodes import Share
from rota.model.runs import AttemptId
from rota.model.storage.registries import Login

T = TypeVar("T")

Key = tuple[str, str]  # a namespace, or none, and a name

_PAGE = 500
_LONGEST_PAUSE = 10

_RETRY = 2
# As `rota pool role` grants them: a verb, a resource, and whether only in the pool's namespace.
_RIGHTS = (
    *((verb, "pods", True) for verb in ("create", "delete")),
    *((verb, "pods/portforward", True) for verb in ("create", "get")),
    *((verb, resource, False) for resource in ("nodes", "pods") for verb in ("list", "watch")),
)


class Watched(Generic[T]):
    """A copy of all of a cluster's objects of one kind, so that reading them costs no call.

    `changed` is called with each object that has come, changed or gone, or with None when any may have.
    """

    def __init__(self, api: Api, path: str, read: Callable[[Json], T], changed: Callable[[T | None], None]) -> None:
        self._api, self._path, self._read, self._changed = api, path, read, changed
        self.items: dict[Key, T] = {}
        self.error: str | None = "it has not answered yet"  # why `items` may be out of date
        self.tried = asyncio.Event()

    async def keep(self) -> None:
        """List the objects and watch them, for ever."""
        pause = 0.5
        while True:
            try:
                version = await self._list()
                self._set_error(None)
                while True:
                    version, pause = await self._follow(version), 0.5
            except Unreachable as error:
                if not (isinstance(error, Declined) and error.status == HTTPStatus.GONE):  # which asks for a new list
                    self._set_error(str(error))
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _set_error(self, error: str | None) -> None:
        self.error = error
        self.tried.set()
        self._changed(None)

    async def _list(self) -> str:
        items: dict[Key, T] = {}
        rest = ""
        while True:
            page = await self._api.call("GET", self._path, limit=_PAGE, **{"continue": rest})
            items |= {_key(each): self._read(each) for each in page["items"]}
            if not (rest := page["metadata"].get("continue")):
                self.items = items
                return str(page["metadata"]["resourceVersion"])

    async def _follow(self, version: str) -> str:
        async with aclosing(self._api.watch(self._path, version)) as events:
            async for event in events:
                found = event["object"]
                version = found["metadata"]["resourceVersion"]
                if event["type"] == "DELETED":
                    with suppress(KeyError):
                        self._changed(self.items.pop(_key(found)))
                elif event["type"] != "BOOKMARK" and (item := self._read(found)) != self.items.get(_key(found)):
                    self.items[_key(found)] = item
                    self._changed(item)
        return version


def _key(found: Json) -> Key:
    return found["metadata"].get("namespace", ""), found["metadata"]["name"]


class ClusterConnection:
    """What a pool knows of its cluster. `owner` marks the pool's pods, and `zipapp` is the program that they get."""

    def __init__(
        self, settings: Settings, owner: str, zipapp: bytes, changed: Callable[[Machine | Pod | None], None]
    ) -> None:
        self.settings, self.owner, self.zipapp = settings, owner, zipapp
        self.api = Api(settings)
        self.starts: deque[float] = deque(maxlen=8)  # how long after they were bound its latest pods first answered
        self.nodes = Watched[Machine](self.api, "/api/v1/nodes", read_node, changed)
        self.pods = Watched[Pod](self.api, "/api/v1/pods", read_pod, changed)
        self.making = asyncio.Lock()  # held by the gang whose pods are being made
        self.policy = Policy()

    @property
    def error(self) -> str | None:
        return self.nodes.error or self.pods.error

    def node(self, name: str | None) -> Machine | None:
        return self.nodes.items.get(("", name or ""))

    def pod(self, name: str) -> Pod | None:
        return self.pods.items.get((self.settings.namespace, name))

    def owns(self, pod: Pod) -> bool:
        return (pod.namespace, pod.owner) == (self.settings.namespace, self.owner)

    def has_strict_groups(self, name: str) -> bool:
        """Return whether the node supports supplementalGroupsPolicy.

        A kubelet that does not refuses a pod that asks for it. A node that is yet to be made counts as like the rest.
        """
        nodes = [node] if (node := self.node(name)) else list(self.nodes.items.values())
        return bool(nodes) and all(each.strict_groups for each in nodes)

    def manifests(self, launch: Launch, python_from: str | None, policy: Policy | None = None) -> list[Json]:
        """Return the manifests of an attempt's pods."""
        rdma, pods = +self.rdma_for(launch), []
        for rank, share in enumerate(launch.shares):
            options = PodOptions(policy or self.policy, python_from, self.has_strict_groups(share.node), rdma)
            pods.append(pod_for(launch, rank, self.settings, self.owner, options))
        return pods

    def rdma_for(self, launch: Launch) -> Amounts:
        """Return how much of each of the pool's `rdma` resources every pod of an attempt asks for.

        All get the same, since NCCL fails where only some of its peers have a device.
        """
        amounts = Amounts()
        for resource, amount in self.settings.rdma if len(launch.shares) > 1 else ():
            amounts[resource] = min(self._available(resource, amount, share) for share in launch.shares)
        return amounts

    def _available(self, resource: str, amount: int | None, share: Share) -> int:
        """Return the amount, or else the share's fair part, as far as other tenants have left it on the node."""
        if not (node := self.node(share.node)):
            return amount or 0  # the autoscaler has yet to make it
        others = (pod for pod in self.pods.items.values() if pod.node == node.name and not self.owns(pod))
        left = node.allocatable[resource] - sum(pod.requests[resource] for pod in others)
        return max(min(amount or fair_part(resource, share, node), left), 0)

    def full_nodes(self) -> set[str]:
        """Return the names of the nodes that have as many pods as their kubelets allow."""
        counts = Counter(pod.node for pod in self.pods.items.values() if not pod.ended)
        return {node.name for node in self.nodes.items.values() if 0 < node.allocatable["pods"] <= counts[node.name]}

    def is_crowded(self, name: str, wanted: Amounts) -> bool:
        """Return whether a node has closed or filled, or other tenants have left too little.

        The planner then sees that too.
        """
        if not (node := self.node(name)) or node.error or name in self.full_nodes():
            return True
        staying = [pod for pod in self.pods.items.values() if pod.node == name and not (self.owns(pod) and pod.deleted)]
        used = sum((pod.requests for pod in staying), wanted)
        return any(not (self.owns(pod) or pod.with_node) for pod in staying) and any(
            used[key] > node.allocatable[key] for key in wanted
        )

    async def delete(self, name: str) -> None:
        """Delete a pod, and retry until that is accepted. The kubelet then kills all that is in it."""

        async def once() -> None:
            if self.pod(name):
                await self.api.call("DELETE", f"{self.api.pods}/{name}", gracePeriodSeconds=1)

        await retry(once, _RETRY)

    async def make_pull_secret(self, attempt: AttemptId, login: Login) -> None:
        try:
            await self.api.call("POST", self.api.secrets, pull_secret(self.owner, attempt, login))
        except Declined as refusal:
            if refusal.status == HTTPStatus.FORBIDDEN and "exceeded quota" not in str(refusal):
                words = f"Kubernetes refused the secret with its login at {login.host}: {refusal}."
                raise Rejected(f"{words} {self._to_grant_rights}") from None
            if "already exists" not in str(refusal):  # as it does if the answer to an earlier try was lost
                raise

    async def delete_pull_secret(self, attempt: AttemptId) -> None:
        try:
            await self.api.call("DELETE", f"{self.api.secrets}/{secret_name(self.owner, attempt)}")
        except Declined as refusal:
            if refusal.status != HTTPStatus.NOT_FOUND:
                raise

    @property
    def _to_grant_rights(self) -> str:
        namespace = self.settings.namespace
        return f"Have the cluster's admin run `rota pool role --namespace {namespace} | kubectl apply -f -`."

    async def validate(self) -> None:
        namespace, hint = self.settings.namespace, self._to_grant_rights
        if lacking := [f"{right[0]} {right[1]}" for right in _RIGHTS if not await self._may(*right)]:
            raise Rejected(
                f"With these credentials and namespace {namespace}, Rota may not {', '.join(lacking)}.\n{hint}"
            )
        try:
            await self.api.call("POST", self.api.pods, {"metadata": {"name": "rota"}}, dryRun="All")
        except Declined as refusal:  # as such a pod always is
            if refusal.status == HTTPStatus.NOT_FOUND:
                raise Rejected(f"The cluster has no namespace {namespace}.\n{hint}") from None

    async def _may(self, verb: str, path: str, in_namespace: bool) -> bool:
        resource, _, part = path.partition("/")
        namespace = self.settings.namespace if in_namespace else ""
        attributes = {"verb": verb, "resource": resource, "subresource": part, "namespace": namespace}
        reviews = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
        review = await self.api.call("POST", reviews, {"spec": {"resourceAttributes": attributes}})
        return bool(review["status"]["allowed"])
