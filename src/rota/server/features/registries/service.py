"""Stores users' and teams' registry logins. A password is read back only to start a run."""

import re
import time
from contextlib import suppress
from dataclasses import replace

from rota.engines.protocol import Launch
from rota.model.errors import BadInput, NotAllowed, NotFound, Refused, RotaError, quoted
from rota.model.limits import Scope
from rota.model.people import Person, Principal
from rota.model.runs import Run
from rota.model.storage.registries import GuardedRepository, Login, SavedLogin, registry_host, repository_of
from rota.model.storage.secrets import checked_secret_value
from rota.server.core.audit import Audit
from rota.server.core.permissions import require_self
from rota.server.core.store.collection import Collection
from rota.server.core.store.store import Store
from rota.server.core.store.vault import Vault
from rota.server.features.registries.client import Unchecked, check_login
from rota.server.people.directory import Directory

_MAX_LOGINS = 50  # for each owner


class Registries:
    def __init__(self, store: Store, vault: Vault, directory: Directory, audit: Audit) -> None:
        self._saved: Collection[tuple[str, str, str], SavedLogin] = Collection(store, SavedLogin)
        self._guarded: Collection[str, GuardedRepository] = Collection(store, GuardedRepository)
        self._vault, self._directory, self._audit = vault, directory, audit
        directory.on_user_renamed.append(self._rename_user)

    def listed(self, principal: Principal) -> list[SavedLogin]:
        """Return the caller's logins and their teams', or everyone's for an admin."""
        owners = _owners(principal.person)
        return [each for _, each in sorted(self._saved.items()) if principal.admin or each.owner in owners]

    async def log_in(
        self, principal: Principal, host: str, username: str, password: str, team: str | None
    ) -> tuple[SavedLogin, list[str]]:
        """Store a login, unless the registry refuses it. Return it, with a warning if it could not be checked.

        A registry that only a cluster's nodes can reach is of use all the same.
        """
        owner, login = self._owner(principal, team, None), _checked(host, username, password)
        if (*owner, login.host) not in self._saved and len(self._of(owner)) >= _MAX_LOGINS:
            raise Refused(f"There are already {_MAX_LOGINS} logins for {owner}, which is the limit. Log out first.")
        warnings = []
        try:
            await check_login(login)
        except Unchecked as why:
            warnings.append(f"The server could not check the password with {login.host}: {str(why).rstrip('.')}.")
        owner = self._owner(principal, team, None)  # the team may have gone meanwhile
        sealed = self._vault.seal(_label(owner, login.host), login.password.encode())
        saved = self._saved.put(
            SavedLogin(owner, login.host, login.username, sealed, principal.person.name, time.time())
        )
        await self._audit.record(principal, "registry login", login.host, {owner.kind: owner.name})
        return saved, warnings

    async def log_out(self, principal: Principal, host: str, team: str | None, user: str | None) -> SavedLogin:
        """Remove a login, and return it. Attempts that have started keep their images."""
        owner, host = self._owner(principal, team, user), registry_host(host)
        if not (saved := self._saved.get((*owner, host))):
            teams = (each for each in principal.person.teams if ("team", each, host) in self._saved)
            hint = f"For the team's, add --team {other}" if (other := next(teams, None)) else "See `rota registry list`"
            raise NotFound(f"There is no login at {host} for {owner}. {hint}.")
        self._saved.discard(saved.key)
        await self._audit.record(principal, "registry logout", host, {owner.kind: owner.name})
        return saved

    def find(self, person: Person, team: str | None, host: str) -> Login | None:
        """Return the person's own login at a host, else that of the run's team, else another of their teams'."""
        found = (self._saved.get((*owner, host)) for owner in _owners(person, team))
        saved = next(filter(None, found), None)
        return Login(host, saved.username, self._open(saved).decode()) if saved else None

    def extend_launch(self, run: Run, launch: Launch) -> Launch:
        """Add the owner's logins for the images that the launch names."""
        names = [launch.built_image or launch.grant.image or "", *(launch.build.bases.values() if launch.build else ())]
        for repository in filter(None, map(repository_of, names)):
            login = self.find(self._directory.people[run.owner], run.grant.team, repository.partition("/")[0])
            if login or repository in self._guarded:
                launch = self.with_login(launch, repository, login)
        return launch

    def with_login(self, launch: Launch, repository: str, login: Login | None) -> Launch:
        """Give a launch its login for a repository. Later launches are told that it may be private."""
        if repository not in self._guarded:
            self._guarded.put(GuardedRepository(repository))
        return replace(launch, logins={**launch.logins, repository: login})

    def on_team_removed(self, owner: Scope) -> None:
        """Delete a removed team's logins, so that a later team of the same name does not get them."""
        for saved in self._of(owner):
            self._saved.discard(saved.key)

    def _rename_user(self, old: str, new: str) -> None:
        """Seal each of a user's passwords again, since a sealed value is bound to its owner's name."""
        owner = Scope("user", new)
        for saved in self._of(Scope("user", old)):
            self._saved.discard(saved.key)
            with suppress(RotaError):  # the key that sealed it is lost
                sealed = self._vault.seal(_label(owner, saved.host), self._open(saved))
                self._saved.put(replace(saved, owner=owner, sealed=sealed))

    def _open(self, saved: SavedLogin) -> bytes:
        return self._vault.open(_label(saved.owner, saved.host), saved.sealed)

    def _of(self, owner: Scope) -> list[SavedLogin]:
        return [saved for saved in self._saved.values() if saved.owner == owner]

    def _owner(self, principal: Principal, team: str | None, user: str | None) -> Scope:
        if team is None:
            require_self(principal, user, "remove someone else's registry logins")
            return Scope("user", user or principal.person.name)
        if (team := self._directory.team(team).name) not in principal.person.teams and not principal.admin:
            raise NotAllowed(f"You are not in team {team}. Only its members or an admin may change its logins.")
        return Scope("team", team)


def _checked(host: str, username: str, password: str) -> Login:
    host = registry_host(host)
    if not re.fullmatch(r"[!-9;-~]{1,255}", username):
        shown = quoted(username.partition(":")[0])  # a password may follow
        raise BadInput(f"{shown} cannot be the username. Give one without spaces or a colon, in ASCII.")
    if not password:
        raise BadInput("The password is empty.")
    try:
        return Login(host, username, checked_secret_value(password).decode())
    except UnicodeDecodeError:
        raise BadInput("The password is not text.") from None


def _owners(person: Person, first_team: str | None = None) -> list[Scope]:
    teams = sorted(person.teams, key=lambda team: team != first_team)
    return [Scope("user", person.name), *(Scope("team", team) for team in teams)]


def _label(owner: Scope, host: str) -> str:
    return f"login at {host} of {owner.kind} {owner.name}"
