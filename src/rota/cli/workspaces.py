"""`rota workspace`."""

from rota.cli.display import note, print_listing
from rota.cli.parsing import Parser
from rota.client.transport import Transport


def workspace_list(parser: Parser) -> None:
    as_json, keys = parser.parse_json_flag(), ("team", "user", "source")
    print_listing(as_json, Transport().get("/workspaces"), ["TEAM", "USER", "WHERE"], lambda it: [*map(it.get, keys)])


def workspace_set(parser: Parser) -> None:
    whose = parser.add_mutually_exclusive_group(required=True)
    whose.add_argument("--team")
    whose.add_argument("--user", help="for the runs of theirs that have no team")
    parser.add_argument(
        "source", metavar="FOLDER", help="on a shared filesystem, or BUCKET:FOLDER; none is the server's own"
    )
    args = parser.parse()
    Transport().patch("/workspaces", {"team": args.team, "user": args.user, "source": args.source})
    note("Runs that start from now on have it. No file was moved.")
    if args.source.strip().startswith("/"):
        note("The folder is neither made nor checked now. A run that cannot open it on its node will not start.")
