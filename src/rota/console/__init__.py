"""The web pages. They are drawn on the server, and call the same use cases as the API."""

from functools import cache

from starlette.types import ASGIApp, Receive, Scope, Send

from rota.api.context import ServerInfo
from rota.control.core import Control


def console(control: Control, server: ServerInfo) -> ASGIApp:
    """It is loaded at the first visit, so a server whose pages nobody opens does not pay for them."""

    @cache
    def loaded() -> ASGIApp:
        from rota.console.app import create_app

        return create_app(control, server)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        await loaded()(scope, receive, send)

    return app
