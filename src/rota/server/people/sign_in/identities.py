"""Maps an identity from the single sign-on provider to a user. A provider's name never selects a Unix account."""

import os
from dataclasses import replace

from rota.model.checks import Check, Health
from rota.model.errors import NotAllowed
from rota.model.people import Membership, Person, checked_name
from rota.model.words import listed
from rota.server.core.audit import Audit
from rota.server.people.directory import Directory
from rota.server.people.sign_in.model import Provider, Vouched
from rota.server.people.sign_in.tokens import Tokens


class Identities:
    def __init__(self, provider: Provider | None, directory: Directory, tokens: Tokens, audit: Audit) -> None:
        self.provider, self._directory, self._tokens, self._audit = provider, directory, tokens, audit

    def recognise(self, vouched: Vouched) -> Person:
        """Return the user for an identity, and add one for a newcomer who is in a mapped group.

        Teams that are mapped from groups follow what the provider says now. Other teams are an admin's to set.
        """
        assert self.provider
        mapped = {group: team for group, team in self.provider.teams.items() if team in self._directory.teams}
        earned = [team for group, team in mapped.items() if group in vouched.groups]
        known = self._known(vouched)
        person = known or self._newcomer(vouched, bool(earned))
        if person.membership is Membership.REMOVED:
            raise NotAllowed(f"{person.name} has been removed from this server. Ask an admin.")
        if person.membership is Membership.DELETED:
            raise NotAllowed(f"The Unix account of {person.name} was deleted. Ask an admin.")
        kept = [team for team in person.teams if team in earned or team not in mapped.values()]
        person = replace(person, subject=vouched.subject, teams=tuple(dict.fromkeys([*kept, *earned])))
        if person.membership in (Membership.VOUCHED, Membership.LAPSED):
            person = replace(person, membership=Membership.VOUCHED if earned else Membership.LAPSED)
        if person != known:
            self._directory.put(person)
            self._audit.note(None, "user sign-on", person.name, {"teams": ",".join(person.teams) or "none"})
        if person.membership is Membership.LAPSED:
            self._tokens.revoke_all(person)
            raise NotAllowed(f"{person.name} is no longer in a group that may use this server. Ask an admin.")
        return person

    def checks(self) -> list[Check]:
        """Return the mistakes in [sign_on] that would otherwise show only when someone fails to sign in."""
        if not self.provider:
            return []
        checks, secret = [], self.provider.secret_file
        if secret and not os.access(secret, os.R_OK):
            checks.append(Check("Sign-on", Health.ERROR, f"{secret} cannot be read.", "Put the client's secret there."))
        if missing := sorted(set(self.provider.teams.values()).difference(self._directory.teams)):
            detail = f"There is no team {listed(missing)}, so no group leads there."
            hint = "Make each with `rota team add`, or change `teams` under [sign_on]."
            checks.append(Check("Sign-on", Health.WARNING, detail, hint))
        return checks

    def _known(self, vouched: Vouched) -> Person | None:
        """Find the user by subject, or else by email address.

        An address counts only at the first sign-in, since it may later be given to someone else.
        """
        people = self._directory.people.values()
        by_subject = (each for each in people if each.subject == vouched.subject)
        by_email = (each for each in people if vouched.email and each.sign_in == vouched.email and not each.subject)
        return next(by_subject, None) or next(by_email, None)

    def _newcomer(self, vouched: Vouched, welcome: bool) -> Person:
        if not (email := vouched.email):
            raise NotAllowed("Your provider gave no verified email address, so Rota cannot tell who you are.")
        if (
            not welcome
            or self._directory.find(email)
            or any(p.sign_in == email for p in self._directory.people.values())
        ):
            raise NotAllowed(
                f"{email} is not a user of this server.\nAsk an admin to run `rota user set NAME --sign-in {email}`."
            )
        return Person(self._directory.next_id(), checked_name(email), membership=Membership.VOUCHED, sign_in=email)
