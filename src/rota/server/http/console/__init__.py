"""The web pages. They are drawn on the server, and call the same use cases as the API."""

from functools import cache

from starlette.types import ASGIApp, Receive, Scope, Send

from rota.server.core.core import Core
from rota.server.http.context import ServerInfo


def console(core: Core, server: ServerInfo) -> ASGIApp:
    """It is loaded at the first visit, so a server whose pages nobody opens does not pay for them."""

    @cache
    def loaded() -> ASGIApp:
        from rota.server.http.console.app import create_app

        return create_app(core, server)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        await loaded()(scope, receive, send)

    return app
