"""How a request to the console shows who is calling.

A browser sends a cookie to every port of a host, other users' jobs included. So a browser gets no cookie. It keeps the
session's secret in its storage, which only the console's own origin can read, and sends it in the header Rota-Session.
A program such as curl, which opens no other pages, gets a cookie. On the server's machine, either works only for the
Unix user whose connection signed in.

A download cannot carry the session's header, so its address has a short-lived ticket instead.
"""

import hashlib
import hmac
import re
import secrets
import socket
import time
from contextlib import AbstractContextManager
from urllib.parse import urlsplit

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from rota.model.errors import Unauthenticated
from rota.model.people import Principal
from rota.server.http.console.rendering import SESSION_HEADER, go_to
from rota.server.http.console.state import ConsoleState
from rota.server.http.rate_limits import ORIGIN
from rota.server.people.sign_in.sessions import SESSION_LIFE, Sessions

_TICKET_LIFE = 60
_KEY = secrets.token_bytes(32)


def with_ticket(request: Request, session: str) -> str:
    """Return the request's address with a ticket, which opens only that address and only for a minute."""
    claim = f"{session}.{int(time.time()) + _TICKET_LIFE}"
    url = request.url.include_query_params(ticket=f"{claim}.{_signature(request, claim)}")
    return f"{url.path}?{url.query}"


def session_of_ticket(request: Request) -> str:
    """Return the id of the session that the request's ticket was made for."""
    claim, _, signature = request.query_params["ticket"].rpartition(".")
    session, _, expires_at = claim.partition(".")
    if (
        not hmac.compare_digest(signature.encode(), _signature(request, claim).encode())
        or int(expires_at) < time.time()
    ):
        raise Unauthenticated("This download's address has expired. Start the download again from its page.")
    return session


def _signature(request: Request, claim: str) -> str:
    query = [pair for pair in request.query_params.multi_items() if pair[0] != "ticket"]
    return hmac.new(_KEY, ascii((claim, request.url.path, query)).encode(), "sha256").hexdigest()


def attempt(request: Request) -> AbstractContextManager[None]:
    """Count a sign-in attempt, and refuse an origin that has failed too often. An error in the block is a failure."""
    console = ConsoleState.of(request)
    # A proxy in front puts its client's address last. Forging that cannot lock out anyone of another origin.
    forwarded = ",".join(request.headers.getlist("x-forwarded-for")) if console.server.public_url else ""
    return console.sign_ins.attempt(f"{request.scope.get(ORIGIN)} {forwarded.rpartition(',')[2].strip()[:50]}")


def is_browser(request: Request) -> bool:
    return request.headers.get("user-agent", "").startswith("Mozilla/") or "sec-fetch-console" in request.headers


def holder(request: Request) -> str:
    """Return whom a session is tied to: the connection's uid on this machine, or else "network"."""
    origin = request.scope.get(ORIGIN)
    return str(origin) if isinstance(origin, int) else "network"


async def sign_in(request: Request, principal: Principal, method: str, to: str = "/") -> Response:
    """Open a session, and send the caller to the page `to`. `method` is for the audit log, as in "link"."""
    secret = await ConsoleState.of(request).core[Sessions].open(principal, method, holder(request))
    if is_browser(request):
        return JSONResponse({"location": own_page(to), "session": secret})
    response = go_to(request, own_page(to))
    response.set_cookie(_cookie(request), secret, SESSION_LIFE, secure=is_secure(request), httponly=True)
    return response


def signed_out(request: Request) -> Response:
    if is_browser(request):
        return JSONResponse({"location": "/sign-in", "session": "none"})
    response = go_to(request, "/sign-in")
    response.delete_cookie(_cookie(request), secure=is_secure(request), httponly=True)
    return response


def secret_of(request: Request) -> str:
    """Return the session's secret. A browser's cookies never count, since any other port can set them."""
    cookie = "" if is_browser(request) else request.cookies.get(_cookie(request), "")
    return request.headers.get(SESSION_HEADER, cookie)


def form_key(request: Request) -> str:
    """Return what a form must carry, which ties it to the session that its page was drawn for."""
    return hmac.new(secret_of(request).encode(), b"form", "sha256").hexdigest()


def own_page(address: str) -> str:
    """Return the address if it is one of the console's, and otherwise that of the front page."""
    return address if re.fullmatch(r"/(?![/\\])[!-~]{0,2000}", address) else "/"


def is_secure(request: Request) -> bool:
    """Return whether the browser uses TLS, even if only as far as a proxy in front."""
    public = urlsplit(ConsoleState.of(request).server.public_url or "")
    return request.url.scheme == "https" or (public.scheme, public.hostname) == ("https", request.url.hostname)


def _cookie(request: Request) -> str:
    """Return the session cookie's name.

    Cookies ignore ports, so each server has its own name. The prefix keeps subdomains from setting it.
    """
    server = hashlib.sha256(bytes(ConsoleState.of(request).core.home) + socket.gethostname().encode()).hexdigest()[:8]
    return f"{'__Host-' if is_secure(request) else ''}rota-{server}"
