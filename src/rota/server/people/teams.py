"""Team and project administration."""

from dataclasses import replace
from typing import NamedTuple

from rota.model.credits import write_credits
from rota.model.errors import Refused
from rota.model.limits import Scope
from rota.model.people import UNKNOWN_TEAM, Principal, Project, Team, checked_name
from rota.model.pools import parse_aliases
from rota.model.storage.workspaces import files_note
from rota.model.words import format_credits, listed
from rota.server.core.audit import Audit
from rota.server.core.hooks import Hooks
from rota.server.core.live import LiveRuns
from rota.server.core.permissions import require_admin
from rota.server.features.workspaces.service import Workspaces
from rota.server.people.directory import Directory
from rota.server.pools.registry import Pools
from rota.server.quotas.ledger import Ledger
from rota.server.quotas.limits import Limits


class TeamChange(NamedTuple):
    """The fields of a team to change. None leaves a field as it is."""

    weight: float | None = None
    priority: int | None = None
    aliases: str | None = None

    def applied_to(self, team: Team) -> Team:
        return replace(
            team,
            weight=self.weight or team.weight,
            priority=team.priority if self.priority is None else self.priority,
            aliases=team.aliases if self.aliases is None else parse_aliases(self.aliases),
        )


class Teams:
    def __init__(
        self,
        directory: Directory,
        live: LiveRuns,
        pools: Pools,
        limits: Limits,
        ledger: Ledger,
        workspaces: Workspaces,
        audit: Audit,
        hooks: Hooks,
    ) -> None:
        self._directory, self._live, self._pools, self._limits, self._audit = directory, live, pools, limits, audit
        self._ledger, self._workspaces = ledger, workspaces
        self._hooks = hooks

    async def add(self, principal: Principal, name: str, change: TeamChange) -> Team:
        require_admin(principal, "add teams")
        self.check_name(name)
        if name in self._directory.teams:
            raise Refused(f"There is already a team {name}. `rota team set {name}` changes it.")
        team = change.applied_to(Team(name, generation=self._ledger.next_generation("team", name)))
        self._workspaces.set_aside_team(name)  # left by an earlier release, or by a team that a restore forgot
        return await self._save(principal, "team add", team, change)

    def check_name(self, name: str) -> None:
        if checked_name(name).lower() == "none":
            raise Refused("A team cannot be called none, which stands for no team.")
        if twins := [other for other in self._directory.teams if other != name and other.lower() == name.lower()]:
            raise Refused(f"There is already a team {twins[0]}, and the two would be mistaken for each other.")

    async def change(self, principal: Principal, name: str, change: TeamChange) -> Team:
        require_admin(principal, "change teams")
        return await self._save(principal, "team set", change.applied_to(self._directory.team(name)), change)

    async def remove(self, principal: Principal, name: str) -> str:
        """Remove an unused team, and return a sentence on where its files are."""
        require_admin(principal, "remove teams")
        directory = self._directory
        self.require_unused(directory.require(Scope("team", name)))
        kept, placed = self._workspaces.set_aside_team(name), self._workspaces.placed(Scope("team", name))
        for person in list(directory.people.values()):
            if name in person.teams:
                directory.put(replace(person, teams=tuple(team for team in person.teams if team != name)))
        directory.teams.discard(name)
        for forget in (self._limits.forget, *self._hooks.on_team_removed):
            forget(Scope("team", name))
        await self._audit.record(principal, "team remove", name, {"files": kept})
        return files_note([kept] if kept else [], placed)

    def users_of(self, name: str) -> list[str]:
        """Return what keeps a team from being removed.

        Pools and projects count, since taking the team off one could open it to everyone.
        """
        return (
            [f"pool {state.pool.name}" for state in self._pools if name in state.pool.teams]
            + [f"project {each.name}" for each in self._directory.projects.values() if each.team == name]
            + [f"run {run.id}" for run in self._live if run.grant.team == name]
            + [user for users_of in self._hooks.blocks_removal for user in users_of(Scope("team", name))]
        )

    def require_spent(self, scope: Scope) -> None:
        """Refuse a team or project that has grants left. Once it is removed, nobody could spend or withdraw them."""
        if (left := self._ledger.grants_left(scope)) > 0:
            raise Refused(
                f"The {scope} has {format_credits(left)} of grants left.\n"
                f"Take them back first: `rota credits grant --{scope.kind} {scope.name} -{write_credits(left)}`."
            )

    async def add_project(self, principal: Principal, name: str, team: str | None) -> Project:
        require_admin(principal, "add projects")
        known = self._directory.projects.get(checked_name(name))
        if known and known.team != UNKNOWN_TEAM:  # a placeholder is completed, and keeps its files and credits
            raise Refused(f"There is already a project {name}.")
        generation = known.generation if known else self._ledger.next_generation("project", name)
        project = Project(name, None if team is None else self._directory.team(team).name, generation)
        reused = generation > 1 and not known  # an earlier release left the last holder's files in place
        kept = self._workspaces.set_aside_project(project) if reused else None
        self._directory.projects.put(project)
        await self._audit.record(principal, "project add", name, {"team": team, "earlier files": kept})
        return project

    async def remove_project(self, principal: Principal, name: str) -> str:
        """Remove an unused project, and return a sentence on where its files are."""
        require_admin(principal, "remove projects")
        scope = self._directory.require(Scope("project", name))
        self.require_unused(scope)
        project = self._directory.project(name)
        kept = self._workspaces.set_aside_project(
            replace(project, team=None) if project.team == UNKNOWN_TEAM else project
        )
        self._directory.projects.discard(name)
        self._limits.forget(scope)
        await self._audit.record(principal, "project remove", name, {"files": kept})
        return files_note([kept] if kept else [], None)

    async def _save(self, principal: Principal, action: str, team: Team, change: TeamChange) -> Team:
        self._directory.teams.put(team)
        await self._audit.record(principal, action, team.name, change._asdict())
        return team

    def require_unused(self, scope: Scope) -> None:
        """Refuse a team or a project that cannot be removed."""
        if scope.kind == "team":
            users = self.users_of(scope.name)
        else:
            users = [f"run {run.id}" for run in self._live if run.grant.project == scope.name]
        if users:
            raise Refused(f"The {scope} cannot be removed while it is in use by {listed(users)}.")
        self.require_spent(scope)
