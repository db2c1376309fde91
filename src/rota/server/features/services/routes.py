"""Routes for services and queries. Both are made by `apply`."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated

from fastapi import APIRouter
from pydantic import Field

from rota.server.features.manifests.routes import part_view
from rota.server.features.queries.service import Queries
from rota.server.features.services.addresses import Addresses
from rota.server.features.services.model import MAX_REPLICAS, Deployment, Output
from rota.server.features.services.service import Services
from rota.server.http.context import Body, Call, Context, Json, Name
from rota.server.http.routing import LazyRoute
from rota.server.runs.output.routes import BYTES, Bytes
from rota.wire.manifests import AccessView, ServiceView

router = APIRouter(tags=["services"], route_class=LazyRoute)


class Scale(Body):
    replicas: Annotated[int, Field(ge=0, le=MAX_REPLICAS)]


class Question(Body):
    sql: str
    cluster: Name | None = None
    output: Annotated[Output, Field(strict=False)] = Output.JSON


@router.get("/services", response_model=list[ServiceView])
async def list_services(call: Call) -> Json:
    """The caller's, or everyone's for an admin."""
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
    """Replace its replicas one at a time."""
    await call.core[Services].restart(call.principal, name)
    return await show_service(call, name)


@router.post("/services/{name}/token", response_model=AccessView)
async def service_token(call: Call, name: Name, renew: bool = False) -> Json:
    """The token that opens this service alone, and a link for a browser. `renew` ends the old ones."""
    if renew:
        await call.core[Services].renew_token(call.principal, name)
    route = call.core[Services].route(call.principal, name)
    return Json(AccessView(token=route.token, link=call.core[Addresses].link(route)))


@router.post("/query", response_class=Bytes, responses={200: BYTES})
async def query(call: Call, question: Question) -> Bytes:
    """Run SQL as the caller. Closing the connection cancels it.

    The body is a series of frames: a letter, a 4-byte big-endian length, and that many bytes. `d` is a piece of the
    result, and `n` says why it waits. The last is `z` for success, or `e` with an error as JSON.
    """
    frames = call.core[Queries].ask(call.principal, question.cluster, question.sql, question.output)

    async def body() -> AsyncGenerator[bytes, None]:
        async with aclosing(frames):
            async for frame in frames:
                yield bytes(frame)

    return Bytes(body())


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
