"""The console's page of services and their replicas."""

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
async def services(request: PageRequest) -> Response:
    store = request.core[Services]
    found = [
        (each.service, store.user_of(each), store.status(each.service.name), store.url(each.service))
        for each in store.listed(request.principal)
    ]
    return request.page("services.html", services=found, failed_run=store.failed_run)


@routes.get("/services/{name}/open")
async def open_service(request: PageRequest) -> Response:
    """Redirect to a service with a signed link, so that its token is in no page."""
    route = request.core[Services].route(request.principal, request.name)
    return go_to(request.http, request.core[Addresses].link(route, principal=request.principal))


@routes.post("/services/scale")
async def scale(request: PageRequest) -> Response:
    name, services = request.form["name"], request.core[Services]
    if not (changed := request.form.changes({"replicas": services.find(request.principal, name).service.replicas})):
        return request.unchanged()
    wanted = checked(Scale, **changed)
    await services.scale(request.principal, name, wanted.replicas)
    return request.done(f"{name} is scaled to {wanted.replicas}, until its manifest is next applied.")


@routes.post("/services/{name}/restart")
async def restart(request: PageRequest) -> Response:
    await request.core[Services].restart(request.principal, request.name)
    return request.done(f"The replicas of {request.name} are being replaced, one at a time.")


@routes.post("/services/{name}/delete")
async def delete(request: PageRequest) -> Response:
    await request.core[Resources].delete(request.principal, [(Type.SERVICE, request.name)])
    return request.done(f"Service {request.name} is deleted.")
