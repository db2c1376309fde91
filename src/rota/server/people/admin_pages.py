"""The console's admin pages for users, teams and projects, and for the audit log."""

from functools import partial

from starlette.responses import Response

from rota.model.errors import RotaError
from rota.model.limits import Scope
from rota.model.people import Person, Team
from rota.server.core.permissions import passes
from rota.server.http.console.forms import checked
from rota.server.http.console.requests import PageRequest, Routes
from rota.server.people.directory import Directory
from rota.server.people.lost_access import LostAccess
from rota.server.people.routes import NewProject, NewTeam, NewUser, TeamSettings, UserChange
from rota.server.people.service import People
from rota.server.people.sign_in.identities import Identities
from rota.server.people.teams import Teams

routes = Routes(admin=True)

_PAGE = 50  # audit entries


@routes.get("/admin/people")
async def people(request: PageRequest) -> Response:
    directory = request.core[Directory]
    return request.page(
        "admin/people.html",
        people=[(person, _person_fields(person)) for person in directory.listed()],
        can_remove=lambda person: passes(request.core[People].require_another_admin, request.principal, person),
        in_use=partial(_in_use, request.core[Teams]),
        sign_on=request.core[Identities].provider,
        teams=[(team, _team_fields(team), directory.members(name)) for name, team in sorted(directory.teams.items())],
        projects=[project for _, project in sorted(directory.projects.items())],
    )


@routes.post("/admin/people/add")
async def add_person(request: PageRequest) -> Response:
    form = request.form
    typed = form.given("name", "account", "weight", "priority", "sign_in") | {
        key: form[key] for key in ("admin", "teams")
    }
    wanted = checked(NewUser, **_parsed(typed))
    person, warnings = await request.core[People].add(request.principal, wanted.name, wanted.read(), "restore" in form)
    how = ", and can sign in with `rota console`" if person.account else ""
    return request.done(f"{person.name} is added{how}.", warnings=warnings)


@routes.post("/admin/people/change")
async def change_person(request: PageRequest) -> Response:
    person = request.core[Directory].person(request.form["name"], past=True)
    if not (changed := request.form.changes(_person_fields(person))):
        return request.unchanged()
    change = checked(UserChange, **_parsed(changed)).read()
    if change.teams is not None:
        teams = [request.core[Directory].team(name).name for name in change.teams]
        if warning := await request.core[LostAccess].warning_for_teams(person, teams):
            request.confirm(warning, "Save and kill")
    await request.core[People].change(request.principal, person.name, change)
    return request.done(f"{person.name} is changed.")


@routes.post("/admin/people/{name}/remove")
async def remove_person(request: PageRequest) -> Response:
    note = await request.core[People].remove(request.principal, request.name, force=True)
    return request.done(f"{request.name} is removed. Their history stays. {note}".strip())


@routes.post("/admin/teams/add")
async def add_team(request: PageRequest) -> Response:
    wanted = checked(NewTeam, **request.form.given("name", "weight", "priority", "aliases"))
    await request.core[Teams].add(request.principal, wanted.name, wanted.read())
    return request.done(f"Team {wanted.name} is made.")


@routes.post("/admin/teams/change")
async def change_team(request: PageRequest) -> Response:
    team = request.core[Directory].team(request.form["name"])
    if not (changed := request.form.changes(_team_fields(team))):
        return request.unchanged()
    await request.core[Teams].change(request.principal, team.name, checked(TeamSettings, **changed).read())
    return request.done(f"Team {team.name} is changed.")


@routes.post("/admin/teams/{name}/remove")
async def remove_team(request: PageRequest) -> Response:
    note = await request.core[Teams].remove(request.principal, request.name)
    return request.done(f"Team {request.name} is removed. {note}".strip())


@routes.post("/admin/projects/add")
async def add_project(request: PageRequest) -> Response:
    wanted = checked(NewProject, **request.form.given("name", "team"))
    await request.core[Teams].add_project(request.principal, wanted.name, wanted.team)
    return request.done(f"Project {wanted.name} is made.")


@routes.post("/admin/projects/{name}/remove")
async def remove_project(request: PageRequest) -> Response:
    note = await request.core[Teams].remove_project(request.principal, request.name)
    return request.done(f"Project {request.name} is removed. {note}".strip())


def _person_fields(person: Person) -> dict[str, object]:
    """Return what a person's form shows. An account that was deleted is left out, so that it can be given again."""
    return {
        "account": (person.active and person.account) or "",
        "teams": ", ".join(person.teams),
        "sign_in": person.sign_in or "",
        "weight": person.weight,
        "priority": person.priority,
        "admin": person.admin,
    }


def _parsed(typed: dict[str, str]) -> dict[str, object]:
    """Return the fields of a person's form as the API takes them."""
    values: dict[str, object] = dict(typed)
    if "admin" in typed:
        values["admin"] = bool(typed["admin"])
    if "teams" in typed:
        values["teams"] = typed["teams"].replace(",", " ").split()
    if "sign_in" in typed:
        values["sign_in"] = typed["sign_in"] or "none"
    return values


def _team_fields(team: Team) -> dict[str, object]:
    return {"aliases": ", ".join(team.aliases), "weight": team.weight, "priority": team.priority}


def _in_use(teams: Teams, kind: str, name: str) -> str | None:
    """Return why a team or a project cannot be removed, or None if it can."""
    try:
        teams.require_unused(Scope(kind, name))
    except RotaError as refusal:
        return str(refusal).splitlines()[0]
    return None


@routes.get("/admin/audit")
async def audit(request: PageRequest) -> Response:
    entries = await request.core.audit.entries(request.principal, request.query.count("before"), _PAGE + 1)
    older = entries[_PAGE - 1].id if entries[_PAGE:] else None
    return request.page("admin/audit.html", entries=entries[:_PAGE], older=older)
