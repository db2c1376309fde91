"""The people, teams and projects that the server knows."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TypeVar

from rota.engines.base import account_of
from rota.model.errors import NotFound, quoted
from rota.model.limits import Scope
from rota.model.people import Membership, Person, Project, Team, identity_key
from rota.model.pools import ANY_NAME, known_as
from rota.model.words import listed
from rota.server.core.store.collection import Collection
from rota.server.core.store.store import Store

T = TypeVar("T")


class Directory:
    def __init__(self, store: Store) -> None:
        self.people: Collection[int, Person] = Collection(store, Person)
        self.teams: Collection[str, Team] = Collection(store, Team)
        self.projects: Collection[str, Project] = Collection(store, Project)
        self.on_person_changed: list[Callable[[], None]] = []
        self.on_person_replaced: list[Callable[[Person | None, Person], None]] = []  # told of the old and new record
        self.on_user_renamed: list[Callable[[str, str], None]] = []  # each moves its records to the new name
        self._ids = {person.name: person.id for person in self.people.values()}
        if not self.with_uid(os.geteuid()):
            # Whoever runs the server can rewrite its database, so there is no point in denying them anything.
            account = account_of(os.geteuid())
            assert account
            known = self.find(account.name)
            self.put(Person(known.id if known else self.next_id(), account.name, account.name, account.uid, admin=True))

    def next_id(self) -> int:
        return len(self.people) + 1

    def put(self, person: Person) -> Person:
        """Save a person. If they take a uid, whoever else held it has lost their account."""
        before = self.people.get(person.id)
        if person.holds_uid and not (before and before.holds_uid and before.uid == person.uid):
            others = [each for each in self.people.values() if each.id != person.id]
            for other in others:
                if other.holds_uid and other.uid == person.uid and person.uid != os.geteuid():
                    self.put(replace(other, membership=Membership.DELETED))
            if not (before and before.uid == person.uid) and any(_had_account_of(each, person) for each in others):
                person = replace(person, suffix=f"~{person.id}")
        self._ids[person.name] = person.id
        self.people.put(person)
        for observe in self.on_person_replaced:
            observe(before, person)
        for notify in self.on_person_changed:
            notify()
        return person

    def rename(self, person: Person, name: str) -> Person:
        """Give another name to a removed user who has no live run, and move all that is kept under their name."""
        del self._ids[person.name]
        gone = Membership.REMOVED if person.membership is Membership.DELETED else person.membership
        renamed = self.put(replace(person, name=name, membership=gone))
        for move in self.on_user_renamed:
            move(person.name, name)
        return renamed

    def key(self, kind: str, name: str) -> str:
        """Return the `identity_key` of a user, team, project or project member, by the name that `label` gives it."""
        if kind == "member":
            project, _, user = name.partition("/")
            return f"{self.key('project', project)}/{self.key('user', user)}"
        holder = self._holder(kind, name)
        return identity_key(name, holder.generation) if holder and "~" not in name else name.removesuffix("~1")

    def label(self, kind: str, key: str) -> str:
        """Return the name to show for a key: the plain name for its holder, and NAME~GENERATION for earlier ones."""
        if kind == "member":
            project, _, user = key.partition("/")
            return f"{self.label('project', project)}/{self.label('user', user)}"
        name, _, generation = key.partition("~")
        if not (holder := self._holder(kind, name)):
            return key
        return name if identity_key(name, holder.generation) == key else f"{name}~{generation or 1}"

    def _holder(self, kind: str, name: str) -> Person | Team | Project | None:
        if kind == "user":
            return self.find(name)
        if kind == "team":
            return self.teams.get(name)
        return self.projects.get(name) if kind == "project" else None

    def find(self, name: str) -> Person | None:
        return self.people.get(self._ids.get(name, 0))

    def with_uid(self, uid: int, account: str | None = None) -> Person | None:
        """Return the user with this uid. If several have had it, return its present holder, or else the latest."""
        found = [each for each in self.people.values() if each.uid == uid and account in (None, each.account)]
        return max(found, key=lambda person: (person.active, person.holds_uid, person.admin, person.id), default=None)

    def reused_uids(self, person: Person) -> frozenset[int]:
        """Return a person's former uids that someone else has had too. A shared file with one may be either's."""
        if not (former := frozenset(person.former_uids)):
            return former
        others = (each for each in self.people.values() if each.id != person.id)
        return former.intersection(uid for each in others for uid in (each.uid, *each.former_uids))

    def person(self, name: str, *, past: bool = False) -> Person:
        """Return an active user by name, or raise NotFound. With `past`, a removed user is found too."""
        if (person := self.find(name)) and (past or person.active):
            return person
        raise NotFound(f"There is no user {quoted(name)}. `rota user list` names them all.")

    def team(self, name: str) -> Team:
        return _named("team", self.teams, name)

    def team_known_as(self, name: str, person: Person) -> Team:
        """Return a team by its name or an alias. If several have the alias, the person's own team wins."""
        teams = [*map(self.team, person.teams), *self.teams.values()]
        if team := known_as(name, teams) or known_as(ANY_NAME, teams):
            return team
        raise NotFound(
            f"There is no team {quoted(name)}. The teams are: {listed(sorted(self.teams), 10)}.\n"
            f"An admin can give one another site's accounts, as in `rota team set {teams[0].name} --aliases def-lab`."
        )

    def project(self, name: str) -> Project:
        return _named("project", self.projects, name)

    def listed(self) -> list[Person]:
        """Return the users by name, with those whose Unix account was deleted and whom no admin has removed yet."""
        shown = (each for each in self.people.values() if each.active or each.membership is Membership.DELETED)
        return sorted(shown, key=lambda person: person.name)

    def members(self, team: str) -> list[Person]:
        return [person for person in self.people.values() if person.active and team in person.teams]

    def projects_open_to(self, person: Person) -> list[Project]:
        return [each for each in self.projects.values() if each.team in (None, *person.teams)]

    def scopes(self) -> list[Scope]:
        """Return every team, project and active user, each kind by name."""
        return [
            *(Scope("team", name) for name in sorted(self.teams)),
            *(Scope("project", name) for name in sorted(self.projects)),
            *sorted(Scope("user", each.name) for each in self.people.values() if each.active),
        ]

    def require(self, scope: Scope) -> Scope:
        """Return the scope, or raise NotFound if its user, team or project does not exist."""
        look_ups = {"user": self.person, "team": self.team, "project": self.project}
        if scope.kind in look_ups:
            look_ups[scope.kind](scope.name)  # type: ignore[operator]
        return scope


def _had_account_of(other: Person, person: Person) -> bool:
    accounts = (*other.former_accounts, (other.account, other.uid))
    return any(uid == person.uid or (name or other.name) == (person.account or person.name) for name, uid in accounts)


def _named(kind: str, known: Mapping[str, T], name: str) -> T:
    if name not in known:
        others = f"The {kind}s are: {listed(sorted(known), 10)}." if known else f"An admin can `rota {kind} add` one."
        raise NotFound(f"There is no {kind} {quoted(name)}. {others}")
    return known[name]
