"""The folders that are workspaces until an admin names others.

workspaces/users/UID    of someone with no team
workspaces/teams/NAME

Only the server can write the folders above those, so nobody can put a link in the place of one.
"""

import os
from collections.abc import Set
from pathlib import Path

from rota.model.people import Account
from rota.storage import gates


class Workspaces:
    def __init__(self, home: Path) -> None:
        self.top = gates.make_passage(home / "workspaces")
        self._users, self._teams = (gates.make_passage(self.top / name) for name in ("users", "teams"))
        self._admitted: dict[str, Set[int]] = {}
        self.shareable = os.geteuid() != 0 or self._has_acls()

    def of_user(self, uid: int | None) -> Path:
        return self._users / str(uid)

    def of_team(self, name: str) -> Path:
        return self._teams / name

    def private(self, account: Account) -> Path:
        path = self.of_user(account.uid)
        path.mkdir(mode=0o700, exist_ok=True)
        if os.geteuid() == 0:
            os.chown(path, account.uid, account.gid)
        return path

    def team(self, name: str, members: Set[int]) -> Path:
        path = self.of_team(name)
        if not path.is_dir():
            path.mkdir(mode=0o700)
            self._admitted.pop(name, None)
        self.admit(name, members)
        return path

    def teams(self) -> list[str]:
        return os.listdir(self._teams)

    def admit(self, team: str, members: Set[int]) -> None:
        """By their uids. A server without root has one user, who owns every folder."""
        if os.geteuid() == 0 and self._admitted.get(team) != members:
            gates.open_within(self._teams / team)
            gates.admit(self._teams / team, members)
            self._admitted[team] = members

    def _has_acls(self) -> bool:
        try:
            os.getxattr(self._teams, "system.posix_acl_access")
        except OSError as error:
            return not gates.lacks_acls(error)
        return True
