"""Opens a link that holds a secret."""

from __future__ import annotations

import os
import sys
import webbrowser
from contextlib import suppress
from html import escape
from pathlib import Path

from rota.client.addresses import login_path


def open_in_browser(url: str) -> bool:
    """False where there is none to open."""
    if sys.platform != "linux":
        return webbrowser.open(url)
    if any(os.environ.get(name) for name in ("DISPLAY", "WAYLAND_DISPLAY")):
        with suppress(OSError):
            return webbrowser.open(_private_redirect(url))
    return False


def _private_redirect(url: str) -> str:
    """Every user of a Linux machine can read a browser's command line, so that names only a file."""
    path = Path(login_path()).absolute().with_name("redirect.html")
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
        file.write(f'<!doctype html><meta http-equiv="refresh" content="0;url={escape(url)}">')
    return path.as_uri()
