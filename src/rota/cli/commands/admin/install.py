"""`rota server install`, `upgrade` and `uninstall`."""

import argparse
import os
import sys

from rota.cli.output import note
from rota.cli.parsing import Parser
from rota.cli.prompts import can_ask
from rota.client.addresses import local_home
from rota.model.errors import NotAllowed, Refused


def server_install(parser: Parser) -> None:
    _source_options(parser)
    parser.add_argument("--group", action="append", default=[], help="let in the members of this Unix group")
    parser.add_argument("--listen", metavar="HOST:PORT", help="for the console and API (default: 127.0.0.1:8470)")
    parser.add_argument(
        "--fairshare",
        action=argparse.BooleanOptionalAction,
        help="put those who have used least first in the queue (default: ask on a terminal, else arrival order)",
    )
    args = _parse_as_root(parser)
    from rota.install import lifecycle, origins, pythons, settings

    lifecycle.require_absent()
    python, origin = pythons.choose(args.python), origins.find(args.origin)
    server = settings.wanted(args.group, args.listen)
    caller = os.environ.get("SUDO_USER", "root")
    admin = None if caller in ("", "root") else caller
    fairshare = _offer_fairshare() if args.fairshare is None else args.fairshare
    lifecycle.install(lifecycle.InstallPlan(python, origin, server, admin, fairshare), note)
    admins = f"{admin} and root are admins" if admin else "root is its admin"
    note(f"{admins}. `rota user add NAME` lets someone in.")
    if not fairshare and args.fairshare is None:
        note("To put those who have used least first in the queue, run `rota pool set local order=fairshare`.")


def server_upgrade(parser: Parser) -> None:
    _source_options(parser)
    args = _parse_as_root(parser)
    from rota.install import lifecycle, origins, pythons

    python = lifecycle.require_installed().python
    python = python.resolve() if python.exists() and not args.python else pythons.choose(args.python)
    lifecycle.upgrade(python, origins.find(args.origin), note)


def server_uninstall(parser: Parser) -> None:
    parser.flag("--force", help="cancel every run that has not ended")
    args = _parse_as_root(parser)
    from rota.install import lifecycle

    lifecycle.require_installed()
    lifecycle.uninstall(args.force, note)


def _source_options(parser: Parser) -> None:
    parser.add_argument(
        "--from", dest="origin", help="a checkout, a wheel or a git URL (default: where this Rota came from)"
    )
    parser.add_argument("--python", metavar="PATH", help="one that every user can run (default: the system's)")


def _parse_as_root(parser: Parser) -> argparse.Namespace:
    """Parse the command line, and refuse unless this is root on Linux, outside a job.

    Callers import `rota.install` only after this, since it needs Linux.
    """
    args = parser.parse()
    local_home()
    if os.geteuid() != 0:
        raise NotAllowed(f"This needs root. Run `sudo {sys.argv[0]} {parser.prog.removeprefix('rota ')}`.")
    if "ROTA_RUN_ID" in os.environ:
        raise Refused("A server that a job started would end with that job. Run this from a login.")
    return args


def _offer_fairshare() -> bool:
    if not can_ask():
        return False
    print("Put those who have used least first in the queue (fairshare)? [Y/n] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().lower().replace(" ", "") in ("\n", "y\n", "yes\n")
