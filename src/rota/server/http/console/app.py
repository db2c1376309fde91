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

from rota.model.errors import BadInput, NotFound, RotaError, Unauthenticated
from rota.server.core.core import Core
from rota.server.features.disk import pages as disk
from rota.server.features.images import pages as images
from rota.server.features.manifests import pages as manifests
from rota.server.features.notebooks import pages as notebooks
from rota.server.features.services import pages as services
from rota.server.features.slurm_provisioning import pages as clusters
from rota.server.features.volumes import pages as storage
from rota.server.features.workflows import pages as workflows
from rota.server.http.authentication import refusal
from rota.server.http.console.guards import Guards
from rota.server.http.console.rendering import Templates, by_script, go_to, page
from rota.server.http.console.state import ConsoleState
from rota.server.http.context import ServerInfo
from rota.server.people import admin_pages as audit
from rota.server.people import admin_pages as people
from rota.server.people import pages as account
from rota.server.people.sign_in import pages as sign_on
from rota.server.people.sign_in import pages as signing_in
from rota.server.pools import pages as pools
from rota.server.quotas import admin_pages as limits
from rota.server.quotas import pages as usage
from rota.server.runs.output import pages as output
from rota.server.runs.pages import overview, runs
from rota.server.runs.pages import runs as steering
from rota.server.runs.submit import pages as launching
from rota.server.scheduler import pages as scheduling

PARTS = (
    *(sign_on, signing_in, overview, runs, output, steering, launching, notebooks, workflows, services, manifests),
    *(usage, storage, disk, images, account, people, limits, pools, clusters, scheduling, audit),
)


def create_app(core: Core, server: ServerInfo) -> ASGIApp:
    static = Mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))
    app = Starlette(
        routes=[*(route for part in PARTS for route in part.routes), static],
        middleware=[Middleware(Guards, server)],
        exception_handlers={RotaError: _refused, HTTPException: _unrouted},
    )
    app.state.site = ConsoleState(core, server, Templates(core.directory))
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
