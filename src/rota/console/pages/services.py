"""Services and their replicas."""

from starlette.responses import Response

from rota.api.services import Scale
from rota.console.answers import go_to
from rota.console.fields import checked
from rota.console.visits import Routes, Visit
from rota.model.manifests import Type

routes = Routes()


@routes.get("/services")
async def services(visit: Visit) -> Response:
    kept = visit.control.services
    found = [
        (each.service, kept.user_of(each), kept.status(each.service.name), kept.url(each.service))
        for each in kept.listed(visit.principal)
    ]
    return visit.page("services.html", services=found)


@routes.get("/services/{name}/open")
async def open_service(visit: Visit) -> Response:
    """So that its token is in no page."""
    route = visit.control.services.route(visit.principal, visit.name)
    return go_to(visit.request, visit.control.routes.link(route, principal=visit.principal))


@routes.post("/services/scale")
async def scale(visit: Visit) -> Response:
    name, wanted = visit.form["name"], checked(Scale, **visit.form.given("replicas"))
    await visit.control.services.scale(visit.principal, name, wanted.replicas)
    return visit.done(f"{name} is scaled to {wanted.replicas}, until its manifest is next applied.")


@routes.post("/services/{name}/restart")
async def restart(visit: Visit) -> Response:
    await visit.control.services.restart(visit.principal, visit.name)
    return visit.done(f"The replicas of {visit.name} are being replaced, one at a time.")


@routes.post("/services/{name}/delete")
async def delete(visit: Visit) -> Response:
    await visit.control.resources.delete(visit.principal, [(Type.SERVICE, visit.name)])
    return visit.done(f"Service {visit.name} is deleted.")
