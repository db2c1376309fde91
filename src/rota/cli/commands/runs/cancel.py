"""`rota cancel`, `hold`, `release` and `requeue`."""

from __future__ import annotations

from rota.cli.commands.runs.show import label
from rota.cli.output import note, one_line, print_json
from rota.client import calls
from rota.client.transport import Transport
from rota.model.errors import RotaError
from rota.model.words import counted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from argparse import Namespace

    from rota.cli.parsing import Parser
    from rota.wire.runs import RunView


def cancel(parser: Parser) -> int:
    parser.flag("--all", help="all your own runs")
    parser.flag("--force", help="as an admin, free its slots without waiting to see its processes gone")
    args = _parse(parser, "*")
    if args.all == bool(args.ids):
        parser.error("name the runs to cancel, or give --all")
    if args.all and args.force:
        parser.error("--force takes the runs by id, and not --all")
    if not args.all:
        return _apply("cancel", args, force=args.force)
    cancelled = Transport().post("/runs/cancel", repeatable=True)
    if args.json:
        print_json(cancelled)
    note(f"Cancelled {counted(len(cancelled), 'run')}.")
    return 0


def hold(parser: Parser) -> int:
    return _apply("hold", _parse(parser))


def release(parser: Parser) -> int:
    return _apply("release", _parse(parser))


def requeue(parser: Parser) -> int:
    return _apply("requeue", _parse(parser))


def _parse(parser: Parser, how_many: str = "+") -> Namespace:
    parser.add_argument("ids", metavar="ID", nargs=how_many)
    parser.json_flag()
    return parser.parse()


def _apply(action: str, args: Namespace, **query: object) -> int:
    """Apply an action to each run, and return the exit status. One bad id does not stop the rest."""
    transport, runs, status = Transport(), [], 0
    for each in args.ids:
        try:
            path = calls.run_path(each, f"/{action}")
            run: RunView = transport.call("POST", path, None, query, repeatable=action != "requeue")
        except RotaError as error:
            note(f"rota: {one_line(error)}")
            status = status or error.exit_status
            continue
        runs.append(run)
        if action == "cancel" and run["ended_at"] and run["state"] != "cancelled":
            note(f"Run {label(run)} had already ended, as {run['state']}.")
        if action == "requeue" and run["held"]:
            note(f"Run {label(run)} is held. `rota release {label(run)}` lets it start.")
    if args.json:
        print_json(runs)
    return status
