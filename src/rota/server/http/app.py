"""The routes, gathered into one application with one shape of error."""

from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from typing_extensions import TypedDict

import rota
from rota.model.errors import BadInput, NotFound, RotaError, quoted
from rota.server import routes as server
from rota.server.features.buckets import routes as buckets
from rota.server.features.disk import routes as storage
from rota.server.features.files import routes as files
from rota.server.features.images import routes as images
from rota.server.features.manifests import routes as resources
from rota.server.features.monitoring import routes as monitoring
from rota.server.features.notifications import routes as notifications
from rota.server.features.reservations import routes as reservations
from rota.server.features.secrets import routes as secrets
from rota.server.features.services import routes as services
from rota.server.features.slurm_provisioning import routes as clusters
from rota.server.features.ssh_gateway import routes as access
from rota.server.features.uploads import routes as parcels
from rota.server.features.volumes import routes as volumes
from rota.server.features.workflows import routes as workflows
from rota.server.features.workspaces import routes as workspaces
from rota.server.http.authentication import failure, refusal
from rota.server.http.context import Json
from rota.server.http.routing import under
from rota.server.people import routes as people
from rota.server.people.sign_in import routes as console
from rota.server.pools import routes as offers
from rota.server.pools import routes as pools
from rota.server.quotas import routes as quotas
from rota.server.runs import routes as listings
from rota.server.runs import routes as runs
from rota.server.runs.output import routes as metrics
from rota.server.runs.output import routes as streams


class Error(TypedDict):
    error: str
    message: str


_VERSIONED = (
    *(runs, listings, streams, reservations, access, parcels, files, images, offers, pools, clusters, people, quotas),
    *(resources, services, workflows, metrics, secrets, buckets, console, notifications, volumes, workspaces, server),
    storage,
)
_ROUTERS = (*(("/v1", module.router) for module in _VERSIONED), ("", monitoring.router))


def create_app() -> FastAPI:
    app = _App(
        docs_url=None,
        redoc_url=None,
        exception_handlers={
            RotaError: _refused,
            RequestValidationError: _invalid,
            HTTPException: _unrouted,
            Exception: _failed,
        },
    )
    app.router.routes += [under(prefix, route) for prefix, router in _ROUTERS for route in router.routes]
    return app


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        self.openapi_schema = self.openapi_schema or _describe()
        return self.openapi_schema


def _describe() -> dict[str, Any]:
    app = FastAPI(
        title="Rota",
        version=rota.__version__,
        description="On the Unix socket a caller is known by uid. Anywhere else it sends a bearer token.",
        responses={"4XX": {"model": Error}, "5XX": {"model": Error}},
        generate_unique_id_function=lambda route: route.name,
    )
    for prefix, router in _ROUTERS:
        app.include_router(router, prefix=prefix)
    spec = app.openapi()
    spec["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    return spec | {"security": [{"token": []}]}


async def _refused(_: Request, error: RotaError) -> Json:
    return refusal(error)


async def _failed(_: Request, error: Exception) -> Json:
    """The error goes on to the gate, which logs it."""
    return failure(error)


async def _invalid(_: Request, error: RequestValidationError) -> Json:
    first = error.errors()[0]
    if first["type"] == "json_invalid":
        return refusal(BadInput(f"The body is not valid JSON, at character {first['loc'][-1]}."))
    if first["type"] == "extra_forbidden":
        place = first["loc"][1]
        item = f"Item {place + 1}: " if isinstance(place, int) else ""
        name = ".".join(map(str, first["loc"][2 if item else 1 :]))
        return refusal(BadInput(f"{item}There is no option or field {quoted(name)}."))
    field = ".".join(map(str, first["loc"][1:])) or "The body"
    return refusal(BadInput(f"{field[:100]}: {first['msg']}."))


async def _unrouted(request: Request, error: HTTPException) -> Json:
    if error.status_code == 404:
        return refusal(NotFound("The server has no such route. It may be of another release than its client."))
    return Json({"error": BadInput.code, "message": f"{error.detail}."}, error.status_code, error.headers)
