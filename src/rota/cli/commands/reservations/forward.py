"""`rota forward` and `jupyter`, and `gateway` and `tunnel`, which ssh runs."""

from __future__ import annotations

import threading
from contextlib import contextmanager, suppress
from functools import partial

from rota.cli.browser import LocalPort, open_in_browser
from rota.cli.commands.reservations.exec import NAME_HELP
from rota.cli.output import note, print_json
from rota.client.addresses import Address, local_home
from rota.client.calls import run_path
from rota.client.sockets import connect
from rota.client.ssh_tunnel import GREETING, End, join, write_all
from rota.client.transport import Transport
from rota.model.errors import BadInput, Unavailable, quoted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from rota.cli.parsing import Parser
    from rota.wire.access import NotebookView

SUFFIX = ".rota"  # of a run's host name
_JUPYTER_PORT = 8888
_SLOW = 8  # seconds, after which JupyterLab is likely being installed


def forward(parser: Parser) -> None:
    parser.add_argument("name", metavar="NAME", help=NAME_HELP)
    parser.add_argument("ports", metavar="[LOCAL:]PORT", help="with no LOCAL, the same number if that is free")
    parser.json_flag()
    args, transport = parser.parse(), Transport()
    *local, port = map(_port, args.ports.split(":", 1))
    run = transport.get(run_path(args.name, "/entrance"))["id"]
    here = LocalPort(local[0] if local else None, port if _is_elsewhere(transport, run) else 0)
    url = f"http://127.0.0.1:{here.number}"
    _print(args.json, url, port=here.number)
    note(f"That leads to port {port} of run {run}, until you press Ctrl-C.")
    _serve(here, transport, run, port)


def jupyter(parser: Parser) -> None:
    parser.add_argument("name", metavar="NAME", help=NAME_HELP)
    parser.add_argument("--port", help=f"on this machine (default: {_JUPYTER_PORT}, or any that is free)")
    parser.flag("--no-browser", help="only print the URL")
    parser.json_flag()
    args, transport = parser.parse(), Transport()
    run = transport.get(run_path(args.name, "/entrance"))["id"]
    here = LocalPort(None if args.port is None else _port(args.port), _JUPYTER_PORT)
    waiting = threading.Timer(_SLOW, note, ["Starting JupyterLab. Where it is missing, the first time installs it."])
    waiting.start()
    try:
        notebook: NotebookView = transport.post(run_path(run, "/notebook"), repeatable=True)
    finally:
        waiting.cancel()
    url = f"http://127.0.0.1:{here.number}/lab?token={notebook['token']}"
    _print(args.json, url, port=here.number, token=notebook["token"])
    note("Ctrl-C closes this tunnel. JupyterLab and its kernels go on, and this command finds them again.")
    if not (args.no_browser or args.json):
        threading.Thread(target=open_in_browser, args=[url], daemon=True).start()
    _serve(here, transport, run, notebook["port"])


def gateway(parser: Parser) -> None:
    parser.add_argument("name", metavar="HOST", help=f"a run's name or id, with or without {SUFFIX}")
    name = parser.parse().name
    name = name[: -len(SUFFIX)] if name.lower().endswith(SUFFIX) else name
    with _upgraded(Transport().address, run_path(name, "/ssh")) as remote:
        join(End.of_stdio(), remote)


def tunnel(parser: Parser) -> None:
    parser.flag("--console", help="lead to its port, and not to its socket")
    args, address = parser.parse(), Address(home=local_home())
    server = connect(Address(url=Transport(address).get("/server")["url"]) if args.console else address, may_start=True)
    write_all(1, b"\n" + GREETING)  # a profile may have printed half a line
    join(End.of_stdio(), End.of_socket(server))


def _port(text: str) -> int:
    if not (text.isascii() and text.strip().isdigit() and len(text) < 8 and 0 < int(text) < 1 << 16):
        raise BadInput(f"{quoted(text)} is not a port. Those go from 1 to 65535.")
    return int(text)


def _is_elsewhere(transport: Transport, run: int) -> bool:
    """Return whether a run is on another machine.

    If it is on this one, taking the port's own number locally would keep the run from listening on it.
    """
    import socket

    names = {node.partition(".")[0] for node in transport.get(run_path(run))["nodes"]}
    return socket.gethostname().partition(".")[0] not in names


def _print(as_json: bool, url: str, **more: object) -> None:
    if as_json:
        print_json({"url": url, **more})
    else:
        print(url)


def _serve(here: LocalPort, transport: Transport, run: int, port: int) -> None:
    """Forward the local port to a port of the run, until Ctrl-C or until the run stops."""

    def check() -> None:
        with suppress(Unavailable):  # the tunnel outlasts a restart of the server
            if transport.call("GET", run_path(run), None, {}, repeatable=False)["state"] not in ("running", "paused"):
                transport.get(run_path(run, "/entrance"))  # raises an error that says why, and what to run

    here.print_ssh_hint()
    here.serve(partial(_upgraded, transport.address, run_path(run, "/port"), number=port), check)


@contextmanager
def _upgraded(address: Address, path: str, **query: object) -> Iterator[End]:
    """Open a raw connection through the server, by an HTTP upgrade."""
    connection, reader = Transport(address).upgrade(path, **query)
    with connection, reader:
        yield End.of_socket(connection, reader.read1)
