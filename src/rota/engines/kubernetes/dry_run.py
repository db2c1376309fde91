"""Tries a pool's pods in server-side dry runs, to learn whether the cluster admits them and what it adds to them."""

from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from http import HTTPStatus

from rota.engines.kubernetes.api import Declined, Json
from rota.engines.kubernetes.capacity import is_nvidia
from rota.engines.kubernetes.cluster import ClusterConnection
from rota.engines.kubernetes.objects import Policy, read_limit_ranges
from rota.engines.protocol import Launch, Rejected
from rota.model.gpus import NVIDIA_GPU
from rota.model.nodes import Shape, Share
from rota.model.people import Account
from rota.model.requests import Grant, Request
from rota.model.runs import AttemptId
from rota.model.units import CORE, GIB

_SOMEONE = Account("nobody", 65534, 65534, (), "/", "/bin/sh")
_SOME_IMAGE = "python:3.12"  # for a pool that has no default
_NVIDIA_RUNTIME = "nvidia"  # the RuntimeClass of the GPU operator, k3s and Talos


class DryRun:
    """Tries the pods of a job with no GPU, a job with one, and a job on two nodes. `image` is the pool's."""

    def __init__(self, cluster: ClusterConnection, image: str | None) -> None:
        self._cluster, self._image = cluster, image or _SOME_IMAGE

    async def learn_policy(self) -> bool:
        """Bring the cluster's `policy` up to date, and return False if a full ResourceQuota hid some of it.

        Raises Rejected if the cluster would refuse a job's pod.
        """
        cluster = self._cluster
        cluster.policy = replace(cluster.policy, limits=read_limit_ranges(await self._limit_ranges()))
        if admitted := await self._try("a job", [self._share("node")]):
            cluster.policy = cluster.policy.with_defaults_of(admitted)
        await self._learn_gpu_runtime()
        return bool(admitted)

    async def validate(self) -> None:
        """Raise Rejected if the cluster would refuse a job's pod, or lacks a claim that every pod mounts."""
        await self.learn_policy()
        if gpu := self._gpu():
            await self._try("a job with a GPU", [gpu])
        await self._try("a job on several nodes", [gpu or self._share("node")] * 2)
        settings = self._cluster.settings
        for claim in filter(None, (settings.scratch, *(folder.claim for folder in settings.shared))):
            try:
                await self._cluster.api.call("GET", f"{self._namespace}/persistentvolumeclaims/{claim}")
            except Declined as refusal:
                if refusal.status == HTTPStatus.NOT_FOUND:
                    lack = f"Namespace {settings.namespace} has no claim {claim}, so no pod could start."
                    raise Rejected(f"{lack}\nMake the claim, or name another.") from None

    @property
    def _namespace(self) -> str:
        return f"/api/v1/namespaces/{self._cluster.settings.namespace}"

    async def _limit_ranges(self) -> list[Json]:
        with suppress(Declined):  # without the right to list them, they show only when they refuse a pod
            return list((await self._cluster.api.call("GET", f"{self._namespace}/limitranges"))["items"])
        return []

    async def _learn_gpu_runtime(self) -> None:
        """Choose NVIDIA's RuntimeClass for pods with GPUs if the cluster has it, and gives them no other.

        Where NVIDIA's runtime is not the default, a pod without it is counted its GPUs and gets no driver.
        """
        cluster, gpu = self._cluster, [self._gpu() or self._share("node", f"node/{NVIDIA_GPU}/0")]
        plain, with_nvidia = (replace(cluster.policy, gpu_runtime_class=name) for name in (None, _NVIDIA_RUNTIME))
        try:
            admitted = await self._try("a job with a GPU", gpu, plain)
            if not (admitted and admitted["spec"].get("runtimeClassName")):
                await self._try("a job with a GPU", gpu, with_nvidia)
                cluster.policy = with_nvidia
                return
        except Rejected:
            pass  # it has no such class, or takes no pod with a GPU
        cluster.policy = plain

    def _gpu(self) -> Share | None:
        """Return a share with one of the cluster's NVIDIA GPUs, if it has any."""
        for node in self._cluster.nodes.items.values():
            for resource in filter(is_nvidia, +node.allocatable):
                return self._share(node.name, f"{node.name}/{resource}/0")
        return None

    def _share(self, node: str, *slots: str) -> Share:
        return Share(node, *self._cluster.policy.limits.bounds.clamp(CORE, GIB), slots)

    async def _try(self, what: str, shares: list[Share], policy: Policy | None = None) -> Json | None:
        """Return the job's first pod as the cluster would admit it, or None if only a full quota is in its way."""
        cluster, shape = self._cluster, Shape(shares[0].millicpus, shares[0].memory, nodes=len(shares))
        grant = Grant("", shape, None, Fraction(0), image=self._image)
        launch = Launch(AttemptId(0, 0), _SOMEONE, Request("", (), ""), grant, tuple(shares), {}, None, "", 30)
        pod = cluster.manifests(launch, cluster.settings.python_image, policy)[0]
        try:
            return await cluster.api.call("POST", cluster.api.pods, pod, dryRun="All")
        except Declined as refusal:
            if "exceeded quota" in str(refusal):
                return None
            raise Rejected(
                f"Kubernetes would refuse the pod of {what}: {refusal}.\n"
                f"Change the pool's keys, or ask the cluster's admin about namespace {cluster.settings.namespace}."
            ) from None
