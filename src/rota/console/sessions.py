"""The cookie that says who is at a browser.

Every way of signing in works out who it is inside `with attempt(request)`, and answers with `await sign_in(...)`.
"""

import hashlib
import hmac
import re
import socket
from contextlib import AbstractContextManager
from urllib.parse import urlsplit

from starlette.requests import Request
from starlette.responses import Response

from rota.api.origins import ORIGIN
from rota.console.answers import go_to
from rota.console.site import Site
from rota.control.sessions import SESSION_LIFE
from rota.model.people import Person


def attempt(request: Request) -> AbstractContextManager[None]:
    """Refuses an origin that has failed too often. An error from within counts as a failure."""
    site = Site.of(request)
    # A proxy in front puts its visitor's address last. One who makes that up still locks out nobody of another origin.
    forwarded = ",".join(request.headers.getlist("x-forwarded-for")) if site.server.public_url else ""
    return site.sign_ins.attempt(f"{request.scope.get(ORIGIN)} {forwarded.rpartition(',')[2].strip()[:50]}")


async def sign_in(request: Request, person: Person, method: str, to: str = "/") -> Response:
    """Opens a session, and sends the browser to the page `to`. `method` is for the audit log, as in "link"."""
    secret = await Site.of(request).control.sessions.open(person, method)
    response = go_to(request, own_page(to))
    response.set_cookie(_cookie(request), secret, SESSION_LIFE, secure=is_secure(request), httponly=True)
    return response


def signed_out(request: Request) -> Response:
    response = go_to(request, "/sign-in")
    response.delete_cookie(_cookie(request), secure=is_secure(request), httponly=True)
    return response


def secret_of(request: Request) -> str:
    return request.cookies.get(_cookie(request), "")


def form_key(request: Request) -> str:
    """What a form must carry. Another site can make a browser send the cookie, but cannot work this out."""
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
