"""Volumes and outputs on a cluster: folders on its shared filesystem, reached through their owner's login."""

import errno
from collections.abc import AsyncGenerator, Awaitable, Callable

from rota.engines.protocol import Rejected
from rota.engines.slurm.cluster import Cluster
from rota.model.mounts import MountKind
from rota.model.people import Account
from rota.model.requests import Request
from rota.model.volumes import Backing, Volume
from rota.model.workspaces import Artifact, artifact_parts


class SlurmStorage:
    def __init__(self, cluster_of: Callable[[Account], Awaitable[Cluster]], one_login: bool) -> None:
        self._cluster_of, self._one_login = cluster_of, one_login

    def vet(self, request: Request, image: str | None) -> None:
        mounts = [each for each in request.mounts if each.kind is not MountKind.BUCKET and each.source != each.target]
        if mounts and not image and (request.sizing.most_nodes if request.sizing else request.nodes) > 1:
            raise Rejected(
                f"On Slurm, only a job's first node could have {mounts[0].target}.\n"
                "Give it an --image, or use the folder's own path. `rota volume list --json` has a volume's."
            )

    async def make_volume(self, volume: Volume, account: Account) -> Backing:
        cluster = await self._cluster_of(account)
        await cluster.link.put({}, [folder := _folder(cluster, volume)])
        note = "It is a folder on the cluster, and only the site's quotas hold its size."
        if personal := bool(volume.team) and not self._one_login:
            note += " Only your own runs can reach it there."
        return Backing(folder, False, note, personal)

    async def locate_volume(self, volume: Volume) -> Backing | None:
        return None

    async def resize_volume(self, volume: Volume, account: Account) -> Backing | None:
        return None

    async def remove_volume(self, volume: Volume, account: Account) -> None:
        cluster = await self._cluster_of(account)
        await _remove(cluster, _folder(cluster, volume))

    async def artifact_pages(
        self, run: int, account: Account, parts: list[str]
    ) -> AsyncGenerator[list[Artifact], None]:
        cluster = await self._cluster_of(account)
        number: int = await cluster.link.call(int, "walk", top=cluster.outputs(run), path="/".join(parts))
        page: list[Artifact]
        while page := await cluster.link.call(list[Artifact], "walk_on", number=number):
            yield page

    async def read_artifact(self, run: int, account: Account, name: str) -> AsyncGenerator[bytes, None]:
        cluster, offset = await self._cluster_of(account), 0
        path = "/".join([cluster.outputs(run), *artifact_parts(name)])
        while True:
            if not (piece := await cluster.link.read(path, offset)):
                raise FileNotFoundError(errno.ENOENT, "It is not there")
            yield piece.data
            if not piece.data or (offset := offset + len(piece.data)) >= piece.size:
                return

    async def remove_artifacts(self, run: int, account: Account) -> str:
        cluster = await self._cluster_of(account)
        await _remove(cluster, cluster.outputs(run))
        return ""


async def _remove(cluster: Cluster, folder: str) -> None:
    await cluster.remove([folder])
    if await cluster.link.call(list[str], "names", folder=folder):
        raise Rejected(f"Some of its files could not be removed. They are in {folder} on the cluster.")


def _folder(cluster: Cluster, volume: Volume) -> str:
    """Where it was made, though the pool's folder may have changed since."""
    made = volume.backing and volume.backing.source.endswith(f"/volumes/{volume.id}")
    return volume.backing.source if volume.backing and made else f"{cluster.around.folder}/volumes/{volume.id}"
