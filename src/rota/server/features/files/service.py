"""Finds the store that someone names to `rota cp`, if they may use it."""

from rota.model.errors import NotAllowed, Refused, Unavailable
from rota.model.people import Person
from rota.model.storage.buckets import OWN_STORES
from rota.model.storage.files import FileStore
from rota.model.storage.mounts import MountKind
from rota.server.features.buckets.service import Buckets
from rota.server.features.files.folders import Folder
from rota.server.features.workspaces.service import Workspaces
from rota.server.people.accounts import own_account
from rota.server.people.directory import Directory


class Files:
    def __init__(self, directory: Directory, buckets: Buckets, workspaces: Workspaces) -> None:
        self._directory, self._buckets, self._workspaces = directory, buckets, workspaces

    async def store(self, person: Person, name: str, team: str | None, project: str | None) -> FileStore:
        """Return the store of that name, if the person may use it.

        `workspace` and `team` are what a run of theirs, with that team and project, has at /workspace and /team. Any
        other name is a bucket's.
        """
        if name not in OWN_STORES:
            if team or project:
                raise Refused(f"{name} is a bucket, which is the same for every team. Leave out --team and --project.")
            return self._buckets.objects(self._buckets.usable(person, name))
        if not (account := await own_account(person)):
            raise Refused(f"{person.name} has no Unix account to open files as. An admin can `rota user set` one.")
        team = self._team(person, team, project)
        if name == "team" and not team:
            raise Refused("You are in no team. Your own files are in `workspace:`.")
        try:
            workspace = self._workspaces.ready(person, team, account)
        except OSError as error:
            raise Unavailable(f"The workspace could not be made: {error.strerror}.") from None
        source = self._workspaces.project_folder(workspace, project if name == "workspace" else None)
        if workspace.kind is MountKind.BUCKET:
            bucket, _, inner = source.partition("/")
            return self._buckets.objects(self._buckets[bucket], inner)
        return Folder(source, account)

    def _team(self, person: Person, team: str | None, project: str | None) -> str | None:
        if project is not None and (owner := self._directory.project(project).team):
            if team not in (None, owner):
                raise Refused(f"Project {project} is team {owner}'s, not team {team}'s. Leave out --team.")
            team = owner
        if team is not None and self._directory.team(team).name not in person.teams:
            raise NotAllowed(f"You are not in team {team}. An admin can add you with `rota user set`.")
        return team or next(iter(person.teams), None)
