"""Keeps each person's workspace and outputs under a uid only for as long as that uid is theirs.

All that the server keeps for one uid, which is moved aside when its holder loses the uid.
"""

import asyncio
import logging
import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from rota.model.checks import Check, Health
from rota.model.errors import Unavailable
from rota.model.people import Account, Person
from rota.model.words import listed
from rota.server.features.workspaces.folders import Workspaces
from rota.server.people.accounts import own_account
from rota.server.people.directory import Directory
from rota.storage.artifacts import Artifacts
from rota.storage.removals import change_owner, move_aside


class UserFolders:
    """A `label` says whose the folders are. Every method raises OSError."""

    def __init__(self, home: Path) -> None:
        self._workspaces, self._artifacts, self._shipped = Workspaces(home), Artifacts(home), home / "shipped"

    def uids(self) -> set[int]:
        """Return those that have a workspace or outputs."""
        return {*self._workspaces.uids(), *self._artifacts.uids()}

    def labels(self) -> set[str]:
        """Return those under which anything is set aside."""
        return {*os.listdir(self._workspaces.of_removed_user("")), *self._artifacts.labels()}

    def set_aside(self, uid: int, label: str) -> None:
        move_aside(self._workspaces.of_user(uid), self._workspaces.of_removed_user(label))
        self._artifacts.set_aside(uid, label)
        for folder in self._shipped.glob("*"):  # a run's next attempt gives it back
            with suppress(FileNotFoundError):
                if folder.stat().st_uid == uid:
                    os.chown(folder, 0, 0)

    def kept(self, label: str) -> list[Path]:
        """Return the folders that are set aside under a label."""
        workspace = self._workspaces.of_removed_user(label)
        return [*filter(Path.exists, [workspace]), *self._artifacts.kept(label)]

    def bring_back(self, label: str, former_uids: Collection[int], account: Account) -> None:
        """Put them under an account's uid. With `former_uids` this visits every file, so call it in a thread."""
        for folder in self.kept(label):
            change_owner(folder, former_uids, account)
        self._artifacts.bring_back(label, account.uid)
        if (kept := self._workspaces.of_removed_user(label)).exists():
            place = self._workspaces.of_user(account.uid)
            in_use = place.exists() and any(place.iterdir())
            kept.rename(place / f"restored-{os.urandom(4).hex()}" if in_use else place)


log = logging.getLogger(__name__)

_UNCLAIMED = "unclaimed"  # the label for folders of a uid that no record explains


class UserFiles:
    def __init__(self, home: Path, directory: Directory) -> None:
        self._directory, self._folders = directory, UserFolders(home)
        self._failures: dict[int, str] = {}  # by uid
        self._moving = asyncio.Lock()
        directory.on_person_replaced.append(self._on_change)

    async def restore(self) -> None:
        """At the server's start, finish the moves that an earlier server did not make."""
        for uid in self._folders.uids():
            holder = self._directory.with_uid(uid)
            self._set_aside(uid, _label(holder) if holder else f"{_UNCLAIMED}-{uid}")
        labels = self._folders.labels()
        for person in [each for each in self._directory.people.values() if each.holds_uid and _label(each) in labels]:
            try:
                await self.bring_back(person)
            except Unavailable as error:
                log.warning("%s", error)

    def kept(self, person: Person) -> list[Path]:
        """Return where a person's files are set aside."""
        return self._folders.kept(_label(person))

    async def bring_back(self, person: Person) -> None:
        """Give a person what was set aside for them, under the uid that they have now."""
        async with self._moving:
            if not self.kept(person) or not (account := await own_account(person)):
                return
            former_uids = {uid for _, uid in person.former_accounts} - {account.uid}
            try:
                await asyncio.to_thread(self._folders.bring_back, _label(person), former_uids, account)
            except OSError as error:
                cause = f"The files of {person.name} could not be brought back from {error.filename}: {error.strerror}."
                raise Unavailable(f"{cause}\nThe server tries again when it is restarted.") from None
            self._set_aside(account.uid, _label(person))  # if they were removed again meanwhile

    def checks(self) -> list[Check]:
        mend = "Correct that, and run `rota server restart` before the uid is given out again."
        checks = [Check("Users' files", Health.ERROR, detail, mend) for detail in self._failures.values()]
        labels = sorted(label for label in self._folders.labels() if label.startswith(f"{_UNCLAIMED}-"))
        if unclaimed := [str(path) for label in labels for path in self._folders.kept(label)]:
            detail = f"Files of a uid that was no user's are set aside in {listed(unclaimed)}."
            checks.append(Check("Users' files", Health.WARNING, detail, "Give them to their owner, or delete them."))
        return checks

    def _on_change(self, before: Person | None, person: Person) -> None:
        had, has = (each.uid if each and each.holds_uid else None for each in (before, person))
        if had == has:
            return
        if before and had is not None:
            self._set_aside(had, _label(before))
        if has is not None:
            self._set_aside(has, f"{_UNCLAIMED}-{has}", new_holder=person)

    def _set_aside(self, uid: int, label: str, new_holder: Person | None = None) -> None:
        """Do nothing while someone other than `new_holder` holds the uid."""
        holders = (each for each in self._directory.people.values() if each.uid == uid and each.holds_uid)
        if os.geteuid() != 0 or uid == 0 or any(each is not new_holder for each in holders):
            return
        try:
            self._folders.set_aside(uid, label)
        except OSError as error:
            self._failures[uid] = f"{error.filename} could not be moved out of uid {uid}'s reach: {error.strerror}."
            log.warning("%s", self._failures[uid])


def _label(person: Person) -> str:
    return f"{person.name.partition('~')[0]}-{person.id}"
