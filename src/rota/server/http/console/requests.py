"""`Routes`, which turns functions into console pages, and the `PageRequest` that each is given."""

import hashlib
import hmac
from collections.abc import Awaitable, Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from rota.model.errors import NotAllowed, RotaError, Unconfirmed
from rota.server.core.permissions import require_admin
from rota.server.http.console import sessions
from rota.server.http.console.forms import Fields
from rota.server.http.console.guards import loader
from rota.server.http.console.rendering import SESSION_HEADER, by_script, go_to, is_refresh, page
from rota.server.http.console.sessions import session_of_ticket, with_ticket
from rota.server.http.console.state import ConsoleState, Notice
from rota.server.http.context import Context
from rota.server.people.sign_in.callers import Callers
from rota.server.people.sign_in.model import ConsoleSession
from rota.server.people.sign_in.sessions import Sessions


@dataclass(frozen=True)
class PageRequest(Context):
    """A signed-in user's request for a page."""

    http: Request
    session: ConsoleSession
    form: Fields

    @cached_property
    def query(self) -> Fields:
        return Fields(self.http.query_params.multi_items())

    @cached_property
    def form_key(self) -> str:
        return sessions.form_key(self.http)

    @cached_property
    def action_key(self) -> str | None:
        """The key of a posted action. It is the same when the form is sent again, and new once the form is edited.

        The console acts once for each key until the server stops. Give it to a service that must do so for longer.
        """
        action = f"{self.session.id} {self.http.url.path} {self.form.digest()}"
        return hashlib.sha256(action.encode()).hexdigest() if self.form["action_key"] else None

    @property
    def confirmed(self) -> bool:
        """Whether the person has said yes to the question of an `Unconfirmed` error."""
        return "confirmed" in self.form

    def confirm(self, question: str, verb: str, details: str = "") -> None:
        """Ask before going on. If the person agrees, the form is sent again, and this returns.

        `details` are shown under the question, exactly as they are.
        """
        if not self.confirmed:
            raise Unconfirmed(question, verb=verb, details=details)

    @property
    def console(self) -> ConsoleState:
        return ConsoleState.of(self.http)

    @property
    def name(self) -> str:
        """The value of {name} in the page's path."""
        return str(self.http.path_params["name"])

    def page(self, template: str, /, **values: object) -> Response:
        notice = None if by_script(self.http) else self.console.notices.pop(self.session.id, None)
        return page(self.http, template, notice=notice, **values)

    def done(
        self, text: str, to: str | None = None, secret: str | None = None, warnings: Iterable[str] = ()
    ) -> Response:
        """Finish a form: redirect to `to`, or else to the form's own page, and show `text` and the warnings there."""
        reworded = [self.form.reworded(warning) for warning in warnings if warning]
        self.console.notices[self.session.id] = Notice(text, secret, reworded)
        return go_to(self.http, to or sessions.own_page(self.form["back"]))

    def unchanged(self) -> Response:
        """Finish a form in which nothing was changed."""
        return self.done("Nothing was changed.")


Page = Callable[[PageRequest], Awaitable[Response]]
OpenPage = Callable[[Request], Awaitable[Response]]


class Routes:
    """The pages of one module. With `admin`, only admins may use them."""

    def __init__(self, *, admin: bool = False) -> None:
        self._routes: list[Route] = []
        self._admin = admin

    def __iter__(self) -> Iterator[Route]:
        return iter(self._routes)

    def get(self, path: str) -> Callable[[Page], Page]:
        return lambda handler: self._add("GET", path, handler)

    def post(self, path: str, idempotent: bool = False) -> Callable[[Page], Page]:
        """Add a form's action. An `idempotent` one knows by itself whether it was done before a restart."""
        return lambda handler: self._add("POST", path, handler, idempotent)

    def put(self, path: str) -> Callable[[Page], Page]:
        """Add an upload, whose body is a file and not a form."""
        return lambda handler: self._add("PUT", path, handler)

    def download(self, path: str) -> Callable[[Page], Page]:
        """Add a file to save. A browser first asks for an address with a ticket, and then downloads from that."""

        def add(handler: Page) -> Page:
            async def endpoint(request: Request) -> Response:
                if "ticket" in request.query_params and SESSION_HEADER not in request.headers:
                    return await handler(await _authenticate(request, session_of_ticket(request)))
                if sessions.is_browser(request) and SESSION_HEADER not in request.headers:
                    return loader(401)  # with 200, "Save link as" would save the loader as the file
                page_request = await _authenticate(request)
                if SESSION_HEADER in request.headers:
                    return go_to(request, with_ticket(request, page_request.session.id))
                return await handler(page_request)

            self.open("GET", path)(endpoint)
            return handler

        return add

    def open(self, method: str, path: str) -> Callable[[OpenPage], OpenPage]:
        """Add a page that needs no sign-in."""

        def add(handler: OpenPage) -> OpenPage:
            self._routes.append(Route(path, handler, methods=[method]))
            return handler

        return add

    def _add(self, method: str, path: str, handler: Page, idempotent: bool = False) -> Page:
        async def endpoint(request: Request) -> Response:
            if _is_navigation(request):
                return loader()
            page_request = await _authenticate(request)
            if self._admin:
                require_admin(page_request.principal, "use this page")
            if not idempotent:
                _ask_if_forgotten(page_request)
            if not is_refresh(request):
                return await _handle(handler, page_request)
            async with page_request.console.refreshes.turn():
                if await request.is_disconnected():  # its page was closed while it waited
                    return Response(status_code=204)
                return await _handle(handler, page_request)

        self.open(method, path)(endpoint)
        return handler


async def _handle(handler: Page, request: PageRequest) -> Response:
    """Call a page. An action is done once for its key, and a refusal is put in the form's words."""
    try:
        if request.action_key:
            return await request.console.actions.once(request.action_key, lambda: handler(request))
        return await handler(request)
    except RotaError as error:
        raise request.form.refusal(error) from None


def _ask_if_forgotten(request: PageRequest) -> None:
    """Ask before repeating an action whose answer was lost, if the server has restarted since."""
    key, since = request.action_key, request.form.count("ms_since_lost_try")
    if key and since and request.console.actions.may_be_forgotten(key, since / 1000):
        question = "The server has restarted since you first sent this, and may have done it already. Do it again?"
        raise Unconfirmed(question, verb="Do it again", repeats=True)


def _is_navigation(request: Request) -> bool:
    """Return whether a browser is opening an address itself, which it does without the session's header."""
    opens = request.method == "GET" and request.headers.get("accept", "").startswith("text/html")
    return opens and sessions.is_browser(request) and SESSION_HEADER not in request.headers


async def _authenticate(request: Request, session_id: str | None = None) -> PageRequest:
    console, form = ConsoleState.of(request), Fields()
    session_id = session_id or console.core[Sessions].id_of(sessions.secret_of(request))
    principal, session = await console.core[Sessions].resume(session_id, sessions.holder(request))
    if request.method == "POST":
        form = await Fields.posted(request)
        if not hmac.compare_digest(form["form_key"].encode(), sessions.form_key(request).encode()):
            raise NotAllowed("This page is from an earlier sign-in. Reload it, and send the form again.")
    page_request = PageRequest(
        console.core, console.server, console.core[Callers].current(principal), request, session, form
    )
    request.state.page_request = page_request
    request.scope["rota"] = page_request  # so that `Authentication` ends a download when its caller's access ends
    return page_request
