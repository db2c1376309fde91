"""Volumes and outputs on a cluster, and the fetching of an ended attempt's files.

They are folders on the cluster's shared filesystem, reached through their owner's login. What the server's disk cannot
hold stays on the cluster.
"""

import errno
import os
from base64 import b64encode
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import suppress
from pathlib import Path

from rota.engines.base import BaseStorage
from rota.engines.protocol import Rejected, Unreachable
from rota.engines.remote.mirrors import Mirror
from rota.engines.slurm.cluster import SlurmCommands
from rota.engines.slurm.spools import shipped_folder
from rota.engines.uploads import deliver, left_behind
from rota.model.people import Account
from rota.model.requests import Request
from rota.model.runs import AttemptId, Outcome
from rota.model.storage.mounts import MountKind
from rota.model.storage.volumes import Backing, Volume
from rota.model.storage.workspaces import Artifact, artifact_parts
from rota.node.supervisor.uploads import OUTPUTS


class SlurmStorage(BaseStorage):
    def __init__(self, cluster_of: Callable[[Account], Awaitable[SlurmCommands]], one_login: bool) -> None:
        self._cluster_of, self._one_login = cluster_of, one_login

    def validate(self, request: Request, image: str | None) -> None:
        mounts = [each for each in request.mounts if each.kind is not MountKind.BUCKET and each.source != each.target]
        if mounts and not image and (request.sizing.most_nodes if request.sizing else request.nodes) > 1:
            raise Rejected(
                f"On Slurm, only a job's first node could have {mounts[0].target}.\n"
                "Give it an --image, or use the folder's own path. `rota volume list --json` has a volume's."
            )

    async def make_volume(self, volume: Volume, account: Account) -> Backing:
        cluster = await self._cluster_of(account)
        await cluster.connection.put({}, [folder := _folder(cluster, volume)])
        note = "It is a folder on the cluster, and only the site's quotas hold its size."
        if personal := bool(volume.team) and not self._one_login:
            note += " Only your own runs can reach it there."
        return Backing(folder, False, note, personal)

    async def remove_volume(self, volume: Volume, account: Account) -> None:
        cluster = await self._cluster_of(account)
        await _remove(cluster, _folder(cluster, volume))

    async def artifact_pages(
        self, run: int, account: Account, parts: list[str]
    ) -> AsyncGenerator[list[Artifact], None]:
        cluster = await self._cluster_of(account)
        number: int = await cluster.connection.call(int, "walk", top=cluster.outputs(run), path="/".join(parts))
        page: list[Artifact]
        while page := await cluster.connection.call(list[Artifact], "walk_on", number=number):
            yield page

    async def read_artifact(self, run: int, account: Account, name: str) -> AsyncGenerator[bytes, None]:
        cluster, offset = await self._cluster_of(account), 0
        path = "/".join([cluster.outputs(run), *artifact_parts(name)])
        while True:
            if not (piece := await cluster.connection.read(path, offset)):
                raise FileNotFoundError(errno.ENOENT, "It is not there")
            yield piece.data
            if not piece.data or (offset := offset + len(piece.data)) >= piece.size:
                return

    async def write_artifact(
        self, run: int, account: Account, name: str, size: int, chunks: AsyncIterator[bytes]
    ) -> None:
        cluster, offset = await self._cluster_of(account), 0
        path = "/".join([cluster.outputs(run), *artifact_parts(name)])
        drafts = f"{cluster.outputs(run)}.upload-{os.urandom(8).hex()}"
        try:
            await cluster.connection.put({(draft := f"{drafts}/file"): b""}, [drafts])
            async for chunk in chunks:
                content = b64encode(chunk).decode()
                await cluster.connection.call(None, "write", path=draft, offset=offset, content=content)
                offset += len(chunk)
            await cluster.connection.call(None, "rename", source=draft, path=path)
        finally:
            with suppress(Unreachable, Rejected):
                await _remove(cluster, drafts)

    async def remove_artifacts(self, run: int, account: Account) -> str:
        cluster = await self._cluster_of(account)
        await _remove(cluster, cluster.outputs(run))
        return ""


async def bring_log(cluster: SlurmCommands, mirror: Mirror, attempt: AttemptId) -> str:
    """Fetch an attempt's log and metrics. Return a remark for its outcome if the log could not all be fetched."""
    await mirror.pull_metrics(cluster.connection, cluster.spool(attempt))
    try:
        await mirror.pull_log(cluster.connection, cluster.spool(attempt))
    except OSError as error:
        path = await cluster.keep_log(attempt)
        return f"Its log could not all be brought back: {error.strerror}. It is at {path} on the cluster."
    return ""


async def bring_outputs(
    cluster: SlurmCommands, mirror: Mirror, attempt: AttemptId, outcome: Outcome, home: Path
) -> Outcome:
    """Fetch and deliver the outputs of a shipped folder, and return the outcome with a remark on that."""
    where = f"{shipped_folder(cluster, attempt.run)} on the cluster"
    try:
        archive = await mirror.fetch(cluster.connection, cluster.spool(attempt), OUTPUTS)
    except OSError as error:
        return left_behind(outcome, error, where)
    return await deliver(home, attempt, archive, outcome, where)


async def _remove(cluster: SlurmCommands, folder: str) -> None:
    await cluster.remove([folder])
    if await cluster.connection.call(list[str], "names", folder=folder):
        raise Rejected(f"Some of its files could not be removed. They are in {folder} on the cluster.")


def _folder(cluster: SlurmCommands, volume: Volume) -> str:
    """Return the folder where the volume was made, though the pool's folder may have changed since."""
    made = volume.backing and volume.backing.source.endswith(f"/volumes/{volume.id}")
    return volume.backing.source if volume.backing and made else f"{cluster.surroundings.folder}/volumes/{volume.id}"
