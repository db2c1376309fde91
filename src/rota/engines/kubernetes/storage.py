"""Volumes, which are persistent volume claims, and the copies of outputs that pods have sent."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from itertools import product
from pathlib import Path

from rota.engines.artifacts import CopiedArtifacts
from rota.engines.kubernetes.api import Api, Declined, Json
from rota.engines.kubernetes.folders import outputs_on_claim
from rota.engines.kubernetes.settings import Settings
from rota.engines.protocol import Rejected, Unreachable
from rota.model.people import Account
from rota.model.pools import Labels
from rota.model.requests import Request
from rota.model.storage.mounts import MountKind, of_kind
from rota.model.storage.volumes import Backing, Volume
from rota.model.words import listed

_LOOKS, _LOOK_EVERY = 12, 0.25  # at a new claim, which some storage classes bind at once
_UNBOUND = "Its claim is not bound yet. Many storage classes wait for the first run."
_BOUND = "It fills at its size if its storage class gives real disks."


class KubernetesStorage(CopiedArtifacts):
    def __init__(self, home: Path, settings: Settings, api: Api) -> None:
        super().__init__(home)
        self._settings, self._api = settings, api
        self._claims = f"/api/v1/namespaces/{settings.namespace}/persistentvolumeclaims"

    def validate(self, request: Request, image: str | None) -> None:
        """Refuse the mounts that a pod cannot have.

        A part of a shared folder is one, since the kubelet would open it as root, for anyone.
        """
        shared = [folder.path for folder in self._settings.shared]
        for mount in of_kind(MountKind.PATH, request.mounts):
            if mount.source not in shared:
                raise Rejected(
                    f"A pod can mount only the whole of a folder that its pool shares, and {mount.source} is not one."
                    f"\nThose are: {listed(shared) if shared else 'none'}. `rota pool set POOL shared=...` sets them."
                )
        if request.nodes > 1 and (volumes := of_kind(MountKind.VOLUME, request.mounts)):
            raise Rejected(f"Volume {volumes[0].source} is a disk of one node at a time. Leave out --nodes.")

    async def make_volume(self, volume: Volume, account: Account) -> Backing:
        spec = {
            "accessModes": ["ReadWriteOnce"],
            "storageClassName": self._settings.storage_class,
            "resources": {"requests": {"storage": str(volume.size)}},
        }
        about = {
            "name": _claim(volume),
            "labels": {"app.kubernetes.io/managed-by": "rota"},
            "annotations": {"rota/volume": volume.name, "rota/user": volume.user},
        }
        with self._as_rejection("make"):
            await self._api.call("POST", self._claims, {"metadata": about, "spec": spec})
        with suppress(Unreachable, Rejected):
            for _ in range(_LOOKS):
                if backing := await self.locate_volume(volume):
                    return backing
                await asyncio.sleep(_LOOK_EVERY)
        return Backing(_claim(volume), True, _UNBOUND, settled=False)

    async def locate_volume(self, volume: Volume) -> Backing | None:
        with self._as_rejection("read"):
            claim = await self._api.call("GET", f"{self._claims}/{_claim(volume)}")
            if not (name := claim["spec"].get("volumeName")):
                return None
            disk = await self._api.call("GET", f"/api/v1/persistentvolumes/{name}")
        return Backing(_claim(volume), True, _BOUND, places=tuple(_places(disk)))

    async def resize_volume(self, volume: Volume, account: Account) -> Backing | None:
        with self._as_rejection("resize"):
            claim = await self._api.call("GET", path := f"{self._claims}/{_claim(volume)}")
            claim["spec"]["resources"]["requests"]["storage"] = str(volume.size)
            await self._api.call("PUT", path, claim)
        return None

    async def remove_volume(self, volume: Volume, account: Account) -> None:
        with self._as_rejection("delete", unless=HTTPStatus.NOT_FOUND):
            await self._api.call("DELETE", f"{self._claims}/{_claim(volume)}")

    async def remove_artifacts(self, run: int, account: Account) -> str:
        await super().remove_artifacts(run, account)
        claim, folder = self._settings.scratch, outputs_on_claim("*", run, account.uid)
        return f"Only the server's copy is removed. The originals are in {folder} on claim {claim}." if claim else ""

    @contextmanager
    def _as_rejection(self, verb: str, unless: int | None = None) -> Iterator[None]:
        try:
            yield
        except Declined as refusal:
            if refusal.status == unless:
                return
            role = f"rota pool role --namespace {self._settings.namespace} | kubectl apply -f -"
            hint = f"\nHave the cluster's admin run `{role}`." if "cannot" in str(refusal) else ""
            raise Rejected(f"Kubernetes would not {verb} its claim: {refusal}.{hint}") from None


def _claim(volume: Volume) -> str:
    return f"rota-volume-{volume.id}"


def _places(disk: Json) -> Iterator[Labels]:
    """Yield each set of labels of the nodes that can reach a disk.

    Drivers state those with `In`, and any other rule is left to the cluster's scheduler.
    """
    for term in disk["spec"].get("nodeAffinity", {}).get("required", {}).get("nodeSelectorTerms", ()):
        rules = [rule for rule in term.get("matchExpressions", ()) if rule["operator"] == "In"]
        yield from product(*([(rule["key"], value) for value in rule["values"]] for rule in rules))
