"""Gathers the console's pages into one application."""

from importlib import import_module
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
from rota.server.http.authentication import refusal
from rota.server.http.console.guards import Guards
from rota.server.http.console.rendering import Templates, by_script, go_to, page
from rota.server.http.console.state import ConsoleState
from rota.server.http.context import ServerInfo
from rota.server.people.directory import Directory


def create_app(core: Core, server: ServerInfo) -> ASGIApp:
    modules = [import_module(name) for name in core.page_modules]
    folders = [Path(each).with_name("templates") for each in (__file__, *(str(it.__file__) for it in modules))]
    static = Mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))
    app = Starlette(
        routes=[*(route for module in modules for route in module.routes), static],
        middleware=[Middleware(Guards, server)],
        exception_handlers={RotaError: _refused, HTTPException: _unrouted},
    )
    app.state.console = ConsoleState(core, server, Templates(core[Directory], folders))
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
