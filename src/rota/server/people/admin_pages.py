"""People, teams and projects.

Who changed what.
"""

from starlette.responses import Response

from rota.server.http.console.forms import checked
from rota.server.http.console.requests import PageRequest, Routes
from rota.server.people.directory import Directory
from rota.server.people.routes import NewProject, NewTeam, NewUser
from rota.server.people.service import People
from rota.server.people.sign_in.identities import Identities
from rota.server.people.teams import Teams

routes = Routes(admin=True)


@routes.get("/admin/people")
async def people(visit: PageRequest) -> Response:
    directory = visit.core[Directory]
    return visit.page(
        "admin/people.html",
        people=directory.listed(),
        sign_on=visit.core[Identities].provider,
        teams=[(team, directory.members(name)) for name, team in sorted(directory.teams.items())],
        projects=[project for _, project in sorted(directory.projects.items())],
    )


@routes.post("/admin/people/add")
async def add_person(visit: PageRequest) -> Response:
    wanted = _person(visit)
    person, note = await visit.core[People].add(visit.principal, wanted.name, wanted.read(), "restore" in visit.form)
    return visit.done(f"{person.name} is added, and can sign in with `rota console`. {note}".strip())


@routes.post("/admin/people/change")
async def change_person(visit: PageRequest) -> Response:
    wanted = _person(visit)
    if wanted.admin == visit.core[Directory].person(wanted.name, past=True).admin:
        wanted.admin = None
    await visit.core[People].change(visit.principal, wanted.name, wanted.read())
    return visit.done(f"{wanted.name} is changed.")


@routes.post("/admin/people/{name}/remove")
async def remove_person(visit: PageRequest) -> Response:
    note = await visit.core[People].remove(visit.principal, visit.name, force=True)
    return visit.done(f"{visit.name} is removed. Their history stays. {note}".strip())


@routes.post("/admin/teams/add")
async def add_team(visit: PageRequest) -> Response:
    wanted = checked(NewTeam, **visit.form.given("name", "weight", "priority", "aliases"))
    await visit.core[Teams].add(visit.principal, wanted.name, wanted.read())
    return visit.done(f"Team {wanted.name} is made.")


@routes.post("/admin/teams/change")
async def change_team(visit: PageRequest) -> Response:
    wanted = checked(NewTeam, **visit.form.given("name", "weight", "priority"), aliases=visit.form["aliases"] or "none")
    await visit.core[Teams].change(visit.principal, wanted.name, wanted.read())
    return visit.done(f"Team {wanted.name} is changed.")


@routes.post("/admin/teams/{name}/remove")
async def remove_team(visit: PageRequest) -> Response:
    note = await visit.core[Teams].remove(visit.principal, visit.name)
    return visit.done(f"Team {visit.name} is removed. {note}".strip())


@routes.post("/admin/projects/add")
async def add_project(visit: PageRequest) -> Response:
    wanted = checked(NewProject, **visit.form.given("name", "team"))
    await visit.core[Teams].add_project(visit.principal, wanted.name, wanted.team)
    return visit.done(f"Project {wanted.name} is made.")


@routes.post("/admin/projects/{name}/remove")
async def remove_project(visit: PageRequest) -> Response:
    note = await visit.core[Teams].remove_project(visit.principal, visit.name)
    return visit.done(f"Project {visit.name} is removed. {note}".strip())


def _person(visit: PageRequest) -> NewUser:
    form = visit.form
    given = form.given("name", "account", "weight", "priority", "sign_in")
    return checked(NewUser, **given, admin="admin" in form, teams=form["teams"].replace(",", " ").split())


_PAGE = 50


@routes.get("/admin/audit")
async def audit(visit: PageRequest) -> Response:
    entries = await visit.core.audit.entries(visit.principal, visit.query.count("before"), _PAGE + 1)
    older = entries[_PAGE - 1].id if entries[_PAGE:] else None
    return visit.page("admin/audit.html", entries=entries[:_PAGE], older=older)
