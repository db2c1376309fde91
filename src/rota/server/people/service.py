"""User administration: adding, changing, removing and restoring users."""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

from rota.model.errors import BadInput, NotFound, Refused, quoted
from rota.model.limits import Scope
from rota.model.notifications import checked_email
from rota.model.people import Account, Membership, Person, Principal, checked_name
from rota.model.storage.workspaces import files_note
from rota.model.words import counted
from rota.server.core.audit import Audit
from rota.server.core.permissions import require_admin
from rota.server.features.workspaces.service import Workspaces
from rota.server.features.workspaces.user_files import UserFiles
from rota.server.people.accounts import look_up
from rota.server.people.directory import Directory
from rota.server.people.lost_access import LostAccess
from rota.server.people.sign_in.tokens import Tokens
from rota.server.runs.service import Runs

_GONE = (Membership.REMOVED, Membership.DELETED)  # whose name may go to someone new


@dataclass(frozen=True)
class PersonChange:
    """The fields of a user to change. None leaves a field as it is."""

    admin: bool | None = None
    teams: Sequence[str] | None = None
    account: str | None = None
    weight: float | None = None
    priority: int | None = None
    uid: int | None = None  # in place of an account
    gid: int | None = None  # by default the uid
    sign_in: str | None = None  # "none" clears it


class People:
    def __init__(
        self,
        directory: Directory,
        tokens: Tokens,
        runs: Runs,
        files: UserFiles,
        workspaces: Workspaces,
        lost_access: LostAccess,
        audit: Audit,
        shared: bool,
    ) -> None:
        self._directory, self._tokens, self._runs, self._audit = directory, tokens, runs, audit
        self._files, self._workspaces, self._lost_access, self._shared = files, workspaces, lost_access, shared

    async def add(
        self, principal: Principal, name: str, change: PersonChange, restore: bool = False
    ) -> tuple[Person, list[str]]:
        """Add a user, by default with the Unix account of their name. Return them, and warnings for the admin.

        If a removed user had the name, this is someone new who has nothing of that one's, unless `restore` is set.
        """
        require_admin(principal, "add users")
        if not self._shared:
            raise Refused("A personal server serves only its owner. `sudo rota server install` sets up a shared one.")
        if restore:
            person, warnings = await self._restore(principal, name, change), list[str]()
        else:
            person, warnings = await self._add(principal, name, change)
        if person.uid is None:
            warnings.append(
                f"This machine has no Unix account {person.name}, so they cannot run jobs until given --account. "
                "If only a cluster has an account for them, give its --uid."
            )
        return person, warnings

    async def _add(self, principal: Principal, name: str, change: PersonChange) -> tuple[Person, list[str]]:
        checked_name(name)
        account = await self._account(change) or (None if change.uid else await look_up(name))
        known = self._directory.find(name)
        if known and known.membership not in _GONE:
            if known.membership is Membership.ADDED:
                raise Refused(f"{name} is already a user. `rota user set {name}` changes them.")
            if account and not change.account and known.uid not in (None, account.uid):
                raise Refused(
                    f"An earlier user was called {name}, with another uid.\n"
                    f"If this is the same person, add --account {name}. If not, first `rota user remove {name}`."
                )
            person = replace(known, membership=Membership.ADDED)
            return await self._save(principal, "user add", person, change, account), []
        person = Person(self._directory.next_id(), name, generation=self._next_generation(name))
        person = await self._save(principal, "user add", person, change, account)
        if not known:
            return person, []
        earlier = self._directory.people[known.id].name
        return person, [
            f"An earlier user was called {name}, and is kept as {earlier}. The new one has nothing of theirs. If it is "
            f"the same person, run `rota user remove {name}` and then `rota user add {earlier} --restore`."
        ]

    async def _restore(self, principal: Principal, name: str, change: PersonChange) -> Person:
        """Let a removed user back in, with their history, credits, limits, secrets and files."""
        person = self._directory.person(name, past=True)
        account = await self._account(change)
        if not (account or change.uid) and person.account and not (account := await look_up(person.account)):
            raise Refused(f"This machine has no Unix account {person.account}. Give {name} one with --account.")
        if person.damaged and not (account or change.uid):
            account = await look_up(name.partition("~")[0])
        if (person := self._directory.people[person.id]).membership not in _GONE:
            raise Refused(
                f"{name} has not been removed. To restore an earlier holder of the name, give it as {name}~1."
            )
        if not (account or change.uid) and person.gid is not None:
            change = replace(change, uid=person.uid, gid=person.gid)
        person = replace(person, name=name.partition("~")[0], membership=Membership.ADDED, damaged=False)
        return await self._save(principal, "user restore", person, change, account)

    async def change(self, principal: Principal, name: str, change: PersonChange) -> Person:
        """Change a user.

        Giving an account to one whose own was deleted confirms that it is the same person, and restores them.
        """
        require_admin(principal, "change users")
        account = await self._account(change)
        person = self._directory.person(name, past=True)
        if person.membership is Membership.DELETED and (account or change.uid):
            return await self._restore(principal, name, change)
        if person.membership is not Membership.DELETED:
            person = self._directory.person(name)
        if change.admin is False:
            self.require_another_admin(principal, person)
        if (account or change.uid) and person.uid == os.geteuid():
            raise Refused(f"{name} runs this server, so their account cannot be changed.")
        return await self._save(principal, "user set", person, change, account)

    async def remove(self, principal: Principal, name: str, force: bool) -> str:
        """Remove a user, and return a sentence on where their files were set aside. History and charges stay."""
        require_admin(principal, "remove users")
        person = self._directory.person(name, past=True)
        self.require_another_admin(principal, person)
        runs, _ = self._runs.listed(person.id, None)
        if runs and not force:
            raise Refused(f"{name} has {counted(len(runs), 'live run')}. Add --force to cancel them.")
        self._runs.cancel_all_of(principal, person)
        self._tokens.revoke_all(person)
        self._directory.put(replace(person, membership=Membership.REMOVED, admin=False, teams=(), damaged=False))
        await self._audit.record(principal, "user remove", name)
        await self._lost_access.stop_runs()
        return files_note(self._files.kept(person), self._workspaces.placed(Scope("user", name)))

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
        directory, before = self._directory, self._directory.people.get(person.id)
        holder = self._earlier_holder(person)
        person = self._with_account(person, change, account)
        if change.teams is not None:
            person = replace(person, teams=tuple(directory.team(name).name for name in dict.fromkeys(change.teams)))
        if change.sign_in is not None:
            person = self._with_sign_in(person, change.sign_in)
        plain = {name: getattr(change, name) for name in ("admin", "weight", "priority")}
        if holder:
            directory.rename(holder, f"{holder.name}~{holder.generation}")
        if before and before.name != person.name:
            directory.rename(before, person.name)
        person = directory.put(replace(person, **{name: value for name, value in plain.items() if value is not None}))
        teams = None if change.teams is None else ",".join(change.teams) or "none"
        await self._audit.record(principal, action, person.name, asdict(change) | {"teams": teams})
        await self._lost_access.stop_runs()
        await self._files.bring_back(person)
        await self._files.update_team_files(before, person)
        await self._workspaces.shared()
        return person

    def _with_account(self, person: Person, change: PersonChange, account: Account | None) -> Person:
        before = self._directory.people.get(person.id)
        if account:
            if holder := self._other_holder(person, account.uid, account.name):
                raise Refused(f"The Unix account {account.name} is already {holder.name}'s.")
            if account.uid == os.geteuid() and person.uid != account.uid:
                raise Refused(f"The Unix account {account.name} runs this server, so nobody else can have it.")
            person = replace(person, account=account.name, uid=account.uid, gid=None, in_passwd_at=None)
        elif change.uid:
            if holder := self._other_holder(person, change.uid, None):
                raise Refused(f"The uid {change.uid} is already {holder.name}'s.")
            person = replace(person, account=None, uid=change.uid, gid=change.gid or change.uid)
        if before and before.uid is not None and (before.account, before.uid) != (person.account, person.uid):
            if before.uid != person.uid and any(run.attempt for run in self._runs.listed(person.id, 0)[0]):
                raise Refused(f"{person.name} has work running as uid {before.uid}. Wait for it, or cancel it.")
            person = replace(person, former_accounts=(*person.former_accounts, (before.account, before.uid)))
        return person

    def _next_generation(self, name: str) -> int:
        holders = (each for each in self._directory.people.values() if each.name.partition("~")[0] == name)
        return max((each.generation for each in holders), default=0) + 1

    def _earlier_holder(self, person: Person) -> Person | None:
        """Return the removed user who must give up their name to this person. Refuses if they cannot yet."""
        holder = self._directory.find(person.name)
        if not holder or holder.id == person.id:
            return None
        if holder.membership not in _GONE:
            raise Refused(f"Someone else is called {holder.name} now. First `rota user remove {holder.name}`.")
        if runs := self._runs.listed(holder.id, None)[0]:
            raise Refused(
                f"An earlier user called {holder.name} still has {counted(len(runs), 'live run')}.\n"
                f"Cancel them with `rota user remove --force {holder.name}`. If it is the same person, add --restore."
            )
        return holder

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
        """Return another active user who holds this uid.

        The system may give a uid to a new account, so the account's name must match too. A uid that an admin gave is
        held whatever its name.
        """
        others = (each for each in self._directory.people.values() if each.active and each.id != person.id)
        return next(
            (each for each in others if each.uid == uid and (not account or each.account in (None, account))), None
        )

    def require_another_admin(self, principal: Principal, person: Person) -> None:
        """Refuse to take away the last admin.

        The check and the change have no `await` between them, so two requests cannot both pass. Root does not count as
        another admin unless root is asking: a lab's admins may not have its password. Nor does someone who
        has no lasting way in: neither a Unix account, nor a sign-on that has worked.
        """
        owner = os.geteuid()
        if person.uid == owner:
            raise Refused(f"{person.name} runs this server, and is always its last admin.")
        admins = (each for each in self._directory.people.values() if each.admin and each.active and each != person)
        others = [each for each in admins if each.account or each.subject]
        if person.admin and principal.person.uid != owner and all(each.uid == owner for each in others):
            raise Refused(f"{person.name} is the last admin who can sign in. First make someone else an admin.")
