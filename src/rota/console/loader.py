"""The small page that a browser gets when it opens an address. It fetches the real page, with the session's secret."""

import hashlib
from base64 import b64encode
from pathlib import Path

from starlette.responses import HTMLResponse, Response

_SCRIPT = (Path(__file__).with_name("static") / "load.js").read_text()

_NO_SCRIPT = "<noscript>The console needs JavaScript.</noscript>"

SCRIPT_HASH = f"'sha256-{b64encode(hashlib.sha256(_SCRIPT.encode()).digest()).decode()}'"  # for the security policy


def loader(status: int = 200) -> Response:
    return HTMLResponse(f"<!doctype html><script>{_SCRIPT}</script>{_NO_SCRIPT}", status)
