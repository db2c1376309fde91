"""`rota storage` and `rota logs remove`."""

from __future__ import annotations

from rota.cli.output import local_time, note, print_json, print_table, seconds_between
from rota.cli.parsing import Parser
from rota.cli.prompts import confirm_removal
from rota.client import calls
from rota.client.calls import run_path
from rota.client.transport import Transport
from rota.model.errors import BadInput
from rota.model.words import counted, format_size, listed

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Final

    from rota.wire.storage import StorageView

_KINDS: Final = ("logs", "outputs", "scratch", "workspace", "images", "volumes")
_LARGEST_RUNS = 5
_STALE = 30  # seconds


def storage(parser: Parser) -> None:
    parser.epilog = "An admin sees everyone's, largest first. The limit counts all but volumes."
    parser.add_argument("--user", metavar="NAME", help="only this person's")
    parser.json_flag()
    args = parser.parse()
    usages: list[StorageView] = Transport().get("/storage", user=args.user)
    if args.json:
        print_json(usages)
        return
    print_table(["USER", "TOTAL", "FILES", *map(str.upper, _KINDS), "LIMIT"], map(_row, usages))
    runs = [(run, usage["user"]) for usage in usages for run in usage["largest_runs"]]
    runs.sort(key=lambda each: -each[0]["logs"] - each[0]["outputs"])
    if rows := [[run["run"], user, format_size(run["logs"]), format_size(run["outputs"])] for run, user in runs]:
        print()
        print_table(["LARGEST RUNS", "USER", "LOGS", "OUTPUTS"], rows[:_LARGEST_RUNS])
    if partial := [usage["user"] or "others" for usage in usages if not usage["complete"]]:
        note(f"The figures of {listed(partial)} are too low: a folder had too many files to count.")
    if usages and seconds_between(usages[0]["measured_at"], None) > _STALE:
        note(f"This was measured at {local_time(usages[0]['measured_at'])}.")


def logs_remove(parser: Parser) -> None:
    parser.epilog = "A run must have ended. An array's id means each of its tasks that has. Metrics go with the log."
    parser.add_argument("ids", metavar="ID", nargs="*", default=[])
    parser.flag("--all", help="those of all your ended runs")
    parser.add_argument("--older-than", metavar="DURATION", help="those of your runs that ended longer ago")
    parser.add_argument("--user", metavar="NAME", help="with --all or --older-than: someone else's (admins)")
    parser.flag("-y", "--yes", help="do not ask first")
    parser.json_flag()
    args, transport = parser.parse_mixed(), Transport()
    if bool(args.ids) == (args.all or args.older_than is not None) or (args.ids and args.user is not None):
        raise BadInput("Either name the runs, or give --all or --older-than. --user goes only with those two.")
    for run in args.ids:  # a wrong id is refused before anything is removed
        transport.get(run_path(run))
    if not args.yes:
        age = f" more than {args.older_than} ago" if args.older_than else ""
        whose = f"{args.user}'s" if args.user else "your"
        confirm_removal(f"the logs of {listed(args.ids) or f'all {whose} runs that ended{age}'}")
    if args.ids:
        answers = [calls.remove_log(transport, run) for run in args.ids]
    else:
        answers = [calls.remove_logs(transport, args.user, args.older_than)]
    removed = {key: sum(answer[key] for answer in answers) for key in ("runs", "bytes")}
    if args.json:
        print_json(removed)
    else:
        note(f"Removed the logs of {counted(removed['runs'], 'run')}, {format_size(removed['bytes'])}.")


def _row(usage: StorageView) -> list[object]:
    sizes = [format_size(usage[kind]["bytes"]) for kind in _KINDS]
    limit = None if usage["limit"] is None else format_size(usage["limit"])
    return [usage["user"] or "(set aside)", format_size(usage["bytes"]), usage["files"], *sizes, limit]
