"""`rota server install`, `prepare`, `upgrade` and `uninstall`."""

import argparse
import os
import sys
from contextlib import suppress

from rota.cli.output import note
from rota.cli.parsing import Parser
from rota.cli.prompts import can_ask, confirm_removal
from rota.client.addresses import SHARED_HOME, local_home
from rota.model.errors import NotAllowed, Refused, RotaError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rota.install.preparations import Preparation

_YES_HELP = "change the machine's settings as `rota doctor` advises, without asking"


def server_install(parser: Parser) -> None:
    _source_options(parser)
    parser.add_argument("--group", action="append", default=[], help="let in the members of this Unix group")
    parser.add_argument("--listen", metavar="HOST:PORT", help="for the console and API (default: 127.0.0.1:8470)")
    parser.add_argument(
        "--fairshare",
        action=argparse.BooleanOptionalAction,
        help="put those who have used least first in the queue (default: ask on a terminal, else arrival order)",
    )
    parser.flag("--yes", "-y", help=_YES_HELP)
    args = _parse_as_root(parser)
    from rota.install import lifecycle, origins, preparations, pythons, settings

    lifecycle.require_absent()
    python, origin = pythons.choose(args.python), origins.find(args.origin)
    server = settings.wanted(args.group, args.listen)
    caller = os.environ.get("SUDO_USER", "root")
    admin = None if caller in ("", "root") else caller
    fairshare = args.fairshare
    if fairshare is None:
        fairshare = not args.yes and _offer("Put those who have used least first in the queue (fairshare)?")
    needed = preparations.needed()
    accepted = _offer_changes(needed, args.yes)
    lifecycle.install(lifecycle.InstallPlan(python, origin, server, admin, fairshare), note)
    if accepted:
        _prepare(needed)
    elif needed:
        note("The machine's settings are as they were. `sudo rota server prepare` changes them.")
    with suppress(RotaError):  # the install is done, and `rota doctor` can be asked again
        for finding in lifecycle.findings():
            note(finding)
    admins = f"{admin} and root are admins" if admin else "root is its admin"
    note(f"{admins}. `rota user add NAME` lets someone in, and `rota doctor --test` proves the machine.")
    if not fairshare and args.fairshare is None:
        note("To put those who have used least first in the queue, run `rota pool set local order=fairshare`.")


def server_prepare(parser: Parser) -> int:
    parser.flag("--yes", "-y", help=_YES_HELP)
    args = _parse_as_root(parser)
    from rota.install import lifecycle, preparations

    lifecycle.require_installed()
    if not (needed := preparations.needed()):
        note("There is nothing to change.")
        return 0
    if not _offer_changes(needed, args.yes):
        raise Refused("Nothing was changed. With no terminal to ask at, add --yes.")
    return int(not _prepare(needed))


def server_upgrade(parser: Parser) -> None:
    _source_options(parser)
    args = _parse_as_root(parser)
    from rota.install import lifecycle, origins, pythons

    python = lifecycle.require_installed().python
    python = python.resolve() if python.exists() and not args.python else pythons.choose(args.python)
    lifecycle.upgrade(python, origins.find(args.origin), note)


def server_uninstall(parser: Parser) -> None:
    parser.flag("--force", help="cancel every run that has not ended")
    parser.flag("--purge", help="remove everyone's data too: history, logs, outputs, workspaces and volumes")
    parser.flag("--yes", "-y", help="do not ask before --purge")
    args = _parse_as_root(parser)
    from rota.install import lifecycle

    if not (only_data := args.purge and lifecycle.has_data()):
        lifecycle.require_installed()
    if args.purge and not args.yes:
        confirm_removal(f"everyone's history, logs, outputs, workspaces and volumes in {SHARED_HOME}")
    if only_data:
        lifecycle.purge_data(note)
    else:
        lifecycle.uninstall(args.force, args.purge, note)
    if args.purge:
        note("Rota is uninstalled, and its data is removed.")
    else:
        note(f"Rota is uninstalled. Its database, logs and workspaces stay in {SHARED_HOME}, for a later install.")
        note("`server uninstall --purge`, from any copy of Rota, removes those too.")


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


def _offer_changes(needed: "list[Preparation]", yes: bool) -> bool:
    """List the changes that the machine needs, and return whether they may be made."""
    if not needed:
        return False
    note("This machine needs these changes to its settings:")
    for each in needed:
        note(f"  {each.summary}")
    return yes or _offer("Make them?")


def _prepare(needed: "list[Preparation]") -> bool:
    """Make the changes, and return whether all of them worked."""
    from rota.install import lifecycle

    for error in (errors := lifecycle.prepare(needed)):
        note(error)
    if not errors:
        note("The machine's settings are changed. An uninstall changes them back.")
    return not errors


def _offer(question: str) -> bool:
    """Ask a question whose default is yes. With no terminal, the answer is no."""
    if not can_ask():
        return False
    print(f"{question} [Y/n] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().lower().replace(" ", "") in ("\n", "y\n", "yes\n")
