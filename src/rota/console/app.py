"""The pages, gathered into one application behind its guards."""

from pathlib import Path
from urllib.parse import urlencode

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Mount
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from rota.api.context import ServerInfo
from rota.api.gate import refusal
from rota.console.answers import by_script, go_to
from rota.console.guards import Guards
from rota.console.pages import (
    account,
    disk,
    images,
    launching,
    manifests,
    notebooks,
    output,
    overview,
    runs,
    services,
    sign_on,
    signing_in,
    steering,
    storage,
    usage,
    workflows,
)
from rota.console.pages.admin import audit, clusters, limits, people, pools, scheduling
from rota.console.rendering import Templates, page
from rota.console.site import Site
from rota.control.core import Control
from rota.model.errors import BadInput, NotFound, RotaError, Unauthenticated

PARTS = (
    *(sign_on, signing_in, overview, runs, output, steering, launching, notebooks, workflows, services, manifests),
    *(usage, storage, disk, images, account, people, limits, pools, clusters, scheduling, audit),
)


def create_app(control: Control, server: ServerInfo) -> ASGIApp:
    static = Mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))
    app = Starlette(
        routes=[*(route for part in PARTS for route in part.routes), static],
        middleware=[Middleware(Guards, server)],
        exception_handlers={RotaError: _refused, HTTPException: _unrouted},
    )
    app.state.site = Site(control, server, Templates(control.directory))
    return app


async def _refused(request: Request, error: Exception) -> Response:
    assert isinstance(error, RotaError)
    if by_script(request):
        return refusal(error)
    if isinstance(error, Unauthenticated) and request.method == "GET" and not request.url.path.startswith("/sign-in"):
        wanted = f"{request.url.path}?{request.url.query}".rstrip("?")
        return go_to(request, "/sign-in" if wanted == "/" else f"/sign-in?{urlencode({'to': wanted})}")
    return page(request, "error.html", error.http_status, error=error)


async def _unrouted(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    missing = error.status_code in (404, 405)
    return await _refused(request, NotFound("There is no such page.") if missing else BadInput(f"{error.detail}."))
