"""The console's pages for signing in, by single sign-on or with a link from `rota console`, and for signing out."""

import hmac
import json
import secrets
from base64 import urlsafe_b64decode, urlsafe_b64encode
from functools import cache
from typing import TYPE_CHECKING
from urllib.parse import urlencode

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from rota.model.errors import BadInput, NotAllowed, NotFound, RotaError, Unauthenticated, Unavailable, quoted
from rota.model.people import Principal
from rota.server.http.console import sessions
from rota.server.http.console.forms import Fields
from rota.server.http.console.rendering import by_script, page
from rota.server.http.console.requests import PageRequest, Routes
from rota.server.http.console.state import ConsoleState
from rota.server.people.sign_in.identities import Identities
from rota.server.people.sign_in.sessions import Sessions

if TYPE_CHECKING:
    from rota.server.people.sign_in.openid import Client

routes = Routes()

PATH = "/sign-in/provider"
_BACK = f"{PATH}/back"
_FLOW_COOKIE_LIFE = 600
_KEY = secrets.token_bytes(32)  # a service on another port of this host can set cookies, but cannot sign one


@routes.open("GET", PATH)
async def leave_for_provider(request: Request) -> Response:
    to = sessions.own_page(request.query_params.get("to", "/"))
    url, flow = await _client(ConsoleState.of(request).core[Identities]).begin(_redirect_uri(request))
    kept = urlsafe_b64encode(json.dumps([to, *flow]).encode()).decode().rstrip("=")
    response = RedirectResponse(url, 303)
    secure = sessions.is_secure(request)
    response.set_cookie(_cookie(request), f"{kept}.{_signature(kept)}", _FLOW_COOKIE_LIFE, secure=secure, httponly=True)
    return response


@routes.open("GET", _BACK)
async def return_from_provider(request: Request) -> Response:
    try:
        to, principal = await _finish(request)
    except RotaError:
        with sessions.attempt(request):  # only now, so that a neighbour's failures never lock out a right answer
            raise
    if sessions.is_browser(request):  # only the sign-in page's script can store the session
        code, _ = ConsoleState.of(request).core[Sessions].make_link(principal, "provider")
        response: Response = RedirectResponse(f"/sign-in?{urlencode({'to': to})}#{code}", 303)
    else:
        response = await sessions.sign_in(request, principal, "provider", to)
    response.delete_cookie(_cookie(request), secure=sessions.is_secure(request), httponly=True)
    return response


async def _finish(request: Request) -> tuple[str, Principal]:
    """Check the provider's answer. Return the page that was asked for, and who has signed in."""
    identities, answer = ConsoleState.of(request).core[Identities], request.query_params
    client = _client(identities)
    from rota.server.people.sign_in.openid import Flow

    to, *kept = _read_flow_cookie(request)
    flow = Flow(*kept)
    if not hmac.compare_digest(answer.get("state", "").encode(), flow.state.encode()):
        raise NotAllowed("This answer is for another sign-in than this browser's latest. Sign in again.")
    if "code" not in answer:
        raise NotAllowed(f"The provider did not sign you in: {quoted(answer.get('error', ''))}.")
    return to, Principal(identities.recognise(await client.finish(_redirect_uri(request), flow, answer["code"])))


@cache
def _client(identities: Identities) -> "Client":
    if not identities.provider:
        raise NotFound("This server has no single sign-on. `rota console` signs you in.")
    try:
        from rota.server.people.sign_in.openid import Client
    except ImportError:
        raise Unavailable("Single sign-on needs Authlib. Install Rota with its extra: rota[sso].") from None
    return Client(identities.provider)


def _redirect_uri(request: Request) -> str:
    return f"{'https' if sessions.is_secure(request) else 'http'}://{request.url.netloc}{_BACK}"


def _read_flow_cookie(request: Request) -> list[str]:
    kept, _, signature = request.cookies.get(_cookie(request), "").partition(".")
    if not hmac.compare_digest(signature.encode(), _signature(kept).encode()):
        raise NotAllowed("This sign-in took too long, or began in another browser. Sign in again.")
    values: list[str] = json.loads(urlsafe_b64decode(f"{kept}=="))
    return values


def _signature(kept: str) -> str:
    return hmac.new(_KEY, kept.encode(), "sha256").hexdigest()


def _cookie(request: Request) -> str:
    return f"{'__Host-' if sessions.is_secure(request) else ''}rota-sign-on"


@routes.open("GET", "/sign-in")
async def welcome(request: Request) -> Response:
    to, provider = (
        sessions.own_page(request.query_params.get("to", "/")),
        ConsoleState.of(request).core[Identities].provider,
    )
    providers = [(f"Sign in with {provider.label}", f"{PATH}?{urlencode({'to': to})}")] if provider else []
    return page(request, "sign_in.html", to=to, providers=providers)


@routes.open("POST", "/sign-in")
async def spend_link(request: Request) -> Response:
    form = await Fields.posted(request)
    if sessions.is_browser(request) and not by_script(request):
        raise BadInput("The console needs JavaScript. Turn it on, and open the link again.")
    try:
        link = ConsoleState.of(request).core[Sessions].spend_link(form["link"].rpartition("#")[2])
    except Unauthenticated:
        with sessions.attempt(request):  # only now, since a link cannot be guessed and a right one must always work
            raise
    return await sessions.sign_in(request, link.principal, link.method, form["to"])


@routes.post("/sign-out")
async def sign_out(request: PageRequest) -> Response:
    await request.core[Sessions].end(request.principal, request.session.id)
    request.console.notices.pop(request.session.id, None)
    return sessions.signed_out(request.http)
