"""Services and their replicas."""

from starlette.responses import Response

from rota.server.features.manifests.model import Type
from rota.server.features.manifests.service import Resources
from rota.server.features.services.addresses import Addresses
from rota.server.features.services.routes import Scale
from rota.server.features.services.service import Services
from rota.server.http.console.forms import checked
from rota.server.http.console.rendering import go_to
from rota.server.http.console.requests import PageRequest, Routes

routes = Routes()


@routes.get("/services")
async def services(visit: PageRequest) -> Response:
    kept = visit.core[Services]
    found = [
        (each.service, kept.user_of(each), kept.status(each.service.name), kept.url(each.service))
        for each in kept.listed(visit.principal)
    ]
    return visit.page("services.html", services=found)


@routes.get("/services/{name}/open")
async def open_service(visit: PageRequest) -> Response:
    """So that its token is in no page."""
    route = visit.core[Services].route(visit.principal, visit.name)
    return go_to(visit.request, visit.core[Addresses].link(route, principal=visit.principal))


@routes.post("/services/scale")
async def scale(visit: PageRequest) -> Response:
    name, wanted = visit.form["name"], checked(Scale, **visit.form.given("replicas"))
    await visit.core[Services].scale(visit.principal, name, wanted.replicas)
    return visit.done(f"{name} is scaled to {wanted.replicas}, until its manifest is next applied.")


@routes.post("/services/{name}/restart")
async def restart(visit: PageRequest) -> Response:
    await visit.core[Services].restart(visit.principal, visit.name)
    return visit.done(f"The replicas of {visit.name} are being replaced, one at a time.")


@routes.post("/services/{name}/delete")
async def delete(visit: PageRequest) -> Response:
    await visit.core[Resources].delete(visit.principal, [(Type.SERVICE, visit.name)])
    return visit.done(f"Service {visit.name} is deleted.")
