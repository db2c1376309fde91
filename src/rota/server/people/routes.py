"""Routes about users, teams, projects and tokens."""

import time
from typing import Annotated

from pydantic import Field

from rota.model.people import Person, Project, Team, Token
from rota.model.units import parse_span
from rota.server.http.context import Body, Call, Line, Name
from rota.server.http.replies import Json, timestamp
from rota.server.http.routing import api_router
from rota.server.people.directory import Directory
from rota.server.people.service import People, PersonChange
from rota.server.people.sign_in.tokens import Tokens
from rota.server.people.teams import TeamChange, Teams
from rota.wire.common import NoteView
from rota.wire.people import AddedUserView, NewTokenView, ProjectView, TeamView, TokenView, UserView

router = api_router("people")

UnixId = Annotated[int | None, Field(ge=1, lt=1 << 31, description="For someone with no account on the server.")]


class FairShareSettings(Body):
    weight: Annotated[float | None, Field(ge=0.001, le=1_000_000, description="Its share under fair share.")] = None
    priority: Annotated[int | None, Field(ge=-1_000_000, le=1_000_000, description="Higher goes first.")] = None


class UserChange(FairShareSettings):
    admin: bool | None = None
    teams: Annotated[list[Name] | None, Field(max_length=100)] = None
    account: Name | None = None
    uid: UnixId = None
    gid: UnixId = None
    sign_in: Annotated[Line | None, Field(description="Their address at the sign-on provider, or none.")] = None

    def read(self) -> PersonChange:
        return PersonChange(
            self.admin, self.teams, self.account, self.weight, self.priority, self.uid, self.gid, self.sign_in
        )


class NewUser(UserChange):
    name: Annotated[str, Field(max_length=80)]
    restore: Annotated[bool, Field(description="Restore the removed user of that name, with all they had.")] = False


class TeamSettings(FairShareSettings):
    aliases: Annotated[str | None, Field(description="The accounts that stand for it in Slurm scripts.")] = None

    def read(self) -> TeamChange:
        return TeamChange(self.weight, self.priority, self.aliases)


class NewTeam(TeamSettings):
    name: Name


class NewProject(Body):
    name: Name
    team: Name | None = None


class NewToken(Body):
    user: Name | None = None
    name: Line = ""
    expires: Line = "90d"


@router.get("/users", response_model=list[UserView])
async def list_users(call: Call) -> Json:
    """List users. One whose Unix account was deleted is listed until an admin removes them."""
    return Json(list(map(_user_view, call.core[Directory].listed())))


@router.post("/users", status_code=201, response_model=AddedUserView)
async def add_user(call: Call, user: NewUser) -> Json:
    person, warnings = await call.core[People].add(call.principal, user.name, user.read(), user.restore)
    return Json({**_user_view(person), "note": "\n".join(warnings)}, 201)


@router.patch("/users/{name}", response_model=UserView)
async def change_user(call: Call, name: str, change: UserChange) -> Json:
    return Json(_user_view(await call.core[People].change(call.principal, name, change.read())))


@router.delete("/users/{name}", response_model=NoteView)
async def remove_user(call: Call, name: str, force: bool = False) -> Json:
    """Remove a user. Their history stays, and their files are set aside. `force` cancels their live runs."""
    return Json(NoteView(note=await call.core[People].remove(call.principal, name, force)))


@router.get("/teams", response_model=list[TeamView])
async def list_teams(call: Call) -> Json:
    return Json([_team_view(call, team) for _, team in sorted(call.core[Directory].teams.items())])


@router.post("/teams", status_code=201, response_model=TeamView)
async def add_team(call: Call, team: NewTeam) -> Json:
    added = await call.core[Teams].add(call.principal, team.name, team.read())
    return Json(_team_view(call, added), 201)


@router.patch("/teams/{name}", response_model=TeamView)
async def change_team(call: Call, name: str, change: TeamSettings) -> Json:
    return Json(_team_view(call, await call.core[Teams].change(call.principal, name, change.read())))


@router.delete("/teams/{name}", response_model=NoteView)
async def remove_team(call: Call, name: str) -> Json:
    """Remove a team. Its files are set aside."""
    return Json(NoteView(note=await call.core[Teams].remove(call.principal, name)))


@router.get("/projects", response_model=list[ProjectView])
async def list_projects(call: Call) -> Json:
    return Json([_project_view(project) for _, project in sorted(call.core[Directory].projects.items())])


@router.post("/projects", status_code=201, response_model=ProjectView)
async def add_project(call: Call, project: NewProject) -> Json:
    return Json(_project_view(await call.core[Teams].add_project(call.principal, project.name, project.team)), 201)


@router.delete("/projects/{name}", response_model=NoteView)
async def remove_project(call: Call, name: str) -> Json:
    """Remove a project. Its files are set aside."""
    return Json(NoteView(note=await call.core[Teams].remove_project(call.principal, name)))


@router.get("/tokens", response_model=list[TokenView])
async def list_tokens(call: Call) -> Json:
    """List the caller's tokens, or everyone's for an admin."""
    return Json([_token_view(call, token) for token in call.core[Tokens].listed(call.principal)])


@router.post("/tokens", status_code=201, response_model=NewTokenView)
async def create_token(call: Call, wanted: NewToken) -> Json:
    """Create a token. The reply holds its secret, which is never shown again."""
    life = parse_span(wanted.expires)
    token, secret = await call.core[Tokens].create(call.principal, wanted.user, wanted.name, life)
    return Json({**_token_view(call, token), "token": secret}, 201)


@router.delete("/tokens/{name}", status_code=204)
async def revoke_token(call: Call, name: str) -> None:
    """Revoke a token by its id, or one of the caller's own by its name."""
    await call.core[Tokens].revoke(call.principal, name)


def _user_view(person: Person) -> UserView:
    return {
        "name": person.name,
        "account": person.account,
        "uid": person.uid,
        "admin": person.admin,
        "teams": list(person.teams),
        "weight": person.weight,
        "priority": person.priority,
        "membership": person.membership,
        "sign_in": person.sign_in,
    }


def _project_view(project: Project) -> ProjectView:
    return {"name": project.name, "team": project.team}


def _team_view(call: Call, team: Team) -> TeamView:
    members = sorted(person.name for person in call.core[Directory].members(team.name))
    return {
        "name": team.name,
        "members": members,
        "weight": team.weight,
        "priority": team.priority,
        "aliases": list(team.aliases),
    }


def _token_view(call: Call, token: Token) -> TokenView:
    return {
        "id": token.id,
        "user": call.core[Directory].people[token.person].name,
        "name": token.label,
        "created_at": timestamp(token.created_at),
        "expires_at": timestamp(token.expires_at),
        "expired": token.has_expired(time.time()),
    }
