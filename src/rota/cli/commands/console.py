"""`rota console` and `rota demo`."""

from __future__ import annotations

import os
import sys
from contextlib import contextmanager
from urllib.parse import urlsplit

from rota.cli.browser import LocalPort, open_in_browser
from rota.cli.output import note, print_json
from rota.client.ssh_tunnel import End, SshTunnel
from rota.client.transport import Transport
from rota.model.errors import RotaError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from rota.cli.parsing import Parser
    from rota.client.addresses import Address
    from rota.wire.people import LinkView


def console(parser: Parser) -> None:
    parser.flag("--no-browser", help="only print the link")
    parser.json_flag()
    args, transport = parser.parse(), Transport()
    link: LinkView = transport.post("/console/links")
    address, url = transport.address, link["url"]

    def show(url: str) -> None:
        if args.json:
            print_json(link | {"url": url})
        else:
            present(url, browser=not args.no_browser)

    if address.over_ssh and url.startswith("http:"):
        _forward_over_ssh(address, url, show)
    elif address.url and not address.over_ssh:  # the server may not know the name by which it is reached from here
        show(address.url + url[url.rindex("/") :])
    else:
        show(url)


def demo(parser: Parser) -> None:
    parser.flag("--no-browser", help="only print the link")
    parser.parse()
    if sys.platform != "linux":
        raise RotaError("The demo starts a server, and Rota's server runs only on Linux.")
    os.execv(sys.executable, [sys.executable, "-P", "-m", "rota.server.demo", *parser.arguments])


def present(url: str, browser: bool) -> None:
    """Print a sign-in link, and open it in the browser or say how to reach it from another machine."""
    print(url, flush=True)
    note("This link signs you in once, within five minutes.")
    parts = urlsplit(url)
    if not (browser and open_in_browser(url)) and parts.scheme == "http" and "SSH_CONNECTION" in os.environ:
        forward = f"{parts.port}:{parts.netloc} {os.environ['SSH_CONNECTION'].split()[-2]}"
        note(f"To open it on your own machine, first run this there: ssh -N -L {forward}")


def _forward_over_ssh(address: Address, url: str, show: Callable[[str], None]) -> None:
    """Forward a local port to the console until Ctrl-C, since the console listens on the server's loopback."""

    @contextmanager
    def connect() -> Iterator[End]:
        with SshTunnel(str(address)).connect("--console") as connection:
            yield End.of_socket(connection)

    parts = urlsplit(url)
    here = LocalPort(None, parts.port or 0)
    show(parts._replace(netloc=f"127.0.0.1:{here.number}").geturl())
    note("It is carried over ssh until you press Ctrl-C.")
    here.serve(connect, lambda: None)
