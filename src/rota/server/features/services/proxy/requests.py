"""Works out where a request is going, and whether it may.

A service has two addresses. Programs use its path on the bare host name, with a token. Browsers are sent on to a host
name of its own, the only place where a cookie counts, so that no service's page can act on another with that cookie.
A browser sends the cookie to every port of that host, so it is signed for the one uid or address that it was given to.
"""

import hmac
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import unquote

import h11

from rota.model.errors import BadInput, NotAllowed, NotFound, Unauthenticated
from rota.model.people import Principal
from rota.server.features.services.addresses import Addresses, Pass, Route, sign, verified
from rota.server.people.sign_in.callers import Callers

_PARAMETER = "rota_token="
_ROTAS_OWN = ("rota_", "run_")  # how its tokens begin


class Redirect(Exception):
    def __init__(self, location: str, cookie: str = "") -> None:
        self.location, self.cookie = location, cookie


@dataclass
class ProxyRequest:
    route: Route
    headers: dict[bytes, str]
    address: str
    scheme: str
    own_host: bool
    target: str  # as the replica is to see it
    prefix: str  # what was taken off the front of that
    authorization: str = ""  # this and the cookies are the replica's own
    cookies: str = ""
    principal: Principal | None = None  # None for a visitor who needs no credential, or has the route's own token

    def header(self, name: bytes) -> str:
        return self.headers.get(name, "")

    @property
    def navigates(self) -> bool:
        """A browser is opening a page. Over plain HTTP it says so only by what it accepts."""
        if mode := self.header(b"sec-fetch-mode"):
            return mode == "navigate"
        return self.header(b"accept").startswith("text/html") and b"authorization" not in self.headers


class Reception:
    def __init__(self, routes: Addresses, callers: Callers) -> None:
        self._routes, self._callers = routes, callers

    async def admit(self, request: h11.Request, address: str, origin: int | str) -> ProxyRequest:
        """`origin` is the connection's uid on this machine, or else its address."""
        visit = self._locate(request, address)
        route, opens = visit.route, visit.navigates and request.method == b"GET"
        if opens and not visit.own_host:
            raise Redirect(self._routes.origin(route, visit.header(b"host")) + visit.target)

        secure = visit.scheme == "https"
        cookie = "__Host-rota-service=" if secure else "rota-service="
        cookies = [each.strip() for each in visit.header(b"cookie").split(";")] if visit.own_host else []
        visit.cookies = "; ".join(each for each in cookies if not each.startswith(cookie))

        path, _, query = visit.target.partition("?")
        in_link = [unquote(each.removeprefix(_PARAMETER)) for each in query.split("&") if each.startswith(_PARAMETER)]
        if in_link:
            rest = "&".join(each for each in query.split("&") if not each.startswith(_PARAMETER))
            visit.target = f"{path}?{rest}" if rest else path
        # A proxy in front puts its visitor's address last.
        holder = f"{origin} {visit.header(b'x-forwarded-for').rpartition(',')[2].strip()[:50]}"
        if opens and (given_pass := Pass() if _holds(in_link, route) else _first_pass(in_link, route, None)):
            value = sign(given_pass._replace(expires_at=None, holder=holder), route.token)
            kept = f"{cookie}{value}; Path=/; HttpOnly; SameSite=Lax{'; Secure' * secure}"
            raise Redirect(self._routes.origin(route, visit.header(b"host")) + visit.target, kept)

        scheme, _, given = visit.header(b"authorization").partition(" ")
        bearer = given.strip() if scheme.lower() == "bearer" else ""
        if not (route.public or _holds([bearer, *in_link], route)):
            in_cookie = [each.removeprefix(cookie) for each in cookies if each.startswith(cookie)]
            shown = _first_pass(in_cookie, route, holder) if opens or _from_itself(visit) else None
            visit.principal = await self._identify(route, shown, bearer)
        self.require_still_allowed(visit)
        # A replica is somebody's own program, so it never sees a token that is good for more than itself.
        visit.authorization = "" if given.strip().startswith(_ROTAS_OWN) else visit.header(b"authorization")
        return visit

    def require_still_allowed(self, visit: ProxyRequest) -> None:
        """Raise if what let a visitor in has ended: their own access, the route's token, or its being public."""
        route = self._routes.named(visit.route.label)
        if not route:
            raise NotFound("No service is at this address any more.")
        if not self._callers.is_active(route.owner):
            raise NotFound("The owner of this address may no longer use the server.")
        if route.public:
            return
        if visit.principal:
            principal = self._callers.still_connected(visit.principal)
            if principal.person.id != route.owner and not principal.admin:
                raise NotAllowed(f"This is someone else's. {route.way_in}")
        if visit.route.public or route.token != visit.route.token:
            raise Unauthenticated(f"This needs a valid token. {route.way_in}")

    def _locate(self, request: h11.Request, address: str) -> ProxyRequest:
        headers: dict[bytes, str] = {}
        for name, value in request.headers:
            earlier = f"{headers[name]}{'; ' if name == b'cookie' else ', '}" if name in headers else ""
            headers[name] = earlier + value.decode("latin-1")
        if b"host" not in headers or not (target := request.target.decode("latin-1")).startswith("/"):
            raise BadInput("A request needs a Host header, and a path that starts with /.")
        if label := self._routes.label_in(headers[b"host"]):
            route = self._routes.named(label)
        else:
            route = self._routes.at(target.partition("?")[0])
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
            raise Unauthenticated(f"This needs a valid token. {route.way_in}") from None


def _first_pass(texts: Sequence[str], route: Route, holder: str | None) -> Pass | None:
    return next(filter(None, (verified(text, route.token, holder) for text in texts[:8])), None)


def _holds(tokens: Sequence[str], route: Route) -> bool:
    return any(hmac.compare_digest(each.encode(), route.token.encode()) for each in tokens)


def _from_itself(visit: ProxyRequest) -> bool:
    """Other services are of the same site, so SameSite does not hold their pages back."""
    own = f"{visit.scheme}://{visit.header(b'host')}"
    return visit.header(b"origin") in ("", own) and visit.header(b"sec-fetch-site") in ("", "same-origin", "none")
