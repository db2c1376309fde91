"""Finds a request's route, and checks that its sender may use it.

A service has two addresses. Programs use its path on the bare host name, with a token. Browsers are sent on to a host
name of its own, the only place where a cookie counts, so that no service's page can act on another with that cookie. A
browser sends the cookie to every port of that host, so it is signed for the one uid or address that it was given to.
"""

import hmac
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import unquote

import h11

from rota.model.errors import BadInput, NotAllowed, NotFound, Unauthenticated
from rota.model.people import Principal
from rota.server.features.services.addresses import Addresses, Pass, Route, sign, verified
from rota.server.features.services.model import RUN_LABEL
from rota.server.http.error_pages import opens_page
from rota.server.people.sign_in.callers import Callers

_PARAMETER = "rota_token="
_ROTAS_OWN = ("rota_", "run_")  # the prefixes of Rota's tokens


class Redirect(Exception):
    """Raised to answer a request with a redirect, which may set a cookie."""

    def __init__(self, location: str, cookie: str = "") -> None:
        self.location, self.cookie = location, cookie


@dataclass
class ProxyRequest:
    """A request whose route has been found."""

    route: Route
    headers: dict[bytes, str]
    address: str
    scheme: str
    own_host: bool
    target: str  # as the replica is to see it
    prefix: str  # what was stripped from the front of the target
    authorization: str = ""  # this and the cookies are passed on to the replica
    cookies: str = ""
    principal: Principal | None = None  # None for a client who needs no credential, or has the route's own token

    def header(self, name: bytes) -> str:
        return self.headers.get(name, "")


class Authorizer:
    def __init__(self, routes: Addresses, callers: Callers) -> None:
        self._routes, self._callers = routes, callers

    async def admit(self, head: h11.Request, address: str, origin: int | str) -> ProxyRequest:
        """Route and authenticate a request. `origin` is the connection's uid on this machine, or else its address."""
        request = self._locate(head, address)
        route, opens = request.route, opens_page(head.headers) and head.method == b"GET"
        if opens and not request.own_host:
            raise Redirect(self._routes.origin(route, request.header(b"host")) + request.target)

        secure = request.scheme == "https"
        cookie = "__Host-rota-service=" if secure else "rota-service="
        cookies = [each.strip() for each in request.header(b"cookie").split(";")] if request.own_host else []
        request.cookies = "; ".join(each for each in cookies if not each.startswith(cookie))

        path, _, query = request.target.partition("?")
        in_link = [unquote(each.removeprefix(_PARAMETER)) for each in query.split("&") if each.startswith(_PARAMETER)]
        if in_link:
            rest = "&".join(each for each in query.split("&") if not each.startswith(_PARAMETER))
            request.target = f"{path}?{rest}" if rest else path
        # A proxy in front puts its client's address last.
        holder = f"{origin} {request.header(b'x-forwarded-for').rpartition(',')[2].strip()[:50]}"
        if opens and (given_pass := Pass() if _has_route_token(in_link, route) else _first_pass(in_link, route, None)):
            value = sign(given_pass._replace(expires_at=None, holder=holder), route.token)
            kept = f"{cookie}{value}; Path=/; HttpOnly; SameSite=Lax{'; Secure' if secure else ''}"
            raise Redirect(self._routes.origin(route, request.header(b"host")) + request.target, kept)

        scheme, _, given = request.header(b"authorization").partition(" ")
        bearer = given.strip() if scheme.lower() == "bearer" else ""
        if not (route.public or _has_route_token([bearer, *in_link], route)):
            in_cookie = [each.removeprefix(cookie) for each in cookies if each.startswith(cookie)]
            shown = _first_pass(in_cookie, route, holder) if opens or _is_same_origin(request) else None
            request.principal = await self._identify(route, shown, bearer)
        self.require_still_allowed(request)
        # A replica is somebody's own program, so it never sees a token that is good for more than itself.
        request.authorization = "" if given.strip().startswith(_ROTAS_OWN) else request.header(b"authorization")
        return request

    def require_still_allowed(self, request: ProxyRequest) -> None:
        """Raise if what let a client in has ended: their own access, the route's token, or its being public."""
        route = self._routes.named(request.route.label)
        if not route:
            raise NotFound("No service is at this address any more.")
        if not self._callers.is_active(route.owner):
            raise NotFound("The owner of this address may no longer use the server.")
        if route.public:
            return
        if request.principal:
            principal = self._callers.still_connected(request.principal)
            if principal.person.id != route.owner and not principal.admin:
                raise NotAllowed(f"This is someone else's. {route.hint}")
        if request.route.public or route.token != request.route.token:
            raise Unauthenticated(f"This needs a valid token. {route.hint}")

    def _locate(self, head: h11.Request, address: str) -> ProxyRequest:
        headers: dict[bytes, str] = {}
        for name, value in head.headers:
            earlier = f"{headers[name]}{'; ' if name == b'cookie' else ', '}" if name in headers else ""
            headers[name] = earlier + value.decode("latin-1")
        if b"host" not in headers or not (target := head.target.decode("latin-1")).startswith("/"):
            raise BadInput("A request needs a Host header, and a path that starts with /.")
        if label := self._routes.label_in(headers[b"host"]):
            route = self._routes.named(label)
        else:
            route = self._routes.at(target.partition("?")[0])
        if not route and label and RUN_LABEL.fullmatch(label):
            raise NotFound("This notebook has stopped. Start it in the console, and open it again from there.")
        if not route:
            raise NotFound("No service is at this address. `rota service list` gives their URLs.")
        prefix = route.path if route.strips_path and not label else ""
        target = "/" + target.removeprefix(prefix).removeprefix("/")
        return ProxyRequest(route, headers, address, self._routes.address.scheme, bool(label), target, prefix)

    async def _identify(self, route: Route, shown: Pass | None, bearer: str) -> Principal | None:
        try:
            if not shown:
                return await self._callers.by_token(bearer)
            if shown.person is None:
                return None
            return self._callers.recalled(shown.person, shown.token, shown.session)
        except Unauthenticated:
            raise Unauthenticated(f"This needs a valid token. {route.hint}") from None


def _first_pass(texts: Sequence[str], route: Route, holder: str | None) -> Pass | None:
    return next(filter(None, (verified(text, route.token, holder) for text in texts[:8])), None)


def _has_route_token(tokens: Sequence[str], route: Route) -> bool:
    return any(hmac.compare_digest(each.encode(), route.token.encode()) for each in tokens)


def _is_same_origin(request: ProxyRequest) -> bool:
    """Return whether no other origin's page sent the request. Other services are same-site, so SameSite is no help."""
    own = f"{request.scheme}://{request.header(b'host')}"
    return request.header(b"origin") in ("", own) and request.header(b"sec-fetch-site") in ("", "same-origin", "none")
