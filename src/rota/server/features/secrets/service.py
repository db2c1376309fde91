"""Stores users' and teams' secrets. A value is read back only to start a run."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from rota.model.errors import NotAllowed, NotFound, Refused, RotaError, TooLarge, Unconfirmed, quoted
from rota.model.limits import Scope
from rota.model.people import Person, Principal
from rota.model.requests import Grant, Request
from rota.model.runs import Run
from rota.model.storage.secrets import NAMES_VARIABLE, Secret, checked_secret_name, checked_secret_value
from rota.model.words import format_moment
from rota.server.core.audit import Audit
from rota.server.core.hooks import StoredRequest, StoredRequests
from rota.server.core.permissions import require_self
from rota.server.core.store.collection import Collection
from rota.server.core.store.store import Store
from rota.server.core.store.vault import Vault
from rota.server.people.directory import Directory

_MAX_SECRETS = 200  # for each owner
_MAX_BYTES = 512 << 10  # for each run; with its other variables, still less than a process can be given


class Secrets:
    def __init__(self, store: Store, vault: Vault, directory: Directory, stored: StoredRequests, audit: Audit) -> None:
        self._saved: Collection[tuple[str, str, str], Secret] = Collection(store, Secret)
        self._vault, self._directory, self._stored, self._audit = vault, directory, stored, audit
        directory.on_user_renamed.append(self._rename_user)

    def listed(self, principal: Principal) -> list[Secret]:
        """Return the caller's secrets and their teams', or everyone's for an admin."""
        person = principal.person
        owners = {Scope("user", person.name), *(Scope("team", team) for team in person.teams)}
        return [secret for _, secret in sorted(self._saved.items()) if principal.admin or secret.owner in owners]

    async def put(self, principal: Principal, name: str, value: str, team: str | None, replacing: bool) -> Secret:
        """Set a secret. Unless `replacing`, ask first if there is one. Running attempts keep their value."""
        owner = self._owner(principal, team, None)
        checked_secret_name(name)
        if (*owner, name) not in self._saved and len(self._of(owner)) >= _MAX_SECRETS:
            raise Refused(
                f"There are already {_MAX_SECRETS} secrets for {owner}, which is the limit. Remove one first."
            )
        sealed = self._vault.seal(_label(owner, name), checked_secret_value(value))
        if (old := self._saved.get((*owner, name))) and not replacing:
            holders = self._stored.named_by(partial(self._is_given_to, old))
            raise Unconfirmed(
                f"This replaces the secret {name} of {owner}, which {old.set_by} set at {format_moment(old.set_at)}."
                + (f" It is named by {holders}." if holders else ""),
                verb="Replace it",
            )
        secret = self._saved.put(Secret(owner, name, sealed, principal.person.name, time.time()))
        await self._audit.record(principal, "secret set", name, {owner.kind: owner.name})
        return secret

    async def remove(
        self, principal: Principal, name: str, team: str | None, user: str | None, confirmed: bool
    ) -> None:
        """Remove a secret. Unless `confirmed`, ask first if a workflow or a service names it."""
        owner = self._owner(principal, team, user)
        if (*owner, name) not in self._saved:
            teams = (each for each in principal.person.teams if ("team", each, name) in self._saved)
            hint = f"For the team's, add --team {other}" if (other := next(teams, None)) else "See `rota secret list`"
            raise NotFound(f"There is no secret {quoted(name)} for {owner}. {hint}.")
        if not confirmed:
            self._stored.confirm_removal(f"The secret {name}", partial(self._is_given_to, self._saved[*owner, name]))
        self._saved.discard((*owner, name))
        await self._audit.record(principal, "secret remove", name, {owner.kind: owner.name})

    def on_team_removed(self, owner: Scope) -> None:
        """Delete a removed team's secrets, so that a later team of the same name does not get them."""
        for secret in self._of(owner):
            self._saved.discard(secret.key)

    def validate_submit(self, person: Person, request: Request, grant: Grant) -> None:
        self.require(person, grant.team, request.secrets)

    def require(self, person: Person, team: str | None, names: Sequence[str]) -> list[Secret]:
        """Return the named secrets: the person's own, or else those of the run's team. Refuse if one is missing."""
        found = [self._find(person, team, checked_secret_name(name)) for name in dict.fromkeys(names)]
        if sum(len(secret.sealed) * 3 // 4 for secret in found) > _MAX_BYTES:
            raise TooLarge(f"Together its secrets are larger than the limit of {_MAX_BYTES >> 10}K.")
        return found

    def launch_variables(self, run: Run) -> dict[str, str]:
        values = {
            secret.name: os.fsdecode(self._vault.open(_label(secret.owner, secret.name), secret.sealed))
            for secret in self.require(self._directory.people[run.owner], run.grant.team, run.request.secrets)
        }
        return values | {NAMES_VARIABLE: ",".join(values)} if values else {}

    def _rename_user(self, old: str, new: str) -> None:
        """Seal each of a user's secrets again, since a sealed value is bound to its owner's name."""
        owner = Scope("user", new)
        for secret in self._of(Scope("user", old)):
            self._saved.discard(secret.key)
            with suppress(RotaError):  # the key that sealed it is lost
                value = self._vault.open(_label(secret.owner, secret.name), secret.sealed)
                self._saved.put(
                    replace(secret, owner=owner, sealed=self._vault.seal(_label(owner, secret.name), value))
                )

    def _find(self, person: Person, team: str | None, name: str) -> Secret:
        def of(kind: str, owner: str | None) -> Secret | None:
            return self._saved.get((kind, owner or "", name))

        if secret := of("user", person.name) or of("team", team if team in person.teams else None):
            return secret
        if other := next((each for each in person.teams if of("team", each)), None):
            raise Refused(f"The secret {name} is team {other}'s, and this run is not. Add --team {other}.")
        whose = f"Neither you nor team {team} has a" if team else "You have no"
        raise Refused(f"{whose} secret {name}. Set it with `rota secret set {name}`.")

    def _is_given_to(self, secret: Secret, stored: StoredRequest) -> bool:
        """Return whether a request would get this secret, under its team or else under any team of its owner's."""
        _, person, request = stored
        if secret.name not in request.secrets:
            return False
        for team in [request.team] if request.team else [*person.teams, None]:
            with suppress(Refused):
                if self._find(person, team, secret.name) == secret:
                    return True
        return False

    def _of(self, owner: Scope) -> list[Secret]:
        return [secret for secret in self._saved.values() if secret.owner == owner]

    def _owner(self, principal: Principal, team: str | None, user: str | None) -> Scope:
        if team is None:
            require_self(principal, user, "remove someone else's secrets")
            return Scope("user", user or principal.person.name)
        if self._directory.team(team).name not in principal.person.teams and not principal.admin:
            raise NotAllowed(f"You are not in team {team}. Only its members or an admin may change its secrets.")
        return Scope("team", team)


def _label(owner: Scope, name: str) -> str:
    return f"secret {name} of {owner.kind} {owner.name}"
