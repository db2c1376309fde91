"""Signing in with a link from `rota console`, and signing out."""

from starlette.requests import Request
from starlette.responses import Response

from rota.console import sessions
from rota.console.fields import Fields
from rota.console.rendering import page
from rota.console.site import Site
from rota.console.visits import Routes, Visit

routes = Routes()


@routes.open("GET", "/sign-in")
async def welcome(request: Request) -> Response:
    """`providers` are the other ways in, each as the words on its button and the address that it leads to."""
    return page(request, "sign_in.html", to=sessions.own_page(request.query_params.get("to", "/")), providers=[])


@routes.open("POST", "/sign-in")
async def spend_link(request: Request) -> Response:
    with sessions.attempt(request):
        form = await Fields.posted(request)
        person = Site.of(request).control.sessions.spend_link(form["link"].rpartition("#")[2])
    return await sessions.sign_in(request, person, "link", form["to"])


@routes.post("/sign-out")
async def sign_out(visit: Visit) -> Response:
    await visit.control.sessions.end(visit.principal, visit.session.id)
    visit.site.notices.pop(visit.session.id, None)
    return sessions.signed_out(visit.request)
