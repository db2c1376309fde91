"""Works out where a request is going, and whether it may.

A service has two addresses. Programs use its path on the bare host name, with a token. Browsers are sent on to a host
name of its own, the only place where a cookie counts, so that no service's page can act on another with that cookie.
"""

import hmac
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import unquote

import h11

from rota.control.callers import Callers
from rota.control.services.routes import Route, Routes
from rota.model.errors import BadInput, NotAllowed, NotFound, Unauthenticated

_PARAMETER = "rota_token="
_ROTAS_OWN = ("rota_", "run_")  # how its tokens begin


class Redirect(Exception):
    def __init__(self, location: str, cookie: str = "") -> None:
        self.location, self.cookie = location, cookie


@dataclass
class Visit:
    route: Route
    headers: dict[bytes, str]
    address: str
    scheme: str
    own_host: bool
    target: str  # as the replica is to see it
    prefix: str  # what was taken off the front of that
    authorization: str = ""  # this and the cookies are the replica's own
    cookies: str = ""

    def header(self, name: bytes) -> str:
        return self.headers.get(name, "")

    @property
    def navigates(self) -> bool:
        """A browser is opening a page. Over plain HTTP it says so only by what it accepts."""
        if mode := self.header(b"sec-fetch-mode"):
            return mode == "navigate"
        return self.header(b"accept").startswith("text/html") and b"authorization" not in self.headers


class Reception:
    def __init__(self, routes: Routes, callers: Callers) -> None:
        self._routes, self._callers = routes, callers

    async def admit(self, request: h11.Request, address: str) -> Visit:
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
        if opens and _holds(in_link, route):
            kept = f"{cookie}{route.token}; Path=/; HttpOnly; SameSite=Lax{'; Secure' * secure}"
            raise Redirect(self._routes.origin(route, visit.header(b"host")) + visit.target, kept)

        scheme, _, given = visit.header(b"authorization").partition(" ")
        bearer = given.strip() if scheme.lower() == "bearer" else ""
        in_cookie = [each.removeprefix(cookie) for each in cookies if each.startswith(cookie)]
        by_cookie = _holds(in_cookie, route) and (opens or _from_itself(visit))
        if not (route.public or by_cookie or _holds([bearer, *in_link], route)):
            await self._require_owner(route, bearer)
        # A replica is somebody's own program, so it never sees a token that is good for more than itself.
        visit.authorization = "" if given.strip().startswith(_ROTAS_OWN) else visit.header(b"authorization")
        return visit

    def _locate(self, request: h11.Request, address: str) -> Visit:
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
        return Visit(route, headers, address, self._routes.address.scheme, bool(label), target, prefix)

    async def _require_owner(self, route: Route, bearer: str) -> None:
        try:
            principal = await self._callers.by_token(bearer)
        except Unauthenticated:
            raise Unauthenticated(f"This needs a valid token. {route.way_in}") from None
        if principal.person.id != route.owner and not principal.admin:
            raise NotAllowed(f"This is someone else's. {route.way_in}")


def _holds(tokens: Sequence[str], route: Route) -> bool:
    return any(hmac.compare_digest(each.encode(), route.token.encode()) for each in tokens)


def _from_itself(visit: Visit) -> bool:
    """Other services are of the same site, so SameSite does not hold their pages back."""
    own = f"{visit.scheme}://{visit.header(b'host')}"
    return visit.header(b"origin") in ("", own) and visit.header(b"sec-fetch-site") in ("", "same-origin", "none")
