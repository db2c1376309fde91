"""Reports who uses how much of the server's disk, from the latest survey."""

import asyncio
import json
import sys
import time
from array import array
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

from rota.model.checks import Check, Health
from rota.model.errors import Unavailable
from rota.model.limits import Scope
from rota.model.people import Person, Principal
from rota.model.storage.mounts import MountKind
from rota.model.words import counted, format_size
from rota.server.attempts.service import Spawn
from rota.server.core.permissions import require_self
from rota.server.core.store.history import owners_from
from rota.server.core.store.store import Store
from rota.server.features.disk import survey
from rota.server.features.disk.survey import NOBODY, OWNERS_TYPE, SurveyRequest, Usage
from rota.server.features.volumes.attachments import Attachments
from rota.server.features.workspaces.service import Workspaces
from rota.server.people.directory import Directory
from rota.server.quotas.limits import Limits
from rota.storage.guard.client import DiskGuard
from rota.storage.space import Resource, margin, space

_NO_USAGE = Usage({}, {}, [], True)
_QUICK = 1  # a survey that takes fewer seconds is made afresh for each caller
_REST = 4  # the pause after a slower survey, as a multiple of the time that it took
_LONGEST_SURVEY = 3600
_SURVEY_TIMEOUT = 5
_USERS_NAMED = 3


@dataclass(frozen=True)
class Survey:
    """The result of measuring the disk once."""

    started_at: float = 0
    took: float = 0
    usage: dict[int, Usage] = field(default_factory=dict)  # by person

    def bytes_of(self, person: Person) -> int:
        """Return the bytes that count against a person's limit."""
        return sum(self.usage.get(person.id, _NO_USAGE).bytes.values())


class StorageRow(NamedTuple):
    person: Person | None  # None for files that are nobody's
    usage: Usage
    volumes: list[int]  # their sizes
    limit: int | None
    measured_at: float

    @property
    def bytes(self) -> int:
        return sum(self.usage.bytes.values()) + sum(self.volumes)

    @property
    def files(self) -> int:
        return sum(self.usage.files.values())


class StorageUsage:
    """Runs surveys of the disk when they are needed, and keeps the latest."""

    def __init__(
        self,
        home: Path,
        store: Store,
        directory: Directory,
        limits: Limits,
        workspaces: Workspaces,
        attachments: Attachments,
        guard: DiskGuard | None,
        image_bytes: Iterable[Callable[[Person], int]],
        spawn: Spawn,
    ) -> None:
        self._home, self._store, self._directory, self._limits = home, store, directory, limits
        self._workspaces, self._attachments, self._guard, self._spawn = workspaces, attachments, guard, spawn
        self._image_bytes = image_bytes
        self._owners = array(OWNERS_TYPE)  # by run id
        self._surveying: asyncio.Task[None] | None = None
        self._error = "it is still being measured"
        self.latest = Survey()

    async def shares(
        self, principal: Principal, user: str | None = None, timeout: float = _SURVEY_TIMEOUT, max_age: float = 0
    ) -> list[StorageRow]:
        """Return one person's use of the disk. An admin who names nobody gets everyone's, largest first.

        It is measured again unless the last survey began within `max_age` seconds.
        """
        require_self(principal, user, "see someone else's storage")
        named = self._directory.person(user, past=True) if user is not None else principal.person
        if not 0 <= time.time() - self.latest.started_at < max_age:
            await self.refresh(timeout)
        if not self.latest.started_at:
            raise Unavailable(f"The use of the disk is not known yet: {self._error}. Ask again in a minute.")
        if user is not None or not principal.admin:
            return [self._row(named)]
        rows = map(self._row, [*self._directory.people.values(), None])
        shown = (each for each in rows if each.bytes or each.files or (each.person and each.person.active))
        return sorted(shown, key=lambda each: -each.bytes)

    def used_by(self, scope: Scope) -> int | None:
        """Return a user's bytes as last measured, for `rota limits`."""
        person = self._directory.find(scope.name) if scope.kind == "user" else None
        return self.latest.bytes_of(person) if person and self.latest.started_at else None

    async def refresh(self, timeout: float | None) -> None:
        """Wait up to `timeout` seconds for a survey that begins after this call. A slow one is not repeated soon."""
        asked_at, latest = time.time(), self.latest
        if latest.took > _QUICK and 0 <= asked_at - latest.started_at < latest.took * (1 + _REST):
            return
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                for _ in range(2):  # one that is under way may have begun too early
                    if not self._surveying or self._surveying.done():
                        self._surveying = self._spawn(self._survey())
                    await asyncio.wait([self._surveying])
                    if self.latest.started_at >= asked_at:
                        return

    def limit_in_use(self, key: str, scope: Scope) -> Fraction | None:
        used = self.used_by(scope) if key == "storage" else None
        return None if used is None else Fraction(used)

    async def checks(self, principal: Principal) -> list[Check]:
        """Name the largest users to an admin, and tell anyone else their own use."""
        disk, inodes = space(self._home, Resource.BYTES), space(self._home, Resource.INODES)
        detail = f"{format_size(disk.free)} of {format_size(disk.total)} is free"
        detail += f", and {counted(inodes.free, 'inode')}." if inodes.total else "."
        if self._guard and (reserved := self._guard.state.reserved):
            detail += f" Rota holds {format_size(reserved)} more in reserve."
        try:
            rows = [
                each for each in await self.shares(principal, timeout=_SURVEY_TIMEOUT / 2) if each.bytes or each.files
            ]
        except Unavailable as error:
            rows, detail = [], f"{detail} {error}"
        if inodes.free < 2 * margin(inodes.total, Resource.INODES):
            rows.sort(key=lambda each: -each.files)
        if rows:
            users = ", ".join(map(_described, rows[:_USERS_NAMED]))
            detail += f" The largest users are: {users}." if principal.admin else f" Your own use: {users}."
        bans = {ban.uid for ban in self._guard.state.bans if ban.applies()} if self._guard else set()
        if banned := [it.name for it in self._directory.people.values() if it.holds_uid and it.uid in bans]:
            detail += f" Runs of {', '.join(banned)} nearly filled the disk, and no more of theirs can start."
        pairs = ((disk, Resource.BYTES), (inodes, Resource.INODES))
        if banned or any(each.free < 2 * margin(each.total, resource) for each, resource in pairs):
            return [Check("Disk", Health.WARNING, detail, "Free some space. `rota storage` shows who uses what.")]
        return [Check("Disk", Health.OK, detail)]

    def limit_of(self, person: Person) -> int | None:
        value = self._limits.rules(time.time()).personal(person, "storage").value
        return None if value is None else int(value)

    def _row(self, person: Person | None) -> StorageRow:
        usage = self.latest.usage.get(person.id if person else NOBODY, _NO_USAGE)
        volumes = [volume.size for volume in self._attachments.within(Scope("user", person.name))] if person else []
        return StorageRow(person, usage, volumes, self.limit_of(person) if person else None, self.latest.started_at)

    async def _survey(self) -> None:
        started_at, began = time.time(), time.monotonic()
        try:
            await self._store.journal.commit_if_possible()
            await asyncio.to_thread(self._learn_owners)
            answer = await _run_survey(json.dumps(self._survey_request()).encode() + b"\n" + self._owners.tobytes())
            usage = {int(person): Usage(*each) for person, each in json.loads(answer).items()}
            self._add_images(usage)
            self.latest = Survey(started_at, time.monotonic() - began, usage)
        except (OSError, ValueError, Unavailable) as error:
            self._error = f"measuring it failed ({str(error) or 'it took too long'})"

    def _add_images(self, usage: dict[int, Usage]) -> None:
        """Add the images that the container daemon holds to the build caches that the survey found."""
        for person in self._directory.people.values():
            if size := sum(of(person) for of in self._image_bytes):
                sizes = usage.setdefault(person.id, Usage({}, {}, [], True)).bytes
                sizes["images"] = sizes.get("images", 0) + size

    def _learn_owners(self) -> None:
        """Add the owners of the runs that were submitted since the last survey."""
        for run, owner in owners_from(self._store.database, len(self._owners)):
            self._owners.extend([NOBODY] * (run - len(self._owners)))
            self._owners.append(owner)

    def _survey_request(self) -> SurveyRequest:
        people = [person for person in self._directory.people.values() if person.holds_uid]
        workspaces = (self._workspaces.of(person, team) for person in people for team in (None, *person.teams))
        return SurveyRequest(
            str(self._home),
            str(self._guard.scratch if self._guard else self._home / "scratch"),
            list({each.source for each in workspaces if each.kind is MountKind.PATH}),
            [(person.uid, person.id) for person in people if person.uid is not None],
        )


async def _run_survey(request: bytes) -> bytes:
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(sys.executable, "-P", "-m", survey.__name__, stdin=pipe, stdout=pipe)
    try:
        answer, _ = await asyncio.wait_for(process.communicate(request), _LONGEST_SURVEY)
    finally:
        with suppress(ProcessLookupError):
            process.kill()
    return answer


def _described(row: StorageRow) -> str:
    name = row.person.name if row.person else "(set aside)"
    return f"{name} ({format_size(row.bytes)} in {counted(row.files, 'file')})"
