"""What admins do to people."""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

from rota.control.accounts import look_up
from rota.control.audit import Audit
from rota.control.directory import Directory
from rota.control.permissions import require_admin
from rota.control.runs import Runs
from rota.control.tokens import Tokens
from rota.model.errors import BadInput, NotFound, Refused, quoted
from rota.model.notifications import checked_email
from rota.model.people import Account, Membership, Person, Principal, checked_name
from rota.model.words import counted


@dataclass(frozen=True)
class PersonChange:
    """None leaves a field as it is."""

    admin: bool | None = None
    teams: Sequence[str] | None = None
    account: str | None = None
    weight: float | None = None
    priority: int | None = None
    uid: int | None = None  # in place of an account
    gid: int | None = None  # by default the uid
    sign_in: str | None = None  # "none" clears it


class People:
    def __init__(self, directory: Directory, tokens: Tokens, runs: Runs, audit: Audit, shared: bool) -> None:
        self._directory, self._tokens, self._runs, self._audit = directory, tokens, runs, audit
        self._shared = shared

    async def add(self, principal: Principal, name: str, change: PersonChange) -> Person:
        """With no account named, they get the Unix account of their name, if there is one."""
        require_admin(principal, "add users")
        if not self._shared:
            raise Refused("A personal server serves only its owner. `sudo rota server install` sets up a shared one.")
        checked_name(name)
        account = await self._account(change) or (None if change.uid else await look_up(name))
        known = self._directory.find(name)
        if known and known.membership is Membership.ADDED:
            raise Refused(f"{name} is already a user. `rota user set {name}` changes them.")
        if known and account and not change.account and known.uid not in (None, account.uid):
            raise Refused(
                f"An earlier user was called {name}, with another uid, and the name carries their logs and charges.\n"
                f"If this is the same person, add --account {name}. If not: `rota user add NEW-NAME --account {name}`."
            )
        person = replace(known, membership=Membership.ADDED) if known else Person(self._directory.next_id(), name)
        return await self._save(principal, "user add", person, change, account)

    async def change(self, principal: Principal, name: str, change: PersonChange) -> Person:
        require_admin(principal, "change users")
        account = await self._account(change)
        person = self._directory.person(name)
        if change.admin is False:
            self._require_another_admin(principal, person)
        if (account or change.uid) and person.uid == os.geteuid():
            raise Refused(f"{name} runs this server, so their account cannot be changed.")
        return await self._save(principal, "user set", person, change, account)

    async def remove(self, principal: Principal, name: str, force: bool) -> None:
        """Their history, charges and files stay."""
        require_admin(principal, "remove users")
        person = self._directory.person(name, past=True)
        self._require_another_admin(principal, person)
        runs, _ = self._runs.listed(person.id, None)
        if runs and not force:
            raise Refused(f"{name} has {counted(len(runs), 'live run')}. Add --force to cancel them.")
        self._runs.cancel_all_of(principal, person)
        self._tokens.revoke_all(person)
        self._directory.put(replace(person, membership=Membership.REMOVED, admin=False, teams=()))
        await self._audit.record(principal, "user remove", name)

    async def _account(self, change: PersonChange) -> Account | None:
        if (change.uid and change.account) or (change.gid and not change.uid):
            raise BadInput("Give either --account, or --uid with or without --gid.")
        if (name := change.account) is None:
            return None
        if account := await look_up(name):
            return account
        raise NotFound(f"This machine has no Unix account {quoted(name)}.")

    async def _save(
        self, principal: Principal, action: str, person: Person, change: PersonChange, account: Account | None
    ) -> Person:
        directory = self._directory
        if account:
            if holder := self._other_holder(person, account.uid, account.name):
                raise Refused(f"The Unix account {account.name} is already {holder.name}'s.")
            if account.uid == os.geteuid() and person.uid != account.uid:
                raise Refused(f"The Unix account {account.name} runs this server, so nobody else can have it.")
            person = replace(person, account=account.name, uid=account.uid, gid=None)
        elif change.uid:
            if holder := self._other_holder(person, change.uid, None):
                raise Refused(f"The uid {change.uid} is already {holder.name}'s.")
            person = replace(person, account=None, uid=change.uid, gid=change.gid or change.uid)
        if change.teams is not None:
            person = replace(person, teams=tuple(directory.team(name).name for name in dict.fromkeys(change.teams)))
        if change.sign_in is not None:
            person = self._with_sign_in(person, change.sign_in)
        plain = {name: getattr(change, name) for name in ("admin", "weight", "priority")}
        person = directory.put(replace(person, **{name: value for name, value in plain.items() if value is not None}))
        teams = None if change.teams is None else ",".join(change.teams) or "none"
        await self._audit.record(principal, action, person.name, asdict(change) | {"teams": teams})
        return person

    def _with_sign_in(self, person: Person, typed: str) -> Person:
        email = None if typed.lower() == "none" else checked_email(typed).lower()
        for other in list(self._directory.people.values()):
            if email and other.sign_in == email and other.id != person.id:
                if other.active:
                    raise Refused(
                        f"{other.name} signs in as {email}. First `rota user set {other.name} --sign-in none`."
                    )
                self._directory.put(replace(other, sign_in=None, subject=None))
        return replace(person, sign_in=email, subject=None)

    def _other_holder(self, person: Person, uid: int, account: str | None) -> Person | None:
        """The system may give a uid to a new account. One that an admin gave is held whatever its name."""
        others = (each for each in self._directory.people.values() if each.active and each.id != person.id)
        return next(
            (each for each in others if each.uid == uid and (not account or each.account in (None, account))), None
        )

    def _require_another_admin(self, principal: Principal, person: Person) -> None:
        """The check and the change have no `await` between them, so two requests cannot both pass.

        Root does not count as another admin unless root is asking: a lab's admins may not have its password.
        """
        owner = os.geteuid()
        if person.uid == owner:
            raise Refused(f"{person.name} runs this server, and is always its last admin.")
        others = [each for each in self._directory.people.values() if each.admin and each.active and each != person]
        if person.admin and principal.person.uid != owner and all(each.uid == owner for each in others):
            raise Refused(f"{person.name} is the last admin. First make another: `rota user set NAME --admin`.")
