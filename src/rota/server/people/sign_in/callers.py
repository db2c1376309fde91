"""Finds the user behind a call. A member of an allowed Unix group is enrolled at their first call."""

import asyncio
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from rota.model.errors import NotAllowed, Unavailable
from rota.model.people import Account, Membership, Person, Principal
from rota.server.core.audit import Audit
from rota.server.people.accounts import LOOKUP_THREADS, in_any, look_up, own_account
from rota.server.people.directory import Directory
from rota.server.people.sign_in.tokens import Tokens

_SWEEP_EVERY = 300
_SWEEP_CONNECTED_EVERY = 3  # for those who have a stream or a connection open


class Callers:
    def __init__(self, directory: Directory, tokens: Tokens, audit: Audit, shared: bool, groups: Sequence[str]) -> None:
        self._directory, self._tokens, self._audit = directory, tokens, audit
        self._shared, self._groups = shared, groups
        self.requirements: list[Callable[[Principal], None]] = [tokens.require_valid]  # each raises once access ends
        self.revocation = tokens.revocation
        directory.on_person_changed.append(self.revocation.recheck)
        self._connected: set[int] = set()  # people to look up at the next sweep
        self._someone_connected = asyncio.Event()

    async def by_uid(self, uid: int) -> Principal:
        if uid == os.geteuid() and (owner := self._directory.with_uid(uid)):
            return Principal(owner)
        self._require_shared()
        if not (account := await look_up(uid)):
            raise NotAllowed(f"This machine has no account with uid {uid}, so Rota cannot tell who you are.")
        person = self._directory.with_uid(uid, account.name)
        if not person or person.membership is Membership.LEFT:
            return Principal(await self._enrol(account))
        return await self.checked(Principal(person))

    async def by_token(self, secret: str) -> Principal:
        return await self.checked(self._tokens.bearer(secret))

    def current(self, principal: Principal) -> Principal:
        """Return the caller with their latest record, or raise if their access has ended.

        A role may have been taken away while their request was on its way.
        """
        person = self._directory.people[principal.person.id]
        if person.membership is Membership.REMOVED:
            raise NotAllowed(f"{person.name} has been removed from this server. Ask an admin.")
        if person.membership is Membership.LEFT:
            raise NotAllowed(f"{person.name} is no longer in a Unix group that may use this server. Ask an admin.")
        if person.membership is Membership.LAPSED:
            raise NotAllowed(f"{person.name} is no longer in a group that may use this server. Ask an admin.")
        if not person.active:
            raise NotAllowed(f"The Unix account of {person.name} was deleted. Ask an admin to add you.")
        for require in self.requirements:
            require(principal)
        return replace(principal, person=person)

    def still_connected(self, principal: Principal) -> Principal:
        """Do as `current` does, for a caller with an open stream. Their Unix group is checked again in seconds."""
        principal = self.current(principal)
        if principal.person.membership is Membership.ENROLLED:
            self._connected.add(principal.person.id)
            self._someone_connected.set()
        return principal

    def is_active(self, person: int) -> bool:
        return self._directory.people[person].active

    def recalled(self, person: int, token: str | None, session: str | None) -> Principal:
        """Return the caller who was given something earlier, unless the access that they had then has ended."""
        if person not in self._directory.people:
            raise NotAllowed("There is no such user.")
        return self.current(Principal(self._directory.people[person], token=token, session=session))

    async def keep_sweeping(self) -> None:
        """Check enrolled users' groups periodically, so that those who leave lose their tokens without a call."""
        due = 0.0
        while True:
            people, self._connected = self._connected, set()
            self._someone_connected.clear()
            if time.monotonic() >= due:
                people, due = set(self._directory.people), time.monotonic() + _SWEEP_EVERY
            for number in people:
                if (person := self._directory.people[number]).membership is Membership.ENROLLED:
                    await self._still_in_group(person)
            await asyncio.sleep(_SWEEP_CONNECTED_EVERY)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._someone_connected.wait(), due - time.monotonic())

    async def checked(self, principal: Principal) -> Principal:
        """Return an authenticated caller, or raise if they may no longer use the server."""
        person = principal.person
        if person.uid != os.geteuid():
            self._require_shared()
        if person.membership is Membership.ENROLLED and await self._still_in_group(person) is None:
            raise Unavailable(f"The account or group of {person.name} cannot be looked up. Is the directory down?")
        return self.current(principal)

    def _require_shared(self) -> None:
        if not self._shared:
            raise NotAllowed("This is someone else's personal server. Unset ROTA_HOME to use your own.")

    async def _in_group(self, account: Account) -> bool | None:
        return await asyncio.get_running_loop().run_in_executor(LOOKUP_THREADS, in_any, account, self._groups)

    async def _still_in_group(self, person: Person) -> bool | None:
        """Return whether a user is still in an allowed group, and revoke their access if not.

        Return None if the system cannot say, which is no reason to take anything away.
        """
        account = await own_account(person)
        member = await self._in_group(account) if account else None
        person = self._directory.people[person.id]
        if member is False and person.membership is Membership.ENROLLED:
            self._directory.put(replace(person, membership=Membership.LEFT, admin=False))
            self._tokens.revoke_all(person)
            self._audit.note(None, "user left", person.name)
        return member

    async def _enrol(self, account: Account) -> Person:
        if not await self._in_group(account):
            join = f", or to put you in the Unix group {' or '.join(self._groups)}" if self._groups else ""
            raise NotAllowed(
                f"You are not a user of this server. Ask an admin to run `rota user add {account.name}`{join}."
            )
        directory = self._directory
        person = directory.with_uid(account.uid, account.name)
        if person and person.membership is not Membership.LEFT:
            return self.current(Principal(person)).person  # another call of theirs came first
        if not person and directory.find(account.name):
            raise NotAllowed(f"Another user of this server is called {account.name}. Ask an admin to add you.")
        person = person or Person(directory.next_id(), account.name, account.name, account.uid)
        self._audit.note(None, "user enrol", person.name)
        return directory.put(replace(person, membership=Membership.ENROLLED))
