"""`rota console` and `rota demo`."""

from __future__ import annotations

import os
import sys
from contextlib import suppress

from rota.cli.display import note, print_json
from rota.client.addresses import login_path
from rota.client.transport import Transport

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rota.cli.parsing import Parser


def console(parser: Parser) -> None:
    parser.flag("--no-browser", help="only print the link")
    parser.json_flag()
    args, transport = parser.parse(), Transport()
    link = transport.post("/console/links")
    if transport.address.url:  # the server may not know the name by which it is reached from here
        link["url"] = transport.address.url + link["url"][link["url"].rindex("/") :]
    if args.json:
        print_json(link)
    else:
        _present(link["url"], browser=not args.no_browser)


def _present(url: str, browser: bool) -> None:
    from urllib.parse import urlsplit

    print(url, flush=True)
    note("This link signs you in once, within five minutes.")
    parts = urlsplit(url)
    if not (browser and _open(url)) and parts.scheme == "http" and "SSH_CONNECTION" in os.environ:
        forward = f"{parts.port}:{parts.netloc} {os.environ['SSH_CONNECTION'].split()[-2]}"
        note(f"To open it on your own machine, first run this there: ssh -N -L {forward}")


def _open(url: str) -> bool:
    import webbrowser

    if sys.platform != "linux":
        return webbrowser.open(url)
    if any(os.environ.get(name) for name in ("DISPLAY", "WAYLAND_DISPLAY")):
        with suppress(OSError):
            return webbrowser.open(_private_redirect(url))
    return False


def _private_redirect(url: str) -> str:
    """Every user of a Linux machine can read a browser's command line, so that names only a file."""
    from html import escape
    from pathlib import Path

    path = Path(login_path()).absolute().with_name("console.html")
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
        file.write(f'<!doctype html><meta http-equiv="refresh" content="0;url={escape(url)}">')
    return path.as_uri()
