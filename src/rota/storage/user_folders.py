"""All that the server keeps for one uid, which is moved aside when its holder loses the uid."""

import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from rota.model.people import Account
from rota.storage.artifacts import Artifacts
from rota.storage.set_aside import change_owner, intended_name, move_aside, move_back, moved_to
from rota.storage.workspaces import Workspaces


class UserFolders:
    """A `label` says whose the folders are. Every method raises OSError."""

    def __init__(self, home: Path) -> None:
        self._workspaces, self._artifacts, self._shipped = Workspaces(home), Artifacts(home), home / "shipped"

    def uids(self) -> set[int]:
        """Return those that have a workspace or outputs."""
        return {*self._workspaces.uids(), *self._artifacts.uids()}

    def labels(self) -> set[str]:
        """Return those under which anything is set aside."""
        return {*map(intended_name, self._workspaces.of_removed_user("").iterdir()), *self._artifacts.labels()}

    def set_aside(self, uid: int, label: str) -> None:
        move_aside(self._workspaces.of_user(uid), self._workspaces.of_removed_user(label))
        self._artifacts.set_aside(uid, label)
        for folder in self._shipped.glob("*"):  # a run's next attempt gives it back
            with suppress(FileNotFoundError):
                if folder.stat().st_uid == uid:
                    os.chown(folder, 0, 0)

    def kept(self, label: str) -> list[Path]:
        """Return the folders that are set aside under a label."""
        return [*moved_to(self._workspaces.of_removed_user(label)), *self._artifacts.kept(label)]

    def bring_back(self, label: str, former_uids: Collection[int], account: Account) -> None:
        """Put them under an account's uid. With `former_uids` this visits every file, so call it in a thread."""
        for folder in self.kept(label):
            change_owner(folder, former_uids, account)
        self._artifacts.bring_back(label, account.uid)
        for kept in moved_to(self._workspaces.of_removed_user(label)):
            move_back(kept, self._workspaces.of_user(account.uid))

    def change_owner_in_team(self, team: str, former_uids: Collection[int], account: Account) -> None:
        """Give an account its person's earlier files in a team's workspace. Call it in a thread."""
        if (folder := self._workspaces.of_team(team)).exists():
            change_owner(folder, former_uids, account)
