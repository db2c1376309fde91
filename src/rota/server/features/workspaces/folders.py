"""Creates and moves the default workspaces, which are used unless an admin names other folders.

workspaces/users/UID                       of the person who holds that uid, for their runs with no team
workspaces/teams/NAME
workspaces/removed/users/NAME-ID           of a person who was removed, or whose account was deleted
workspaces/removed/teams/NAME-TIME
workspaces/removed/projects/NAME-TIME/...  a project's folder from each workspace that had one

Only the server can write the folders above those, so nobody can put a link in the place of one.
"""

import os
import time
from collections.abc import Iterable, Set
from pathlib import Path

from rota.model.people import Account
from rota.storage import shared_folders
from rota.storage.removals import make_closed, move_aside
from rota.storage.walking import open_below


class WorkspaceFolders:
    def __init__(self, home: Path) -> None:
        self.top = shared_folders.make_traversable(home / "workspaces")
        self._users, self._teams = (shared_folders.make_traversable(self.top / name) for name in ("users", "teams"))
        self._removed = make_closed(self.top / "removed")
        for kind in ("users", "teams", "projects"):
            make_closed(self._removed / kind)
        self._admitted: dict[str, Set[int]] = {}
        self.shareable = os.geteuid() != 0 or self._has_acls()

    def of_user(self, uid: int | None) -> Path:
        return self._users / str(uid)

    def of_team(self, name: str) -> Path:
        return self._teams / name

    def of_removed_user(self, label: str) -> Path:
        return self._removed / "users" / label

    def team_holding(self, path: str) -> str | None:
        """Return the team in whose folder a path lies, if any."""
        inner = os.path.normpath(path).removeprefix(f"{self._teams}/")
        return inner.partition("/")[0] if path.startswith("/") and not inner.startswith("/") else None

    def private(self, account: Account) -> Path:
        """Create an account's own workspace if needed, and return it."""
        path = self.of_user(account.uid)
        path.mkdir(mode=0o700, exist_ok=True)
        if os.geteuid() == 0:
            os.chown(path, account.uid, account.gid)
        return path

    def team(self, name: str, members: Set[int]) -> Path:
        """Create a team's workspace if needed, open it to those uids, and return it."""
        path = self.of_team(name)
        if not path.is_dir():
            path.mkdir(mode=0o700)
            self._admitted.pop(name, None)
            if os.geteuid() == 0:
                shared_folders.share(path, members)
        self.admit(name, members)
        return path

    def teams(self) -> list[str]:
        return os.listdir(self._teams)

    def uids(self) -> list[int]:
        return [int(name) for name in os.listdir(self._users) if name.isdecimal()]

    def admit(self, team: str, members: Set[int]) -> bool:
        """Open a team's folder to those uids alone, and return whether that is a change.

        A server without root has only one user, and does nothing.
        """
        if os.geteuid() != 0 or self._admitted.get(team) == members:
            return False
        shared_folders.admit(self._teams / team, members)
        self._admitted[team] = members
        return True

    def set_aside_team(self, name: str) -> Path | None:
        """Move a team's folder out of its members' reach. Return where it is, if it had any file."""
        self._admitted.pop(name, None)
        return move_aside(self.of_team(name), self._removed / "teams" / _dated(name))

    def set_aside_project(self, name: str, workspaces: Iterable[Path]) -> Path | None:
        """Move a project's folders out of those workspaces. Return where they are, if they had any file."""
        destination = make_closed(self._removed / "projects" / _dated(name))
        for workspace in workspaces:
            try:
                projects = open_below(workspace, ["projects"], os.O_PATH | os.O_DIRECTORY)
            except (FileNotFoundError, NotADirectoryError):
                continue
            try:
                move_aside(name, destination / f"{workspace.parent.name}-{workspace.name}", projects)
            finally:
                os.close(projects)
        if any(destination.iterdir()):
            return destination
        destination.rmdir()
        return None

    def _has_acls(self) -> bool:
        try:
            os.getxattr(self._teams, "system.posix_acl_access")
        except OSError as error:
            return not shared_folders.lacks_acls(error)
        return True


def _dated(name: str) -> str:
    return f"{name}-{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}"
