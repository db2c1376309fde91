"""Routes for services. A service is created by applying a manifest."""

from typing import Annotated

from pydantic import Field

from rota.server.features.manifests.routes import part_view
from rota.server.features.services.addresses import Addresses
from rota.server.features.services.model import MAX_REPLICAS, Deployment
from rota.server.features.services.service import Services
from rota.server.http.context import Body, Call, Context, Name
from rota.server.http.replies import Json
from rota.server.http.routing import api_router
from rota.wire.manifests import AccessView, ServiceView

router = api_router("services")


class Scale(Body):
    replicas: Annotated[int, Field(ge=0, le=MAX_REPLICAS)]


@router.get("/services", response_model=list[ServiceView])
async def list_services(call: Call) -> Json:
    """List the caller's services, or everyone's for an admin."""
    return Json([_view(call, each) for each in call.core[Services].listed(call.principal)])


@router.get("/services/{name}", response_model=ServiceView)
async def show_service(call: Call, name: Name) -> Json:
    return Json(_view(call, call.core[Services].find(call.principal, name)))


@router.patch("/services/{name}", response_model=ServiceView)
async def scale_service(call: Call, name: Name, scale: Scale) -> Json:
    await call.core[Services].scale(call.principal, name, scale.replicas)
    return await show_service(call, name)


@router.post("/services/{name}/restart", response_model=ServiceView)
async def restart_service(call: Call, name: Name) -> Json:
    """Replace a service's replicas one at a time."""
    await call.core[Services].restart(call.principal, name)
    return await show_service(call, name)


@router.post("/services/{name}/token", response_model=AccessView)
async def service_token(call: Call, name: Name, renew: bool = False) -> Json:
    """Return the token that opens only this service, and a link for a browser. `renew` revokes the old ones."""
    if renew:
        await call.core[Services].renew_token(call.principal, name)
    route = call.core[Services].route(call.principal, name)
    return Json(AccessView(token=route.token, link=call.core[Addresses].link(route)))


def _view(call: Context, deployment: Deployment) -> ServiceView:
    services, service = call.core[Services], deployment.service
    status = services.status(service.name)
    return ServiceView(
        name=service.name,
        user=services.user_of(deployment),
        state=status.state,
        summary=status.summary,
        url=services.url(service),
        public=bool(service.ingress and service.ingress.public),
        revision=deployment.revision,
        wanted=service.replicas,
        ready=sum(part.state == "ready" for part in status.parts),
        failures=services.failures(service.name),
        replicas=list(map(part_view, status.parts)),
    )
