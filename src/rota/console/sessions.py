"""How a request to the console shows who is calling.

A browser sends a cookie to every port of a host, other users' jobs included. So a browser gets no cookie. It keeps the
session's secret in its storage, which only the console's own origin can read, and sends it in the header Rota-Session.
A program such as curl, which opens no other pages, gets a cookie. On the server's machine, either works only for the
Unix user whose connection signed in.
"""

import hashlib
import hmac
import re
import socket
from contextlib import AbstractContextManager
from urllib.parse import urlsplit

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from rota.console.answers import SESSION_HEADER, go_to
from rota.console.site import Site
from rota.control.origins import ORIGIN
from rota.control.sessions import SESSION_LIFE
from rota.model.people import Principal


def attempt(request: Request) -> AbstractContextManager[None]:
    """Refuses an origin that has failed too often. An error from within counts as a failure."""
    site = Site.of(request)
    # A proxy in front puts its visitor's address last. One who makes that up still locks out nobody of another origin.
    forwarded = ",".join(request.headers.getlist("x-forwarded-for")) if site.server.public_url else ""
    return site.sign_ins.attempt(f"{request.scope.get(ORIGIN)} {forwarded.rpartition(',')[2].strip()[:50]}")


def is_browser(request: Request) -> bool:
    return request.headers.get("user-agent", "").startswith("Mozilla/") or "sec-fetch-site" in request.headers


def holder(request: Request) -> str:
    """Return whom a session is tied to: the connection's uid on this machine, or else "network"."""
    origin = request.scope.get(ORIGIN)
    return str(origin) if isinstance(origin, int) else "network"


async def sign_in(request: Request, principal: Principal, method: str, to: str = "/") -> Response:
    """Open a session, and send the caller to the page `to`. `method` is for the audit log, as in "link"."""
    secret = await Site.of(request).control.sessions.open(principal, method, holder(request))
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
    """The address if it is one of the console's, and else the first page's."""
    return address if re.fullmatch(r"/(?![/\\])[!-~]{0,2000}", address) else "/"


def is_secure(request: Request) -> bool:
    """Whether the browser speaks TLS, be it only to a proxy in front."""
    public = urlsplit(Site.of(request).server.public_url or "")
    return request.url.scheme == "https" or (public.scheme, public.hostname) == ("https", request.url.hostname)


def _cookie(request: Request) -> str:
    """Cookies take no notice of ports, so each server has a name of its own. The prefix keeps subdomains off it."""
    server = hashlib.sha256(bytes(Site.of(request).control.home) + socket.gethostname().encode()).hexdigest()[:8]
    return f"{'__Host-' if is_secure(request) else ''}rota-{server}"
