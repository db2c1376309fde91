"""The shell of the web console. Pages are rendered on the server, and call the same services as the API.

Each subject and feature has its own pages.py and templates/. This folder has what they share.

app.py         gathers the pages into one application; guards.py checks hosts and origins
requests.py    `Routes`, which declares pages, and the `PageRequest` that each is given
sessions.py    how a request shows who is calling
forms.py       reads forms and query strings; refusals.py puts messages in a form's words
rendering.py   fills templates; wording.py has their filters, and charts.py lays out their charts
state.py       the state that all pages share, with its rate limits and the answers to recent actions
"""

from functools import cache

from starlette.types import ASGIApp, Receive, Scope, Send

from rota.server.core.core import Core
from rota.server.http.context import ServerInfo


def console(core: Core, server: ServerInfo) -> ASGIApp:
    """Return the console's application. It loads at its first request, so an unused console costs nothing."""

    @cache
    def loaded() -> ASGIApp:
        from rota.server.http.console.app import create_app

        return create_app(core, server)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        await loaded()(scope, receive, send)

    return app
