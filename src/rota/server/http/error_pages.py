"""Shows an error as a plain page, where a browser meets it outside the console: at the API, or at the proxy."""

import re
from collections.abc import Iterable
from html import escape
from http import HTTPStatus

from rota.model.errors import RotaError

PAGE_HEADERS = {
    "content-type": "text/html; charset=utf-8",
    "content-security-policy": "default-src 'none'; style-src 'unsafe-inline'; frame-ancestors 'self'",
}

_PASSING = (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.BAD_GATEWAY, HTTPStatus.SERVICE_UNAVAILABLE)
_RELOAD_AFTER = 3
_TITLES = {
    401: "Not signed in",
    403: "Not allowed",
    404: "Not found",
    429: "Too many requests",
    502: "No answer",
    503: "Not ready",
}
# The page has its own style, since it is served under host names that have none of the console's files.
_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
{reload}
<title>{title} · Rota</title>
<style>
:root {{ color-scheme: light dark; font: 1rem/1.5 system-ui, sans-serif; }}
main {{ max-width: 34rem; margin: 20vh auto 0; padding: 0 1rem; }}
p {{ white-space: pre-line; overflow-wrap: anywhere; }}
</style>
<main><h1>{title}</h1><p>{message}</p>{note}</main>
</html>
"""


def opens_page(raw_headers: Iterable[tuple[bytes, bytes]]) -> bool:
    """Return whether a browser is opening a page. Over plain HTTP only its Accept header shows that."""
    headers = dict(raw_headers)
    if mode := headers.get(b"sec-fetch-mode"):
        return mode == b"navigate"
    return headers.get(b"accept", b"").startswith(b"text/html") and b"authorization" not in headers


def error_page(error: RotaError, may_reload: bool) -> bytes:
    """Return a page that tells of an error. With `may_reload`, one about an error that may pass reloads itself."""
    reloads = may_reload and error.http_status in _PASSING
    return _PAGE.format(
        title=_TITLES.get(error.http_status, "That did not work"),
        message=re.sub("`([^`\n]+)`", r"<code>\1</code>", escape(str(error))),
        reload=f'<meta http-equiv="refresh" content="{_RELOAD_AFTER}">' if reloads else "",
        note="<p>This page tries again by itself.</p>" if reloads else "",
    ).encode(errors="replace")
