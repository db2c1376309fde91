"""Gathers the subjects' routes into one FastAPI application, which reports every error in the same shape."""

from collections.abc import Sequence
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

import rota
from rota.model.errors import BadInput, NotFound, RotaError, quoted
from rota.server.http.authentication import error_reply
from rota.server.http.replies import Json
from rota.server.http.routing import with_prefix
from rota.wire.common import ErrorView

Routers = Sequence[tuple[str, APIRouter]]  # each with its prefix


def create_app(routers: Routers) -> FastAPI:
    app = _App(
        docs_url=None,
        redoc_url=None,
        exception_handlers={
            RotaError: _failed,
            RequestValidationError: _invalid,
            HTTPException: _unrouted,
            Exception: _failed,
        },
    )
    app.state.routers = routers
    app.router.routes += [with_prefix(prefix, route) for prefix, router in routers for route in router.routes]
    return app


class _App(FastAPI):
    """An application that builds its OpenAPI description only when that is first requested."""

    def openapi(self) -> dict[str, Any]:
        self.openapi_schema = self.openapi_schema or _describe(self.state.routers)
        return self.openapi_schema


def _describe(routers: Routers) -> dict[str, Any]:
    app = FastAPI(
        title="Rota",
        version=rota.__version__,
        description="On the Unix socket a caller is known by uid. Anywhere else it sends a bearer token.",
        responses={"4XX": {"model": ErrorView}, "5XX": {"model": ErrorView}},
        generate_unique_id_function=lambda route: route.name,
    )
    for prefix, router in routers:
        app.include_router(router, prefix=prefix)
    spec = app.openapi()
    spec["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    return spec | {"security": [{"token": []}]}


async def _failed(request: Request, error: Exception) -> Response:
    """Reply to an error. Starlette then raises an unexpected one again, and `Authentication` logs it."""
    return error_reply(request.scope, error)


async def _invalid(request: Request, error: RequestValidationError) -> Response:
    return error_reply(request.scope, BadInput(_why_invalid(error)))


def _why_invalid(error: RequestValidationError) -> str:
    first = error.errors()[0]
    if first["type"] == "json_invalid":
        return f"The body is not valid JSON, at character {first['loc'][-1]}."
    if first["type"] == "extra_forbidden":
        place = first["loc"][1]
        item = f"Item {place + 1}: " if isinstance(place, int) else ""
        name = ".".join(map(str, first["loc"][2 if item else 1 :]))
        return f"{item}There is no option or field {quoted(name)}."
    field = ".".join(map(str, first["loc"][1:])) or "The body"
    return f"{field[:100]}: {first['msg']}."


async def _unrouted(request: Request, error: HTTPException) -> Response:
    if error.status_code == 404:
        missing = NotFound("The server has no such route. It may be of another release than its client.")
        return error_reply(request.scope, missing)
    return Json({"error": BadInput.code, "message": f"{error.detail}."}, error.status_code, error.headers)
