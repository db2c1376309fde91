"""The persistent folder that each run is given."""

import os
from pathlib import Path

from rota.model.people import Account


class Workspaces:
    def __init__(self, home: Path) -> None:
        self._users = home / "workspaces" / "users"
        for folder in (self._users.parent, self._users):
            folder.mkdir(exist_ok=True)
            folder.chmod(0o711)

    def private(self, account: Account) -> Path:
        """Only the server can write the folder above, so nobody can put a link in its place."""
        path = self._users / str(account.uid)
        path.mkdir(mode=0o700, exist_ok=True)
        if os.geteuid() == 0:
            os.chown(path, account.uid, account.gid)
        return path
