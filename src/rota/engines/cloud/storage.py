"""A rented machine has nothing that outlasts it. What is to be kept goes to the server, or to a bucket."""

from rota.engines.artifacts import CopiedArtifacts
from rota.engines.protocol import Rejected
from rota.model.mounts import MountKind, of_kind
from rota.model.people import Account
from rota.model.requests import Request
from rota.model.volumes import Backing, Volume


class CloudStorage(CopiedArtifacts):
    def vet(self, request: Request, image: str | None) -> None:
        if folders := of_kind(MountKind.PATH, request.mounts):
            raise Rejected(f"A cloud machine cannot see {folders[0].source}. Put it in a bucket, and use --bucket.")

    async def make_volume(self, volume: Volume, account: Account) -> Backing:
        raise Rejected("A cloud pool has no volumes. Keep data in a bucket, and use --bucket.")

    async def locate_volume(self, volume: Volume) -> Backing | None:
        return None

    async def resize_volume(self, volume: Volume, account: Account) -> Backing | None:
        return None

    async def remove_volume(self, volume: Volume, account: Account) -> None:
        """None was ever made."""
