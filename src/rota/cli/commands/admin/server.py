"""`rota server start`, `stop`, `restart`, `status` and `run`, and `rota personal`."""

from __future__ import annotations

import os
import sys
from contextlib import suppress

from rota.cli.output import note, one_line, print_fields, print_json
from rota.client import sockets
from rota.client.addresses import SHARED_HOME, Address, find, in_job_of, local_home, personal_home
from rota.client.transport import Interrupted, Transport
from rota.model.errors import BadInput, NotAllowed, Refused, RotaError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rota.cli.parsing import Parser
    from rota.wire.server import ServerView

_STOP_TIMEOUT = 30


def server_start(parser: Parser) -> None:
    parser.json_flag()
    args, address = parser.parse(), Address(home=local_home())
    _refuse_inside_job(address)
    if not _is_running(address):
        _require_root(str(address), "start")
        _start(str(address))
    _report(address, args.json)


def server_restart(parser: Parser) -> None:
    """Restart the server. Every check comes before the stop, so a refusal leaves it running."""
    as_json = parser.parse_json_flag()
    if url := find().url:
        raise Refused(f"You are logged in to {url}. Run `rota server restart` on that server's machine.")
    address = Address(home=local_home())
    _refuse_inside_job(address)
    _require_root(str(address), "restart")
    if _is_running(address):
        _require_valid_config(str(address))
        _stop(Transport(address, may_start=False))
    _start(str(address))
    _report(address, as_json)


def _require_valid_config(home: str) -> None:
    import subprocess

    command = [sys.executable, "-P", "-m", "rota.server.config", os.path.join(home, "config.toml")]
    if (check := subprocess.run(command, capture_output=True, text=True, check=False)).returncode:
        raise BadInput(f"{check.stderr.strip()}\nThe server was left running.")


def _refuse_inside_job(address: Address) -> None:
    if in_job_of(address):
        raise Refused("A server that a job started would end with that job. Start it from a login.")


def _require_root(home: str, verb: str) -> None:
    if os.geteuid() != 0 and os.path.exists(home) and os.stat(home).st_uid == 0:
        raise NotAllowed(f"The server in {home} is root's. Run `sudo rota server {verb}`.")


def _report(address: Address, as_json: bool) -> None:
    status: ServerView = Transport(address, may_start=False).get("/server")
    if as_json:
        print_json({"running": True, **status})
    note(f"The server is running, as process {status['pid']}.")
    if status["config_changed"]:
        note("Its config.toml has changed since it started. Run `rota server restart`; running work goes on.")


def _is_running(address: Address) -> bool:
    with suppress(sockets.NoServer), sockets.connect(address, may_start=False):
        return True
    return False


def _start(home: str) -> None:
    from rota.install import releases, service

    if home == SHARED_HOME and releases.Release.current():
        service.start(service.find())  # the installed release, and under systemd where that runs
    else:
        sockets.start(home)


def server_stop(parser: Parser) -> None:
    parser.parse()
    try:
        _stop(Transport(may_start=False))
    except sockets.NoServer as error:
        note(one_line(error))
    else:
        note("The server has stopped. Running work goes on.")


def _stop(transport: Transport) -> None:
    pid = transport.get("/server")["pid"]
    with suppress(Interrupted):
        transport.post("/server/stop")
    if not transport.address.home:
        return
    from rota.client.server_process import ends_within  # it needs Linux

    if not ends_within(pid, _STOP_TIMEOUT):
        raise RotaError(f"The server, process {pid}, has not stopped after {_STOP_TIMEOUT} seconds.")


def server_status(parser: Parser) -> int:
    parser.json_flag()
    args, transport = parser.parse(), Transport(may_start=False)
    try:
        status: ServerView = transport.get("/server")
    except sockets.NoServer as error:
        if args.json:
            print_json({"running": False, "pid": None, "url": None, "home": transport.address.home})
        note(one_line(error))
        return 1
    if args.json:
        print_json({"running": True, **status})
        return 0
    print_fields(
        {
            "Server": f"{'shared' if status['shared'] else 'personal'}, version {status['version']}",
            "Process": status["pid"],
            "Folder": status["home"],
            "URL": status["url"],
            "You": f"{status['user']}{' (admin)' if status['admin'] else ''}",
            "Live runs": status["live_runs"],
        }
    )
    return 0


def personal(parser: Parser) -> None:
    from rota.cli.main import main

    parser.add_argument("command", metavar="COMMAND", nargs="...", help="any command of Rota's, such as `ls --all`")
    if not parser.parse().command:
        parser.error("name a command, as in `rota personal ls`")
    os.environ.pop("ROTA_URL", None)
    os.environ["ROTA_HOME"] = personal_home()
    sys.argv[1:] = parser.arguments
    main()


def server_run(parser: Parser) -> None:
    parser.parse()
    home = str(Address(home=local_home()))
    from rota.client.server_process import server_command

    command = server_command(home)
    os.execv(command[0], command)
