"""The proxy's routing table, with a route for each service and for each opened port of a single run.

Also here are signed passes, which let a browser into one route without giving it the route's token.
"""

import hmac
import json
import secrets
import time
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import quote

from pydantic import TypeAdapter

from rota.model.errors import Refused, RotaError
from rota.model.people import Principal
from rota.model.runs import Run
from rota.server.attempts.exec_endpoint import ExecEndpoints
from rota.server.core.live import LiveRuns
from rota.server.core.store.collection import Collection
from rota.server.core.store.store import Store
from rota.server.core.store.vault import Vault
from rota.server.features.services.endpoints import Endpoint, Endpoints
from rota.server.features.services.model import OpenedPort

_PREFIX = "rota_pass_"
_LINK_LIFE = 300
_MAX_ROUTES_PER_RUN = 16


class Pass(NamedTuple):
    """A signed claim of access to one route. With no person, it stands for the route's own token."""

    person: int | None = None
    token: str | None = None  # the token and the session that the person had, with which the pass ends
    session: str | None = None
    expires_at: float | None = None  # set for a pass in a link
    holder: str | None = None  # set for a pass in a cookie: the only uid or address that may use it


_PASS = TypeAdapter(Pass)


def sign(value: Pass, key: str) -> str:
    """Return a pass as text, signed with `key`."""
    claim = urlsafe_b64encode(json.dumps(value).encode()).decode().rstrip("=")
    return f"{_PREFIX}{claim}.{_signature(claim, key)}"


def verified(text: str, key: str, holder: str | None) -> Pass | None:
    """Return the pass in `text`, if `key` signed it for that holder and it has not expired."""
    claim, _, signature = text.removeprefix(_PREFIX).partition(".")
    if not hmac.compare_digest(signature.encode(), _signature(claim, key).encode()):
        return None
    try:
        value = _PASS.validate_json(urlsafe_b64decode(f"{claim}=="))
    except ValueError:  # whoever has a service's token can sign anything
        return None
    return value if value.holder == holder and (value.expires_at is None or value.expires_at > time.time()) else None


def _signature(claim: str, key: str) -> str:
    return hmac.new(key.encode(), claim.encode(), "sha256").hexdigest()


class Address(NamedTuple):
    """The proxy's address, as clients see it."""

    scheme: str = "http"
    domain: str = "localhost"
    port: int | None = None


@dataclass(frozen=True, slots=True)
class Route:
    """One destination of the proxy: a service, or a port of a run."""

    label: str  # the first part of its own host name
    owner: int
    token: str
    endpoints: Endpoints
    hint: str  # tells someone who is refused how to get access
    path: str = ""  # on the bare host name; empty if it has none
    strips_path: bool = True
    public: bool = False
    unanswered: str = "No replica answered. `rota service list` says how they are."


class Addresses:
    """The routes, found by host name or by path."""

    def __init__(self, store: Store, vault: Vault, live: LiveRuns, exec_endpoints: ExecEndpoints) -> None:
        self._opened: Collection[str, OpenedPort] = Collection(store, OpenedPort)
        self._journal, self._vault, self._live, self._exec_endpoints = store.journal, vault, live, exec_endpoints
        self.address = Address()
        self._by_label: dict[str, Route] = {}
        self._by_path: dict[str, Route] = {}
        self._of_runs: dict[int, dict[tuple[int | str, str], Route]] = {}
        self.on_change: list[Callable[[], None]] = []
        live.observe(self._on_change)

    def __bool__(self) -> bool:
        """Return whether there is any route, whose clients may go on calling while the server is down."""
        return bool(self._by_label)

    def restore(self) -> None:
        """Route the ports that the last server had opened, so that their open pages go on working."""
        for opened in list(self._opened.values()):
            run = self._live.get(opened.attempt.run)
            if run and run.attempt and run.attempt.id == opened.attempt:
                with suppress(RotaError):  # the key that sealed its tokens is lost
                    self._route_to(run, opened)
            if opened.label not in self._by_label:
                self._opened.discard(opened.label)

    def named(self, label: str) -> Route | None:
        return self._by_label.get(label)

    def at(self, path: str) -> Route | None:
        """Return the route whose path contains `path`. There is at most one, since services' paths never nest."""
        path = path[:256]
        while path and path not in self._by_path:
            path = path.rpartition("/")[0]
        return self._by_path.get(path)

    def label_in(self, host: str) -> str | None:
        """Return the label in a Host header, or None if it is not a subdomain of the proxy's."""
        name, ending = host.lower().partition(":")[0], f".{self.address.domain}"
        return name.removesuffix(ending) if name.endswith(ending) else None

    def origin(self, route: Route | None = None, host: str = "") -> str:
        """Return a route's own origin, or with no route that of the bare host name.

        It keeps the port in the client's `host`, since the client may come through a tunnel.
        """
        scheme, domain, port = self.address
        typed = host.rpartition(":")[2]
        port = int(typed) if typed.isascii() and typed.isdigit() and len(typed) < 6 else port
        return f"{scheme}://{f'{route.label}.' if route else ''}{domain}{f':{port}' if port else ''}"

    def link(self, route: Route, path: str = "", principal: Principal | None = None) -> str:
        """Return a link that signs a browser in to that route alone, and opens it.

        With a `principal` it works for five minutes, and what it opens ends with their access.
        """
        key = route.token
        if principal:
            key = sign(Pass(principal.person.id, principal.token, principal.session, time.time() + _LINK_LIFE), key)
        path = path or ("/" if route.strips_path else f"{route.path}/")
        url = self.origin(route) + quote(path)
        return url if route.public else f"{url}?rota_token={key}"

    def put(self, route: Route) -> Route:
        self.remove(route.label)
        self._by_label[route.label] = route
        if route.path:
            self._by_path[route.path] = route
        self._changed()
        return route

    def remove(self, label: str) -> None:
        if (route := self._by_label.pop(label, None)) and self._by_path.get(route.path) is route:
            del self._by_path[route.path]
        if route:
            self._changed()

    async def link_to_run(
        self, run: Run, target: int | str, token: str = "", path: str = "/", principal: Principal | None = None
    ) -> str:
        """Return a link to a port or socket of a run that the caller may enter, such as a notebook's.

        `token` is the bearer token that the program there requires. Its host name lasts until the attempt ends.
        """
        if not (attempt := self._live[run.id].attempt):
            raise Refused(f"Run {run.label} is no longer running.")
        routes = self._of_runs.setdefault(run.id, {})
        if (target, token) not in routes:
            if len(routes) >= _MAX_ROUTES_PER_RUN:
                self._close(routes.pop(next(iter(routes))))
            # Nobody can guess the host name, so nobody can lure the browser to it on a port of their own.
            label = f"run-{run.id}-{secrets.randbits(96)}"
            sealed = self._vault.seal(_sealed_as(label), f"{new_token()} {token}".encode())
            self._route_to(run, self._opened.put(OpenedPort(label, attempt.id, target, sealed)))
        link = self.link(routes[target, token], path, principal)
        await self._journal.commit_if_possible()
        return link

    def _route_to(self, run: Run, opened: OpenedPort) -> None:
        route_token, _, token = self._vault.open(_sealed_as(opened.label), opened.sealed).decode().partition(" ")
        endpoints = Endpoints(lambda: f"Run {run.label} is not running.")
        endpoints.offer(Endpoint(self._live, self._exec_endpoints, run.id, opened.target, token))
        hint = "Open it again from the console."
        unanswered = f"Run {run.label} does not answer here. {hint}"
        route = Route(opened.label, run.owner, route_token, endpoints, hint, unanswered=unanswered)
        self._of_runs.setdefault(run.id, {})[opened.target, token] = self.put(route)

    def _close(self, route: Route) -> None:
        self._opened.discard(route.label)
        self.remove(route.label)

    def _changed(self) -> None:
        for notify in self.on_change:
            notify()

    def _on_change(self, _: Run | None, run: Run) -> None:
        if run.id in self._of_runs and not run.attempt:
            for route in self._of_runs.pop(run.id).values():
                self._close(route)


def _sealed_as(label: str) -> str:
    return f"tokens of {label}"


def new_token() -> str:
    return f"rota_service_{secrets.token_urlsafe(32)}"
