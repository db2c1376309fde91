"""Security checks and headers for every page.

A request must be meant for this server, and a page can load nothing from elsewhere.
"""

import hashlib
import ipaddress
import socket
from base64 import b64encode
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rota.server.http.context import ServerInfo

_SCRIPT = (Path(__file__).with_name("static") / "load.js").read_text()

_NO_SCRIPT = "<noscript>The console needs JavaScript.</noscript>"

SCRIPT_HASH = f"'sha256-{b64encode(hashlib.sha256(_SCRIPT.encode()).digest()).decode()}'"  # for the security policy


def loader(status: int = 200) -> Response:
    """Return the small page that a browser gets first. Its script fetches the real page with the session's secret."""
    return HTMLResponse(f"<!doctype html><script>{_SCRIPT}</script>{_NO_SCRIPT}", status)


_POLICY = (
    f"default-src 'none'; script-src 'self' {SCRIPT_HASH}; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "form-action 'self'; frame-ancestors 'none'; base-uri 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class Guards:
    """ASGI middleware that refuses a foreign Host or Origin, and adds the security headers."""

    def __init__(self, app: ASGIApp, server: ServerInfo) -> None:
        self._app = app
        urls = filter(None, (server.url, server.public_url))
        self._names = {"localhost", socket.gethostname().lower(), *(urlsplit(url).hostname for url in urls)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        caching = "no-cache" if scope["path"].startswith("/static/") else "no-store"

        async def guarded_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update({**_HEADERS, "Cache-Control": caching})
            await send(message)

        await (self._refusal(scope) or self._app)(scope, receive, guarded_send)

    def _refusal(self, scope: Scope) -> Response | None:
        headers = Headers(scope=scope)
        host = headers.get("host", "").lower()
        if not self._is_ours(host):
            hint = "An admin can give that address as public_url in config.toml."
            return PlainTextResponse(f"This server does not go by the name that you used. {hint}", 421)
        if scope["method"] not in ("GET", "HEAD") and headers.get("origin", "").partition("://")[2].lower() != host:
            return PlainTextResponse("Only the console's own pages may send it a form.", 403)
        return None

    def _is_ours(self, host: str) -> bool:
        """Return whether a Host header names this server.

        Any port will do, since a tunnel has its own. So will any IP address, since DNS rebinding needs a name.
        """
        with suppress(ValueError):
            name = urlsplit(f"//{host}").hostname or ""
            return name in self._names or bool(ipaddress.ip_address(name))
        return False
