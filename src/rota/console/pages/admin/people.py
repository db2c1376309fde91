"""People, teams and projects."""

from starlette.responses import Response

from rota.api.people import NewProject, NewTeam, NewUser
from rota.console.fields import checked
from rota.console.visits import Routes, Visit

routes = Routes(admin=True)


@routes.get("/admin/people")
async def people(visit: Visit) -> Response:
    directory = visit.control.directory
    return visit.page(
        "admin/people.html",
        people=directory.listed(),
        sign_on=visit.control.identities.provider,
        teams=[(team, directory.members(name)) for name, team in sorted(directory.teams.items())],
        projects=[project for _, project in sorted(directory.projects.items())],
    )


@routes.post("/admin/people/add")
async def add_person(visit: Visit) -> Response:
    wanted = _person(visit)
    person, note = await visit.control.people.add(visit.principal, wanted.name, wanted.read(), "restore" in visit.form)
    return visit.done(f"{person.name} is added, and can sign in with `rota console`. {note}".strip())


@routes.post("/admin/people/change")
async def change_person(visit: Visit) -> Response:
    wanted = _person(visit)
    if wanted.admin == visit.control.directory.person(wanted.name, past=True).admin:
        wanted.admin = None
    await visit.control.people.change(visit.principal, wanted.name, wanted.read())
    return visit.done(f"{wanted.name} is changed.")


@routes.post("/admin/people/{name}/remove")
async def remove_person(visit: Visit) -> Response:
    note = await visit.control.people.remove(visit.principal, visit.name, force=True)
    return visit.done(f"{visit.name} is removed. Their history stays. {note}".strip())


@routes.post("/admin/teams/add")
async def add_team(visit: Visit) -> Response:
    wanted = checked(NewTeam, **visit.form.given("name", "weight", "priority", "aliases"))
    await visit.control.teams.add(visit.principal, wanted.name, wanted.read())
    return visit.done(f"Team {wanted.name} is made.")


@routes.post("/admin/teams/change")
async def change_team(visit: Visit) -> Response:
    wanted = checked(NewTeam, **visit.form.given("name", "weight", "priority"), aliases=visit.form["aliases"] or "none")
    await visit.control.teams.change(visit.principal, wanted.name, wanted.read())
    return visit.done(f"Team {wanted.name} is changed.")


@routes.post("/admin/teams/{name}/remove")
async def remove_team(visit: Visit) -> Response:
    note = await visit.control.teams.remove(visit.principal, visit.name)
    return visit.done(f"Team {visit.name} is removed. {note}".strip())


@routes.post("/admin/projects/add")
async def add_project(visit: Visit) -> Response:
    wanted = checked(NewProject, **visit.form.given("name", "team"))
    await visit.control.teams.add_project(visit.principal, wanted.name, wanted.team)
    return visit.done(f"Project {wanted.name} is made.")


@routes.post("/admin/projects/{name}/remove")
async def remove_project(visit: Visit) -> Response:
    note = await visit.control.teams.remove_project(visit.principal, visit.name)
    return visit.done(f"Project {visit.name} is removed. {note}".strip())


def _person(visit: Visit) -> NewUser:
    form = visit.form
    given = form.given("name", "account", "weight", "priority", "sign_in")
    return checked(NewUser, **given, admin="admin" in form, teams=form["teams"].replace(",", " ").split())
