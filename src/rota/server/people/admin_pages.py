"""The console's admin pages for users, teams and projects, and for the audit log."""

from starlette.responses import Response

from rota.server.http.console.forms import checked
from rota.server.http.console.requests import PageRequest, Routes
from rota.server.people.directory import Directory
from rota.server.people.routes import NewProject, NewTeam, NewUser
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
        people=directory.listed(),
        sign_on=request.core[Identities].provider,
        teams=[(team, directory.members(name)) for name, team in sorted(directory.teams.items())],
        projects=[project for _, project in sorted(directory.projects.items())],
    )


@routes.post("/admin/people/add")
async def add_person(request: PageRequest) -> Response:
    wanted = _person(request)
    person, note = await request.core[People].add(
        request.principal, wanted.name, wanted.read(), "restore" in request.form
    )
    return request.done(f"{person.name} is added, and can sign in with `rota console`. {note}".strip())


@routes.post("/admin/people/change")
async def change_person(request: PageRequest) -> Response:
    wanted = _person(request)
    if wanted.admin == request.core[Directory].person(wanted.name, past=True).admin:
        wanted.admin = None
    await request.core[People].change(request.principal, wanted.name, wanted.read())
    return request.done(f"{wanted.name} is changed.")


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
    wanted = checked(
        NewTeam, **request.form.given("name", "weight", "priority"), aliases=request.form["aliases"] or "none"
    )
    await request.core[Teams].change(request.principal, wanted.name, wanted.read())
    return request.done(f"Team {wanted.name} is changed.")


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


def _person(request: PageRequest) -> NewUser:
    form = request.form
    given = form.given("name", "account", "weight", "priority", "sign_in")
    return checked(NewUser, **given, admin="admin" in form, teams=form["teams"].replace(",", " ").split())


@routes.get("/admin/audit")
async def audit(request: PageRequest) -> Response:
    entries = await request.core.audit.entries(request.principal, request.query.count("before"), _PAGE + 1)
    older = entries[_PAGE - 1].id if entries[_PAGE:] else None
    return request.page("admin/audit.html", entries=entries[:_PAGE], older=older)
