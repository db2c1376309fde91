"""Signing in with a link from `rota console`, and signing out."""

from urllib.parse import urlencode

from starlette.requests import Request
from starlette.responses import Response

from rota.console import sessions
from rota.console.answers import by_script
from rota.console.fields import Fields
from rota.console.pages import sign_on
from rota.console.rendering import page
from rota.console.site import Site
from rota.console.visits import Routes, Visit
from rota.model.errors import BadInput, Unauthenticated

routes = Routes()


@routes.open("GET", "/sign-in")
async def welcome(request: Request) -> Response:
    to, provider = sessions.own_page(request.query_params.get("to", "/")), Site.of(request).control.identities.provider
    providers = [(f"Sign in with {provider.label}", f"{sign_on.PATH}?{urlencode({'to': to})}")] if provider else []
    return page(request, "sign_in.html", to=to, providers=providers)


@routes.open("POST", "/sign-in")
async def spend_link(request: Request) -> Response:
    form = await Fields.posted(request)
    if sessions.is_browser(request) and not by_script(request):
        raise BadInput("The console needs JavaScript. Turn it on, and open the link again.")
    try:
        link = Site.of(request).control.sessions.spend_link(form["link"].rpartition("#")[2])
    except Unauthenticated:
        with sessions.attempt(request):  # only now, since a link cannot be guessed and a right one must always work
            raise
    return await sessions.sign_in(request, link.principal, link.method, form["to"])


@routes.post("/sign-out")
async def sign_out(visit: Visit) -> Response:
    await visit.control.sessions.end(visit.principal, visit.session.id)
    visit.site.notices.pop(visit.session.id, None)
    return sessions.signed_out(visit.request)
