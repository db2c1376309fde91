"""Authenticates every request, and ends a request in progress if its caller loses access."""

import asyncio
import logging
import time
from contextlib import suppress
from functools import partial

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rota.model.errors import BadInput, Busy, RotaError, TooLarge, Unauthenticated, Unavailable
from rota.model.names import is_id
from rota.model.people import Principal
from rota.model.requests import RunRef
from rota.model.sizes import MAX_ARCHIVE, MAX_BODY, MAX_CALLS, MAX_FILE
from rota.model.words import format_size
from rota.server.core.core import Core
from rota.server.http.context import Context, OpenContext, ServerInfo
from rota.server.http.error_pages import PAGE_HEADERS, error_page, opens_page
from rota.server.http.rate_limits import ORIGIN, CallerQuota, CallerQuotas, answering
from rota.server.http.replies import Json
from rota.server.people.sign_in.callers import Callers

log = logging.getLogger(__name__)

UNIX_PEER = "unix"  # the "host" of a client on the Unix socket, whose "port" is then its uid
ABORT = "rota.abort"  # scope key: a function that drops the connection at once
ANSWERED = "rota.answered"  # scope key: the reply is complete, so the connection may be carrying another call
# The size limits of bodies that are streamed.
_STREAMED = {"/v1/parcels/": MAX_ARCHIVE, "/v1/files/": MAX_FILE, "/v1/artifacts/": MAX_FILE, "/uploads/": MAX_FILE}
_API = ("/v1/", "/openapi.json", "/metrics", "/healthz")  # on the port, every other path is the console's


class Authentication:
    """The outermost ASGI layer. No body is read until the caller is known and within their quota."""

    def __init__(
        self, app: ASGIApp, core: Core, server: ServerInfo, console: ASGIApp | None = None, max_calls: int = MAX_CALLS
    ) -> None:
        self._app, self._core, self._server, self._console = app, core, server, console
        self._quotas = CallerQuotas(max_calls)
        self._calls = 0
        self._last_call = time.monotonic()

    def idle_for(self) -> float:
        """Return the seconds since the last request ended, or 0 while one is in progress."""
        return 0 if self._calls else time.monotonic() - self._last_call

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, origin = False, scope.get(ORIGIN, "")

        async def watched_send(message: Message) -> None:
            nonlocal started
            started = True
            await quota.deliver(message, send)
            scope[ANSWERED] = message["type"] == "http.response.body" and not message.get("more_body")

        try:
            quota = self._quotas.enter(origin)
            try:
                await quota.take_turn()
                with answering(scope):
                    await self._admit(scope, receive, watched_send, quota)
            finally:
                self._quotas.leave(origin)
        except (asyncio.CancelledError, ClientDisconnect):
            return  # the connection is closed, by a server that is stopping or by the caller
        except Exception as error:
            if not isinstance(error, RotaError):
                log.exception("%s %s failed", scope["method"], scope["path"])
            if not started:  # on a connection that was taken over, uvicorn drops this
                await error_reply(scope, error)(scope, receive, send)
            elif abort := scope.get(ABORT):
                abort()
                await asyncio.sleep(0)  # so that uvicorn sees the connection gone, and logs no unfinished answer

    async def _admit(self, scope: Scope, receive: Receive, send: Send, quota: CallerQuota) -> None:
        headers, app = Headers(scope=scope), self._app
        if self._console and not scope["path"].startswith(_API) and UNIX_PEER not in (scope["client"] or ()):
            app = self._console  # which authenticates by session cookie
        elif self._is_open(scope, headers):
            scope["rota"] = OpenContext(self._core, None)
        else:
            scope["rota"] = Context(self._core, self._server, await self._identify(scope, headers))
        if "transfer-encoding" in headers:
            raise BadInput("A request must state its Content-Length.")
        limit = next((size for start, size in _STREAMED.items() if scope["path"].startswith(start)), MAX_BODY)
        if (size := int(headers.get("content-length", 0))) > limit:
            raise TooLarge(f"The request is larger than the limit of {format_size(limit)}.")
        held = size if limit == MAX_BODY else 0  # a streamed body is never held in memory
        quota.require_capacity(held)
        quota.held += held
        self._calls += 1
        try:
            # A change is left to finish, since one that was cancelled half-way could leave things inconsistent.
            if scope["method"] == "GET" or scope["path"].startswith((*_STREAMED, "/v1/query")):
                async with self._core[Callers].revocation.while_allowed(partial(require_still_allowed, scope)):
                    await app(scope, receive, send)
            else:
                await app(scope, receive, send)
        finally:
            quota.held -= held
            self._calls -= 1
            self._last_call = time.monotonic()

    def _is_open(self, scope: Scope, headers: Headers) -> bool:
        """Return whether a request needs no authentication. On a personal server, only /healthz does not."""
        if scope["path"] == "/metrics":
            return self._server.shared and "authorization" not in headers
        return scope["path"] == "/healthz" or (self._server.shared and scope["path"] == "/openapi.json")

    async def _identify(self, scope: Scope, headers: Headers) -> Principal:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            return await self._core[Callers].by_token(token.strip())
        host, uid = scope["client"] or ("", 0)
        if host == UNIX_PEER:
            return await self._core[Callers].by_uid(uid)
        raise Unauthenticated("This address needs a token. Set ROTA_TOKEN, or run `rota login`.")


def error_reply(scope: Scope, error: Exception) -> Response:
    """Return the reply to any error: a page for a browser, and otherwise JSON.

    The details of an unexpected error go only to the log.
    """
    if not isinstance(error, RotaError):
        error = RotaError(f"The server failed with {type(error).__name__}. Its log has the details.")
    if opens_page(scope["headers"]):
        return Response(error_page(error, scope["method"] == "GET"), error.http_status, PAGE_HEADERS)
    return refusal(error)


def refusal(error: RotaError) -> Json:
    """Return the JSON reply that reports one of Rota's own errors."""
    headers = None
    if isinstance(error, Unauthenticated):
        headers = {"WWW-Authenticate": "Bearer"}
    elif isinstance(error, Busy):
        headers = {"Retry-After": "1"}
    return Json({"error": error.code, "message": str(error), **error.facts}, error.http_status, headers)


def require_still_allowed(scope: Scope) -> None:
    """Raise if the caller's access has ended, or they have lost a role or team that the call may depend on."""
    if scope.get(ANSWERED) or not isinstance(call := scope.get("rota"), Context):
        return
    before, now = call.principal, call.core[Callers].still_connected(call.principal)
    lost = (before.admin and not now.admin) or not set(before.person.teams).issubset(now.person.teams)
    if lost and not _is_about_own_run(scope, call):
        raise Unavailable("Your role or your teams changed during this call. Make it again.")


def _is_about_own_run(scope: Scope, call: Context) -> bool:
    name = scope.get("path_params", {}).get("name")
    if not (name and scope["path"].startswith(("/v1/runs/", "/runs/"))):
        return False
    if not is_id(name):
        return True  # a name leads only to the caller's own runs
    with suppress(BadInput):
        run = call.core.live.find(RunRef.parse(name).id)
        return run is not None and run.owner == call.principal.person.id
    return False
