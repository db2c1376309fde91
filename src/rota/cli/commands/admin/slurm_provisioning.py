"""`rota cluster`, which makes and maintains a Slurm cluster on a lab's own machines."""

from __future__ import annotations

import argparse
import time

from rota.cli.output import note, plain, print_json, print_table
from rota.cli.parsing import Parser
from rota.cli.prompts import ask, can_ask
from rota.client.transport import Transport, segment
from rota.model.errors import BadInput, NotFound, Refused, RotaError, quoted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rota.wire.pools import ClusterView

_HOSTS = "as ssh on the server's machine takes them, with commas between; each needs sudo with no password"


def cluster_create(parser: Parser) -> None:
    parser.epilog = "KEY=VALUE is a line for slurm.conf. Run it again to finish or repair a cluster."
    parser.add_argument("name", metavar="NAME")
    parser.add_argument("--hosts", required=True, help=_HOSTS)
    parser.add_argument("--login", default="", help="the host that people log in to (default: the first)")
    parser.add_argument("--scheduler", default="", help="the host that keeps the queue (default: the first)")
    parser.add_argument("--compute", default="", help="the hosts that run jobs (default: all)")
    parser.add_argument("--shared", default="", help="a folder that every host has mounted (default: set up NFS)")
    _plan_flags(parser)
    args, settings = parser.parse_settings(optional=True)
    body = {key: getattr(args, key) for key in ("name", "hosts", "login", "scheduler", "compute", "shared")}
    if _plan_and_apply(args, "/clusters", body | {"settings": settings}):
        note(f"Cluster {args.name} is ready. Try `rota run --pool {args.name} -- hostname`.")


def cluster_add_node(parser: Parser) -> None:
    parser.add_argument("name", metavar="NAME")
    parser.add_argument("hosts", metavar="HOST", nargs="+", help=_HOSTS)
    _plan_flags(parser)
    args = parser.parse()
    if _plan_and_apply(args, f"/clusters/{segment(args.name)}/nodes", {"hosts": ",".join(args.hosts)}):
        note(f"Cluster {args.name} has grown.")


def cluster_remove_node(parser: Parser) -> None:
    parser.add_argument("name", metavar="NAME")
    parser.add_argument("node", metavar="NODE")
    parser.flag("--force", help="requeue its jobs instead of waiting for them, and go on if it does not answer")
    args = parser.parse()
    Transport().delete(f"/clusters/{segment(args.name)}/nodes", node=args.node, force=args.force or None)
    _follow(args.name)
    note(f"{args.node} is removed. Home folders and job history stay.")


def cluster_restart(parser: Parser) -> None:
    parser.add_argument("name", metavar="NAME")
    name = parser.parse().name
    Transport().post(f"/clusters/{segment(name)}/restart")
    _follow(name)
    note(f"Cluster {name} is restarted.")


def cluster_delete(parser: Parser) -> None:
    parser.add_argument("name", metavar="NAME")
    parser.flag("-y", "--yes", help="do not ask first")
    parser.flag("--force", help="go on if a host does not answer, and leave that as it is")
    args = parser.parse()
    shared = _named(args.name)["shared"]
    _confirm(args, f"Remove Slurm, its queue and its records from every host of {args.name}?")
    Transport().delete(f"/clusters/{segment(args.name)}", force=args.force or None)
    _follow(args.name)
    note(f"Cluster {args.name} is deleted. Rota's history stays, and so does all that is in {shared}.")


def cluster_status(parser: Parser) -> None:
    parser.add_argument("name", metavar="NAME", nargs="?")
    parser.json_flag()
    args = parser.parse()
    clusters: list[ClusterView] = [_named(args.name)] if args.name else Transport().get("/clusters")
    if args.json:
        print_json(clusters[0] if args.name else clusters)
        return
    if not clusters:
        note("There is no cluster. `rota cluster create` makes one.")
    for cluster in clusters:
        print(plain("{name} is {state}. It has Slurm {slurm_version}, and home folders in {shared}.".format(**cluster)))
        hosts, operation = cluster["hosts"], cluster["operation"]
        rows = ([each["name"], each["state"], ",".join(each["roles"]), each["hardware"]] for each in hosts)
        print_table(["HOST", "STATE", "ROLES", "HAS"], rows)
        notes = [f"{each['name']}: {text}" for each in hosts for text in each["notes"]]
        notes.append(cluster["trouble"] or "")
        if operation:
            notes += (operation["error"] or "").splitlines()
            if not operation["done"]:
                notes += operation["lines"][-1:]
        for line in filter(None, notes):
            print(plain(line))


def _plan_flags(parser: Parser) -> None:
    parser.flag("--dry-run", help="check the hosts and show the plan, and change nothing")
    parser.flag("-y", "--yes", help="do not ask first")


def _plan_and_apply(args: argparse.Namespace, path: str, body: dict[str, object]) -> bool:
    """Show the plan, confirm it, and follow the work. Return False for --dry-run."""
    note("Checking the hosts.")
    at_once = args.yes and not args.dry_run
    for line in Transport().post(path, body | {"dry_run": not at_once}):
        print(plain(line))
    if args.dry_run:
        return False
    if not at_once:
        _confirm(args, "Go ahead?")
        Transport().post(path, body)
    _follow(args.name)
    return True


def _confirm(args: argparse.Namespace, question: str) -> None:
    if not (args.yes or can_ask()):
        raise BadInput("Nothing was changed. With no terminal to ask at, add --yes.")
    if not args.yes and ask(question, "no", ("yes", "no")) != "yes":
        raise Refused("Nothing was changed.")


def _find(transport: Transport, name: str) -> ClusterView | None:
    clusters: list[ClusterView] = transport.get("/clusters")
    return next((each for each in clusters if each["name"] == name), None)


def _named(name: str) -> ClusterView:
    if not (cluster := _find(Transport(), name)):
        raise NotFound(f"There is no cluster {quoted(name)}. `rota cluster status` lists them.")
    return cluster


def _follow(name: str) -> None:
    """Print a cluster operation's progress until it ends. The server does the work, so Ctrl-C stops nothing."""
    shown, transport, title = 0, Transport(), None
    while cluster := _find(transport, name):
        operation = cluster["operation"]
        if not operation or operation["title"] != (title := title or operation["title"]):
            raise RotaError("That was cut short, by a restart of the server or another change. Run it again.")
        for line in operation["lines"][shown:]:
            note(line)
        shown = len(operation["lines"])
        if operation["error"]:
            raise RotaError(f"{operation['error']}\nOnce that is fixed, run this again to go on.")
        if operation["done"]:
            return
        time.sleep(0.25)
