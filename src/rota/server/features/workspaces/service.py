"""Decides which workspace a run gets, and keeps each team's workspace open to its members alone."""

import asyncio
import logging
import os
from collections.abc import Iterator, Set
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

from rota.engines.protocol import Launch, Postponed
from rota.model.checks import Check, Health
from rota.model.errors import Refused, Unavailable
from rota.model.limits import Scope
from rota.model.people import Account, Person, Principal, Project
from rota.model.runs import Run
from rota.model.storage.buckets import Bucket
from rota.model.storage.mounts import TEAM, WORKSPACE, Mount, MountKind
from rota.model.storage.workspaces import VARIABLES, Sharing, Workspace, project_folder
from rota.model.words import listed
from rota.server.core.audit import Audit
from rota.server.core.hooks import Candidate
from rota.server.core.permissions import require_admin
from rota.server.core.store.collection import Collection
from rota.server.core.store.store import Store
from rota.server.features.buckets.service import Buckets
from rota.server.features.workspaces import folders
from rota.server.people.directory import Directory
from rota.server.pools.registry import Pools
from rota.storage import shared_folders

log = logging.getLogger(__name__)

_FILES_AT_ONCE = 1000  # whose ACLs are rewritten in one turn of a thread
_SHARING_TIMEOUT = 20  # seconds for which an admin's command waits for that


class Workspaces:
    def __init__(
        self, home: Path, store: Store, directory: Directory, buckets: Buckets, pools: Pools, audit: Audit
    ) -> None:
        self._placed: Collection[Scope, Workspace] = Collection(store, Workspace)
        self._folders, self._directory, self._audit = folders.WorkspaceFolders(home), directory, audit
        self._buckets, self._pools = buckets, pools
        buckets.in_use_by.append(self._bucket_users)
        buckets.requirements.append(lambda bucket: self._require_private(bucket, self._in_bucket(bucket.name)))
        directory.on_user_renamed.append(self._rename_user)
        self.team_holding = self._folders.team_holding
        self._to_share: set[str] = set()  # teams whose files' ACLs do not match their members yet
        self._unshared: dict[str, str] = {}  # by team: why that failed
        self._sharing_needed, self._all_shared = asyncio.Event(), asyncio.Event()
        self.follow_members()

    def of(self, person: Person, team: str | None) -> Workspace:
        """Return the team's workspace, or with no team the person's own. Its folder may not exist yet."""
        if team and (self._folders.shareable or Scope("team", team) in self._placed):
            return self._of_team(team)
        scope = Scope("user", person.name)
        return self._placed.get(scope) or Workspace(scope, str(self._folders.of_user(person.uid)))

    def ready(self, person: Person, team: str | None, account: Account) -> Workspace:
        """Return the workspace, after creating its folder if it is a default one. Raises OSError."""
        workspace = self.of(person, team)
        if workspace.scope not in self._placed:
            if workspace.scope.kind == "team":
                self._folders.team(workspace.scope.name, self._members(workspace.scope.name))
            else:
                self._folders.private(account)
        return workspace

    def mounts(self, run: Run, account: Account) -> tuple[Mount, ...]:
        """Return a run's mounts: /workspace and /team, unless it mounts others there, and its own. Raises OSError."""
        workspace = self.ready(self._directory.people[run.owner], run.grant.team, account)
        whole = Mount(workspace.kind, workspace.source, TEAM, standard=True)
        own = replace(whole, source=self.project_folder(workspace, run.grant.project), target=WORKSPACE)
        taken = {mount.target for mount in run.request.mounts}
        standard = (mount for mount in ((own, whole) if run.grant.team else (own,)) if mount.target not in taken)
        return *standard, *run.request.mounts

    def project_folder(self, workspace: Workspace, project: str | None) -> str:
        """Return a project's folder in a workspace.

        Rota moves no file in a workspace that an admin has placed. There the folder is named by the project's key, so
        that a later project of the same name gets another.
        """
        placed = project and workspace.scope in self._placed
        return project_folder(workspace.source, self._directory.key("project", project or "") if placed else project)

    def sharing(self, run: Run) -> Sharing:
        """Return what an engine needs to know of a run's team and owner to share files correctly."""
        team, project, directory = run.grant.team, run.grant.project, self._directory
        owner = directory.people[run.owner]
        teams = owner.teams if run.request.mounts else ()  # only volumes need the members
        members = {each: self._members(each) for each in teams}
        keys = team and directory.key("team", team), project and directory.key("project", project)
        return Sharing(*keys, members, owner.former_uids, directory.reused_uids(owner))

    def extend_launch(self, run: Run, launch: Launch) -> Launch:
        """Return the launch with the run's workspace mounted, and named in its variables.

        A variable names a folder by its own path, which holds even where the engine cannot mount it.
        """
        try:
            mounts = self.mounts(run, launch.account)
        except OSError as error:
            raise Postponed(f"its workspace could not be made: {error.strerror}") from error
        workspaces = (mount for mount in mounts if mount.target in (WORKSPACE, TEAM))
        variables = {VARIABLES[it.target]: it.source if it.kind is MountKind.PATH else it.target for it in workspaces}
        return replace(
            launch, mounts=mounts, environment={**launch.environment, **variables}, sharing=self.sharing(run)
        )

    def validate_start(self, candidate: Candidate) -> None:
        """Refuse a pool that would expose the key of a workspace that is a bucket.

        Every run mounts its workspace, unless it mounts something else at each of the workspace's paths.
        """
        workspace = self.of(candidate.person, candidate.team) if self._placed else None
        targets = {WORKSPACE, TEAM} if candidate.team else {WORKSPACE}
        if workspace and workspace.bucket and targets - {mount.target for mount in candidate.request.mounts}:
            subject = f"The workspace of {workspace.scope}, in bucket {workspace.bucket},"
            self._buckets.require_key_protected(self._buckets[workspace.bucket], candidate.pool, subject)

    def listed(self, principal: Principal) -> list[Workspace]:
        """Return the caller's teams' workspaces and their own. An admin gets every team's, and all that were set."""
        teams = sorted(self._directory.teams) if principal.admin else principal.person.teams
        found = [*map(self._of_team, teams), self.of(principal.person, None)]
        return list(dict.fromkeys([*found, *(self._placed.values() if principal.admin else ())]))

    def reached_by(self, person: Person) -> dict[Scope, str | None]:
        """Return the workspaces that a person's runs can have, each with the team that a run names to have it."""
        return {self.of(person, team).scope: team for team in person.teams} or {self.of(person, None).scope: None}

    async def back(self, principal: Principal, scope: Scope, workspace: Workspace | None) -> None:
        """Set where a team's or a user's workspace is. None goes back to the server's own folder.

        No file is moved, and running attempts keep what they were given.
        """
        require_admin(principal, "say where a workspace is")
        self._directory.require(scope)
        if workspace and workspace.bucket:
            self._require_private(self._buckets[workspace.bucket], {scope, *self._in_bucket(workspace.bucket)})
        if workspace:
            self._placed.put(workspace)
        else:
            self.forget(scope)
        await self._audit.record(principal, "workspace set", scope, {"to": workspace.source if workspace else "none"})

    def forget(self, scope: Scope) -> None:
        """Drop the workspace that an admin has set for a team or a user."""
        self._placed.discard(scope)

    def follow_members(self) -> None:
        """Let only its members into each team's folder at once, and leave the files inside to `keep_sharing`."""
        for team in self._folders.teams() if self._folders.shareable else ():
            try:
                if self._folders.admit(team, self._members(team)):
                    self._share_again(team)
            except OSError as error:
                self._note_unshared(team, error)

    async def keep_sharing(self) -> None:
        """Rewrite the ACLs of a team's files whenever its members change. Teams take turns, a few files at a time."""
        walks: dict[str, Iterator[None]] = {}
        while True:
            self._sharing_needed.clear()
            for team in self._to_share:
                walks[team] = shared_folders.share_stepwise(self._folders.of_team(team), self._members(team))
                self._unshared.pop(team, None)
            self._to_share.clear()
            if not walks:
                self._all_shared.set()
                await self._sharing_needed.wait()
            for team, steps in list(walks.items()):
                try:
                    if len(await asyncio.to_thread(list, islice(steps, _FILES_AT_ONCE))) == _FILES_AT_ONCE:
                        continue
                except FileNotFoundError:
                    pass  # the team was removed
                except OSError as error:
                    self._note_unshared(team, error)
                del walks[team]

    async def shared(self) -> None:
        """Wait, for a limited time, until the ACLs of every team's files match its current members."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_SHARING_TIMEOUT):
                await self._all_shared.wait()

    def set_aside_team(self, name: str) -> Path | None:
        """Move a team's own folder to where only root can reach it. Return the place, if there was any file."""
        if os.geteuid() == 0 and self._folders.shareable:
            self._share_again(name)  # which ends a walk for its former members
        try:
            return self._folders.set_aside_team(name)
        except OSError as error:
            raise _not_set_aside(error) from None

    def set_aside_project(self, project: Project) -> Path | None:
        """Move a project's folders, in each default workspace that may have one, to where only root can reach."""
        folders = self._folders
        teams = [project.team] if project.team else folders.teams()
        uids = [] if project.team and folders.shareable else folders.uids()
        try:
            return folders.set_aside_project(project.name, [*map(folders.of_team, teams), *map(folders.of_user, uids)])
        except OSError as error:
            raise _not_set_aside(error) from None

    def placed(self, scope: Scope) -> Workspace | None:
        """Return the workspace that an admin has set for a team or a user, if any."""
        return self._placed.get(scope)

    def checks(self, _principal: Principal) -> Iterator[Check]:
        teams = list(map(self._of_team, self._directory.teams))
        hint = "Put each on a shared filesystem: `rota workspace set --team TEAM FOLDER`."
        if not self._folders.shareable and any(each.scope not in self._placed for each in teams):
            detail = f"{self._folders.top} can have no ACLs, so each member of a team has a private workspace instead."
            yield Check("Workspaces", Health.WARNING, detail, hint)
        for team, cause in self._unshared.items():
            detail = f"Who may use the files in {self._folders.of_team(team)} could not be set: {cause}."
            yield Check("Workspaces", Health.ERROR, detail, "Correct that, and run `rota server restart`.")
        for state in self._pools:
            folders_only = (each for each in teams if each.kind is MountKind.PATH)
            if unseen := [each.scope.name for each in folders_only if not state.reaches(each.source)]:
                detail = f"It cannot see the workspace of {listed(unseen)}, so runs there have a separate one."
                yield Check(f"Pool {state.pool.name} workspaces", Health.WARNING, detail, hint)

    def _share_again(self, team: str) -> None:
        self._to_share.add(team)
        self._all_shared.clear()
        self._sharing_needed.set()

    def _note_unshared(self, team: str, error: OSError) -> None:
        self._unshared[team] = error.strerror or ""
        log.warning("Who may use the workspace of team %s could not be set: %s", team, error)

    def _rename_user(self, old: str, new: str) -> None:
        if workspace := self._placed.get(Scope("user", old)):
            self._placed.discard(workspace.scope)
            self._placed.put(replace(workspace, scope=Scope("user", new)))

    def _in_bucket(self, name: str) -> set[Scope]:
        return {each.scope for each in self._placed.values() if each.bucket == name}

    def _bucket_users(self, name: str) -> list[str]:
        return [f"the workspace of {scope}" for scope in sorted(self._in_bucket(name))]

    def _require_private(self, bucket: Bucket, scopes: Set[Scope]) -> None:
        """Refuse a bucket in which the workspaces of those teams and users would not be private.

        Their runs get the workspace whether or not the bucket is open to them. Anyone to whom it is open can read it
        all.
        """
        if bucket.key_exposed and len(scopes) > 1:
            raise Refused(
                f"With the key of bucket {bucket.name} exposed, {listed(map(str, sorted(scopes)))} could read each "
                "other's workspaces.\nGive each a bucket with a key of its own, or leave out --expose-key."
            )
        people = [person for person in self._directory.people.values() if person.active]
        for scope in sorted(scopes):
            strangers = (it for it in people if not it.admin and not _is_within(it, scope))
            others = [person.name for person in strangers if bucket.open_to(person)]
            if others or (len(people) > 1 and not (bucket.teams or bucket.users)):
                raise Refused(
                    f"With bucket {bucket.name} open to {listed(others) or 'everyone'}, the workspace of {scope} would "
                    f"not be private.\nAdd it with --replace, and --{scope.kind} {scope.name} or --user and an "
                    "admin's name."
                )

    def _of_team(self, team: str) -> Workspace:
        return self._placed.get(scope := Scope("team", team)) or Workspace(scope, str(self._folders.of_team(team)))

    def _members(self, team: str) -> frozenset[int]:
        return frozenset(person.uid for person in self._directory.members(team) if person.uid is not None)


def _not_set_aside(error: OSError) -> Unavailable:
    return Unavailable(f"{error.filename} could not be set aside: {error.strerror}. Move it away, and try again.")


def _is_within(person: Person, scope: Scope) -> bool:
    return scope.name in (person.teams if scope.kind == "team" else (person.name,))
