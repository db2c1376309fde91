"""Gives a person's files in a volume to their new uid. It is done at a launch, when the image is mounted."""

from pathlib import Path

from rota.engines.protocol import Launch, Rejected
from rota.storage.removals import change_owner
from rota.storage.volume_images import Disk


def update_owners(home: Path, launch: Launch) -> None:
    """Change the owner of those files in a run's attached volumes, once for each change of uid. Call it in a thread."""
    account, sharing = launch.account, launch.sharing
    for name, volume in launch.volumes.items():
        disk = Disk(home, volume.id)
        done = disk.top / f"uid.{account.uid}.{len(sharing.former_uids)}"
        former_uids = set(sharing.former_uids) - {account.uid} - (sharing.reused_uids if volume.team else set())
        try:
            if former_uids and not (done.exists() or disk.missing or disk.damaged):
                change_owner(disk.top / "data", former_uids, account)
                done.touch()
        except OSError as error:
            raise Rejected(f"Your files in volume {name} could not be given your new uid: {error.strerror}.") from None
