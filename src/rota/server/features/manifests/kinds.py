"""Kinds: how each type of manifest is looked up, checked, applied and deleted.

A kind calls the same services as the type's commands do, so both follow the same rules.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Protocol, TypeVar, runtime_checkable

from rota.model.errors import Refused, RotaError
from rota.model.limits import LimitSet, Scope
from rota.model.people import Person, Principal
from rota.model.pools import Compute, Pool
from rota.server.features.manifests.model import Status, TeamManifest, Type, name_of, scope_named
from rota.server.people.directory import Directory
from rota.server.people.service import People, PersonChange
from rota.server.people.teams import TeamChange, Teams
from rota.server.pools.computes import Computes
from rota.server.pools.registry import Pools
from rota.server.pools.service import PoolAdmin
from rota.server.quotas.limits import Limits

B = TypeVar("B")
Coming = Collection[tuple[Type, str]]  # all the resources that are being applied together


class AtKey(Exception):
    """An error that belongs to one key of a body."""

    def __init__(self, key: str, error: RotaError) -> None:
        self.key, self.error = key, error


@contextmanager
def at_key(key: str) -> Iterator[None]:
    """Attribute any error that is raised inside to one key of the body, so that it gets that key's line."""
    try:
        yield
    except RotaError as error:
        raise AtKey(key, error) from None


class Kind(Protocol[B]):
    """The operations on a type of resource that admins manage, such as pools."""

    public: bool  # whether people who are not admins may see them

    def existing(self) -> Mapping[str, B]: ...

    async def check(self, body: B, coming: Coming, connect: bool) -> B:
        """Validate a body, and return it as `existing` would once it is applied. Change nothing."""

    async def apply(self, principal: Principal, body: B) -> None: ...

    def users_of(self, name: str) -> list[str]:
        """Return what keeps a resource from being deleted, such as `pool uni`. Refuse if something else does."""

    async def delete(self, principal: Principal, name: str) -> None: ...


@runtime_checkable
class OwnedKind(Protocol[B]):
    """The operations on a type of resource that belongs to whoever applied it, and runs as that person.

    Anyone may take a name that is free. Only its owner changes a resource, and only they and admins see or delete it.
    `Resources` checks this before it calls any of these methods.
    """

    def existing(self) -> Mapping[str, B]:
        """Return everyone's resources of this type, by name."""

    async def check(self, owner: Person, body: B, coming: Coming) -> B:
        """Validate a body, and return it as `existing` would once it is applied. Change nothing."""

    def put(self, owner: Person, body: B) -> None:
        """Create or change a resource. There is no `await`, so it commits together with the record of its owner."""

    def status(self, name: str) -> Status: ...

    def needs(self, body: B) -> Iterable[tuple[Type, str]]:
        """Return the resources that a body names, which cannot be deleted while it exists."""

    async def delete(self, principal: Principal, name: str) -> None: ...


class TeamKind:
    public = True

    def __init__(self, directory: Directory, teams: Teams, people: People) -> None:
        self._directory, self._teams, self._people = directory, teams, people

    def existing(self) -> Mapping[str, TeamManifest]:
        return {name: TeamManifest(team, self._members(name)) for name, team in self._directory.teams.items()}

    async def check(self, body: TeamManifest, coming: Coming, connect: bool) -> TeamManifest:
        self._teams.check_name(body.team.name)
        with at_key("members"):
            for name in body.members or ():
                self._directory.person(name)
        return replace(body, members=self._members(body.team.name)) if body.members is None else body

    async def apply(self, principal: Principal, body: TeamManifest) -> None:
        team = body.team
        save = self._teams.change if team.name in self._directory.teams else self._teams.add
        await save(principal, team.name, TeamChange(team.weight, team.priority, ",".join(team.aliases)))
        for name in sorted(set(self._members(team.name)) ^ set(body.members or ())):
            had = self._directory.person(name).teams
            teams = [each for each in had if each != team.name] if team.name in had else [*had, team.name]
            await self._people.change(principal, name, PersonChange(teams=teams))

    def users_of(self, name: str) -> list[str]:
        self._teams.require_spent(Scope("team", name))
        return [*self._teams.users_of(name), *(f"user {member}" for member in self._members(name))]

    async def delete(self, principal: Principal, name: str) -> None:
        await self._teams.remove(principal, name)

    def _members(self, team: str) -> tuple[str, ...]:
        return tuple(sorted(person.name for person in self._directory.members(team)))


class PoolKind:
    public = False

    def __init__(self, pools: Pools, admin: PoolAdmin, directory: Directory) -> None:
        self._pools, self._admin, self._directory = pools, admin, directory

    def existing(self) -> Mapping[str, Pool]:
        return {state.pool.name: replace(state.pool, drained={}) for state in self._pools}

    async def check(self, body: Pool, coming: Coming, connect: bool) -> Pool:
        with at_key("teams"):
            for team in body.teams:
                if (Type.TEAM, team) not in coming:
                    self._directory.team(team)
        if (now := self.existing().get(body.name)) and now.engine != body.engine:
            raise AtKey("engine", Refused(f"The engine of pool {body.name} is {now.engine}, and cannot change."))
        await self._admin.dry_run(body, connect)
        return body

    async def apply(self, principal: Principal, body: Pool) -> None:
        if now := self.existing().get(body.name):
            await self._admin.change(principal, body.name, now.settings_towards(body))
        else:
            await self._admin.add(principal, body.name, body.engine, body.settings())

    def users_of(self, name: str) -> list[str]:
        return self._admin.users_of(name)

    async def delete(self, principal: Principal, name: str) -> None:
        await self._admin.remove(principal, name)


class ComputeKind:
    public = True

    def __init__(self, computes: Computes, pools: Pools) -> None:
        self._computes, self._pools = computes, pools

    def existing(self) -> Mapping[str, Compute]:
        return {compute.name: compute for compute in self._computes}

    async def check(self, body: Compute, coming: Coming, connect: bool) -> Compute:
        with at_key("purpose"):
            self._computes.check(body)
        if (Type.POOL, body.pool) not in coming:
            with at_key("dataplane"):
                self._pools[self._computes.pool_of(body)]
        return body

    async def apply(self, principal: Principal, body: Compute) -> None:
        await self._computes.put(principal, body)

    def users_of(self, name: str) -> list[str]:
        return self._computes.users_of(name)

    async def delete(self, principal: Principal, name: str) -> None:
        await self._computes.remove(principal, name)


class LimitsKind:
    """Limits as manifests. A manifest leaves out overrides that expire, and ends one only by changing its key."""

    public = False

    def __init__(self, limits: Limits, directory: Directory) -> None:
        self._limits, self._directory = limits, directory

    def existing(self) -> Mapping[str, LimitSet]:
        return {name_of(each.scope): LimitSet(each.scope, each.settings) for each in self._limits if each.settings}

    async def check(self, body: LimitSet, coming: Coming, connect: bool) -> LimitSet:
        if body.scope not in coming:
            self._directory.require(body.scope)
        return body

    async def apply(self, principal: Principal, body: LimitSet) -> None:
        now, wanted = self.existing().get(name_of(body.scope), LimitSet(body.scope)).typed(), body.typed()
        typed = {key: wanted.get(key, "inherit") for key in now | wanted if now.get(key) != wanted.get(key)}
        await self._limits.change(principal, body.scope, typed, None)

    def users_of(self, name: str) -> list[str]:
        return []

    async def delete(self, principal: Principal, name: str) -> None:
        await self.apply(principal, LimitSet(scope_named(name)))
