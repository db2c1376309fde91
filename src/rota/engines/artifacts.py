"""Runs' outputs folders on the server's disk: written there, or copied from nodes that end with their attempts."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import suppress
from pathlib import Path

from rota.engines.base import BaseStorage
from rota.engines.protocol import Rejected
from rota.engines.remote.connection import last_words
from rota.model.people import Account
from rota.model.storage.workspaces import Artifact
from rota.node.pods.artifacts import ARCHIVE, LEFT_OUT
from rota.node.spool import Spool
from rota.storage import removals
from rota.storage.artifacts import Artifacts, write_file


class CopiedArtifacts(BaseStorage):
    """The artifact methods of a `Storage`, for an engine whose outputs end up on the server."""

    def __init__(self, home: Path) -> None:
        self._artifacts = Artifacts(home)

    def artifact_pages(self, run: int, account: Account, parts: list[str]) -> AsyncGenerator[list[Artifact], None]:
        return self._artifacts.pages(run, account.uid, parts)

    def read_artifact(self, run: int, account: Account, name: str) -> AsyncGenerator[bytes, None]:
        return self._artifacts.read(run, account.uid, name)

    async def write_artifact(
        self, run: int, account: Account, name: str, size: int, chunks: AsyncIterator[bytes]
    ) -> None:
        await write_file(self._outputs_folder(run, account), name, size, chunks)

    def _outputs_folder(self, run: int, account: Account) -> Path:
        """Return the folder in which the server keeps a run's outputs, and make it if need be."""
        return self._artifacts.make_copy(run, account.uid)

    async def remove_artifacts(self, run: int, account: Account) -> str:
        await discard_artifacts(self._artifacts, run, account.uid)
        return ""


async def discard_artifacts(artifacts: Artifacts, run: int, uid: int) -> None:
    for folder in await asyncio.to_thread(artifacts.anywhere, run, uid):
        await removals.remove(folder)
        if folder.exists():
            raise Rejected(f"Some of its files could not be removed. They are in {folder} on the server.")


def keep_artifacts(home: Path, run: int, uid: int, copy: Spool) -> str:
    """Store the artifacts that a node has sent. Return why some are missing, or nothing if none is."""
    try:
        if copy.size(ARCHIVE):
            Artifacts(home).take(run, uid, Path(copy.file(ARCHIVE)))
    except OSError as error:
        return f"the server could not keep them ({error.strerror})"
    with suppress(FileNotFoundError), open(copy.file(LEFT_OUT), errors="replace") as said:
        return last_words(said.read(200))
    return ""
