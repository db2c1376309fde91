"""Moves a person's workspace and outputs aside when they lose their uid, and back when they have one again.

So whoever is given the uid next gets none of their files.
"""

import asyncio
import logging
import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from rota.model.checks import Check, Health
from rota.model.errors import Unavailable
from rota.model.people import Account, Person, Principal
from rota.model.words import listed
from rota.server.features.workspaces.folders import WorkspaceFolders
from rota.server.people.accounts import own_account
from rota.server.people.directory import Directory
from rota.storage.artifacts import Artifacts
from rota.storage.removals import change_owner, intended_name, move_aside, move_back, moved_to

log = logging.getLogger(__name__)
_UNCLAIMED = "unclaimed"  # the label for folders of a uid that no record explains
# Such folders are labelled damaged~UID~ID~ID... while there are people whose record, and so whose uid, is lost.
# The one of those people who is given that uid again gets them.
_DAMAGED = "damaged"
_MOST_IDS = 40  # that fit in a folder's name


class UserFolders:
    """All the folders that the server keeps for each uid.

    A `label` says whose the folders are once they are set aside. Every method raises OSError.
    """

    def __init__(self, home: Path) -> None:
        self._workspaces, self._artifacts, self._shipped = WorkspaceFolders(home), Artifacts(home), home / "shipped"

    def uids(self) -> set[int]:
        """Return the uids that have a workspace or outputs."""
        return {*self._workspaces.uids(), *self._artifacts.uids()}

    def labels(self) -> set[str]:
        """Return the labels under which anything is set aside."""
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
        """Move a label's folders under an account's uid. With `former_uids` it walks every file: use a thread."""
        for folder in self.kept(label):
            change_owner(folder, former_uids, account)
        self._artifacts.bring_back(label, account.uid)
        for kept in moved_to(self._workspaces.of_removed_user(label)):
            move_back(kept, self._workspaces.of_user(account.uid))

    def change_owner_in_team(self, team: str, former_uids: Collection[int], account: Account) -> None:
        """Give an account its person's earlier files in a team's workspace. Call it in a thread."""
        if (folder := self._workspaces.of_team(team)).exists():
            change_owner(folder, former_uids, account)


class UserFiles:
    """Moves people's folders as their records change."""

    def __init__(self, home: Path, directory: Directory) -> None:
        self._directory, self._folders = directory, UserFolders(home)
        self._failures: dict[int, str] = {}  # by uid
        self._moving = asyncio.Lock()
        directory.on_person_replaced.append(self._on_change)

    async def restore(self) -> None:
        """At the server's start, finish the moves that an earlier server did not make."""
        people = list(self._directory.people.values())
        damaged = "".join([f"~{each.id}" for each in people if each.damaged][:_MOST_IDS])
        for uid in self._folders.uids():
            holder = self._directory.with_uid(uid)
            label = _label(holder) if holder else f"{_UNCLAIMED}-{uid}"
            self._set_aside(uid, f"{_DAMAGED}~{uid}{damaged}" if damaged else label)
        labels = self._folders.labels()
        for person in [each for each in people if each.holds_uid and _labels_of(each, labels)]:
            try:
                await self.bring_back(person)
            except Unavailable as error:
                log.warning("%s", error)

    def kept(self, person: Person) -> list[Path]:
        """Return where a person's files are set aside."""
        return [path for label in _labels_of(person, self._folders.labels()) for path in self._folders.kept(label)]

    async def bring_back(self, person: Person) -> None:
        """Give a person what was set aside for them, under the uid that they have now."""
        async with self._moving:
            if not self.kept(person) or not (account := await own_account(person)):
                return
            former_uids = set(person.former_uids) - {account.uid}
            try:
                for label in _labels_of(person, self._folders.labels()):
                    await asyncio.to_thread(self._folders.bring_back, label, former_uids, account)
            except OSError as error:
                cause = f"The files of {person.name} could not be brought back from {error.filename}: {error.strerror}."
                raise Unavailable(f"{cause}\nThe server tries again when it is restarted.") from None
            self._set_aside(account.uid, _label(person))  # if they were removed again meanwhile

    async def update_team_files(self, before: Person | None, person: Person) -> None:
        """Give a person's uid the files that they made under an earlier one, in teams where that is not yet done."""
        done = before.teams if before and before.holds_uid and before.uid == person.uid else ()
        former_uids = set(person.former_uids) - self._directory.reused_uids(person) - {person.uid}
        if not former_uids or not (account := await own_account(person)):
            return
        for team in set(person.teams) - set(done):
            try:
                await asyncio.to_thread(self._folders.change_owner_in_team, team, former_uids, account)
            except OSError as error:
                cause = f"The files of {person.name} in team {team} could not be given their new uid: {error.strerror}."
                raise Unavailable(f"{cause}\nTo try again, take them out of the team and put them back.") from None

    def checks(self, _principal: Principal) -> list[Check]:
        hint = "Correct that, and run `rota server restart` before the uid is given out again."
        checks = [Check("Users' files", Health.ERROR, detail, hint) for detail in self._failures.values()]
        labels = sorted(label for label in self._folders.labels() if label.startswith(f"{_UNCLAIMED}-"))
        if unclaimed := [str(path) for label in labels for path in self._folders.kept(label)]:
            detail = f"Files of a uid that was no user's are set aside in {listed(unclaimed)}."
            checks.append(Check("Users' files", Health.WARNING, detail, "Give them to their owner, or delete them."))
        labels = sorted(label for label in self._folders.labels() if label.startswith(f"{_DAMAGED}~"))
        if waiting := [str(path) for label in labels for path in self._folders.kept(label)]:
            detail = f"Files of a user whose record was damaged are set aside in {listed(waiting)}."
            hint = "`rota user add NAME --restore` gives them back, if the user has the uid that follows `damaged~`."
            checks.append(Check("Damaged users' files", Health.WARNING, detail, hint))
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
        """Set a uid's folders aside under a label, unless someone other than `new_holder` holds the uid."""
        holders = (each for each in self._directory.people.values() if each.uid == uid and each.holds_uid)
        if os.geteuid() != 0 or uid == 0 or any(each is not new_holder for each in holders):
            return
        try:
            self._folders.set_aside(uid, label)
        except OSError as error:
            self._failures[uid] = f"{error.filename} could not be moved out of uid {uid}'s reach: {error.strerror}."
            log.warning("%s", self._failures[uid])


def _labels_of(person: Person, labels: set[str]) -> list[str]:
    """Return the labels, among these, whose folders are a person's."""
    start = f"{_DAMAGED}~{person.uid}~"
    lost = (each for each in labels if each.startswith(start) and str(person.id) in each.split("~")[2:])
    return [*labels & {_label(person)}, *sorted(lost)]


def _label(person: Person) -> str:
    return f"{person.name.partition('~')[0]}-{person.id}"
