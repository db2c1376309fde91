"""What an engine keeps beyond an attempt."""

from collections.abc import AsyncGenerator
from typing import Protocol, runtime_checkable

from rota.model.people import Account
from rota.model.requests import Request
from rota.model.volumes import Backing, Volume
from rota.model.workspaces import Artifact
from rota.storage.guard.client import DiskGuard


class Storage(Protocol):
    """Any call may raise Unreachable or Rejected. An account is that of the volume's maker, or the run's owner."""

    def vet(self, request: Request, image: str | None) -> None:
        """Rejects a request whose folders and volumes it could never mount."""

    async def make_volume(self, volume: Volume, account: Account) -> Backing: ...

    async def locate_volume(self, volume: Volume) -> Backing | None:
        """Asked for as long as its backing is not settled. None is no news."""

    async def resize_volume(self, volume: Volume, account: Account) -> Backing | None:
        """To the larger size that it now has, while it is not attached. None leaves its backing as it was."""

    async def remove_volume(self, volume: Volume, account: Account) -> None:
        """With its data. It may be gone already, or only partly made."""

    def artifact_pages(self, run: int, account: Account, parts: list[str]) -> AsyncGenerator[list[Artifact], None]:
        """List the file or the folder at a path in a run's outputs, in pages that are never empty."""

    def read_artifact(self, run: int, account: Account, name: str) -> AsyncGenerator[bytes, None]:
        """Raises OSError if there is no such file."""

    async def remove_artifacts(self, run: int, account: Account) -> str:
        """An ended run's whole outputs folder, which may be gone already. Gives a sentence on any part that stays."""


@runtime_checkable
class Guarded(Protocol):
    """Storage on the server's own disk, which runs are kept from filling."""

    guard: DiskGuard
