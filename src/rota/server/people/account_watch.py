"""Notices users whose Unix account has gone, before anyone else can have their uid.

An account is *deleted* when it has left /etc/passwd, or its uid or name is now another's. Its person then loses all
access, until an admin restores them. It is only *missing* when a directory server does not give it, which may be an
outage. Its person's waiting runs are then held until it is back. Unlike a directory server, /etc/passwd is never down.
"""

import asyncio
import ctypes
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import NamedTuple

from rota.model.checks import Check, Health
from rota.model.people import Membership, Person
from rota.model.runs import Hold
from rota.model.words import listed
from rota.node.isolation import kernel
from rota.server.core.audit import Audit
from rota.server.core.live import LiveRuns
from rota.server.people.accounts import look_up
from rota.server.people.directory import Directory
from rota.server.people.sign_in.tokens import Tokens

log = logging.getLogger(__name__)

_ASK_DIRECTORY_EVERY = 60
_DOCTOR_TIMEOUT = 5  # seconds for which `rota doctor` waits for a directory server
_DELETED = "Its owner's Unix account was deleted."
_MISSING = "Its owner's Unix account cannot be found. It is released when that is back."
PASSWD, PREVIOUS_PASSWD = "/etc/passwd", "/etc/passwd-"  # useradd and userdel keep the version before as the second

_IN_CLOSE_WRITE, _IN_MOVED_TO = 0x8, 0x80


class Passwd(NamedTuple):
    """What /etc/passwd held when it was read."""

    modified: int  # in nanoseconds
    uids: dict[str, int]  # by name


def read_passwd(path: str = PASSWD) -> Passwd | None:
    """Return None for a file that is missing, or that an editor has only partly written."""
    try:
        with open(path, "rb") as file:
            data, about = file.read(), os.fstat(file.fileno())
    except OSError:
        return None
    rows = (line.split(":") for line in reversed(os.fsdecode(data).splitlines()))
    uids = {row[0]: int(row[2]) for row in rows if len(row) > 2 and row[2].isdecimal()}
    whole = 0 in uids.values() and data.endswith(b"\n") and len(data) == about.st_size
    return Passwd(about.st_mtime_ns, uids) if whole else None


@contextmanager
def watching_passwd(changed: Callable[[], None]) -> Iterator[None]:
    """Call `changed` on the event loop whenever /etc/passwd may have been written. Raises OSError."""
    libc, loop = ctypes.CDLL(None, use_errno=True), asyncio.get_running_loop()
    folder, name = os.path.split(os.fsencode(PASSWD))

    def read_events() -> None:
        if name + b"\0" in os.read(fd, 1 << 16):
            changed()

    fd = kernel.call(libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))
    try:
        kernel.call(libc.inotify_add_watch(fd, folder, _IN_CLOSE_WRITE | _IN_MOVED_TO))
        loop.add_reader(fd, read_events)
        yield
    finally:
        loop.remove_reader(fd)
        os.close(fd)


class AccountWatch:
    def __init__(self, directory: Directory, live: LiveRuns, tokens: Tokens, audit: Audit) -> None:
        self._directory, self._live, self._tokens, self._audit = directory, live, tokens, audit
        self._missing: set[int] = set()  # people's ids
        self._runs_outdated = True  # whether any run may be held or free when it should not be
        self._wake = asyncio.Event()
        directory.on_person_replaced.append(self._on_change)

    async def run(self) -> None:
        if os.geteuid() != 0:
            return  # all its work runs as the server's own account
        with ExitStack() as stack:
            try:
                stack.enter_context(watching_passwd(self._passwd_changed))
            except OSError as error:
                log.warning("/etc/passwd cannot be watched, so it is read each minute: %s", error.strerror)
            while True:
                await self.check(ask_directory=True)
                with suppress(TimeoutError):
                    async with asyncio.timeout(_ASK_DIRECTORY_EVERY):
                        while True:
                            await self._wake.wait()
                            self._wake.clear()
                            await self.check()

    async def check(self, ask_directory: bool = False) -> None:
        """Compare users with /etc/passwd. Without `ask_directory`, look up only those whom it puts in doubt."""
        passwd = self._check_passwd()
        local = passwd.uids if passwd else {}
        local_uids = set(local.values())
        for person in self._watched():
            in_doubt = person.in_passwd_at is not None or person.uid in local_uids or person.account in local
            if local.get(person.account or "") != person.uid and (in_doubt or ask_directory):
                await self._look_up(person, left_passwd=bool(passwd) and person.in_passwd_at is not None)
        if self._runs_outdated or self._missing:
            self._hold_waiting_runs()

    async def checks(self) -> list[Check]:
        with suppress(TimeoutError):
            async with asyncio.timeout(_DOCTOR_TIMEOUT):
                await self.check(ask_directory=True)
        people, checks = self._directory.people, []
        if deleted := [each.name for each in people.values() if each.membership is Membership.DELETED]:
            detail = f"The Unix account of {listed(deleted, 50)} was deleted, so they have no access."
            hint = (
                "Run `rota user remove --force NAME`. If it is back and still theirs, `rota user add NAME --restore`."
            )
            checks.append(Check("Accounts", Health.WARNING, detail, hint))
        if missing := [people[each].name for each in sorted(self._missing)]:
            detail = f"The Unix account of {listed(missing, 50)} cannot be found, so their waiting runs are held."
            hint = "If the directory server is up and they have left, run `rota user remove --force NAME`."
            checks.append(Check("Accounts", Health.WARNING, detail, hint))
        return checks

    def _watched(self) -> list[Person]:
        """Return the people whose work runs as an account of this machine, other than the server's."""
        people = self._directory.people.values() if os.geteuid() == 0 else ()
        return [each for each in people if each.holds_uid and each.account and each.uid != 0]

    def _passwd_changed(self) -> None:
        """Read /etc/passwd at once, since a useradd may undo a userdel within milliseconds."""
        self._check_passwd()
        self._wake.set()

    def _check_passwd(self) -> Passwd | None:
        """Note which accounts are in /etc/passwd, and find those that are there again after an absence."""
        if not (passwd := read_passwd()):
            return None
        previous = read_passwd(PREVIOUS_PASSWD)
        if previous and previous.modified >= passwd.modified:
            previous = None  # it is still being written: once whole, it is given its original's time
        for person in self._watched():
            account, since = person.account or "", person.in_passwd_at
            if passwd.uids.get(account) != person.uid:
                if since is not None:
                    self._missing.add(person.id)
            elif since is None:  # it is seen here for the first time, as on a machine that is being rebuilt
                self._runs_outdated |= person.id in self._missing
                self._missing.discard(person.id)
                self._directory.put(replace(person, in_passwd_at=passwd.modified))
            elif person.id in self._missing or (
                previous and previous.modified > since and previous.uids.get(account) != person.uid
            ):
                self._mark_deleted(person)
        return passwd

    async def _look_up(self, person: Person, left_passwd: bool) -> None:
        found = await look_up(person.uid or 0) or await look_up(person.account or "")
        if self._directory.people[person.id] is not person:
            self._wake.set()  # they were changed meanwhile
        elif found and (found.name, found.uid) == (person.account, person.uid):
            self._runs_outdated |= person.id in self._missing
            self._missing.discard(person.id)
            if left_passwd:  # it was moved to a directory server
                self._directory.put(replace(person, in_passwd_at=None))
        elif found or left_passwd:
            self._mark_deleted(person)
        else:
            self._missing.add(person.id)

    def _mark_deleted(self, person: Person) -> None:
        self._directory.put(replace(person, membership=Membership.DELETED))

    def _on_change(self, before: Person | None, person: Person) -> None:
        if before and (before.holds_uid, before.account, before.uid) == (person.holds_uid, person.account, person.uid):
            return
        self._missing.discard(person.id)
        self._runs_outdated |= before is not None
        self._wake.set()
        if person.membership is Membership.DELETED:
            self._tokens.revoke_all(person)
            self._audit.note(None, "account deleted", person.name, {"uid": person.uid})

    def _hold_waiting_runs(self) -> None:
        """Hold the waiting runs of users with no account, and release those whose owner has one again."""
        self._runs_outdated = False
        people = self._directory.people.values()
        reasons = dict.fromkeys(self._missing, _MISSING)
        reasons |= {each.id: _DELETED for each in people if each.membership is Membership.DELETED}
        for run_id in [run.id for run in self._live if run.owner in reasons or run.hold is Hold.RULES]:
            run = self._live[run_id]
            held_for_it = run.hold is Hold.RULES and run.reason in (_DELETED, _MISSING)
            reason = reasons.get(run.owner, "")
            if run.unadmitted and not run.slurm_job and (held_for_it or not run.hold) and run.reason != reason:
                self._live.update(replace(run, hold=Hold.RULES if reason else None, reason=reason))
