"""`rota secret`."""

from __future__ import annotations

import os

from rota.cli.output import local_time, note, print_listing
from rota.cli.prompts import once_confirmed, read_file
from rota.client.transport import Transport, segment
from rota.model.errors import BadInput, TooLarge, quoted
from rota.model.sizes import MAX_SECRET
from rota.model.storage.secrets import checked_secret_name, trimmed
from rota.model.text import decode

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rota.cli.parsing import Parser
    from rota.wire.storage import SecretView


def secret_set(parser: Parser) -> None:
    parser.epilog = "The value comes from a prompt or stdin, unless one of the options names its source."
    parser.add_argument("name", metavar="NAME", help="the variable that a run finds it in")
    parser.add_argument("--team", help="share it with this team's runs")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--from-file", metavar="FILE")
    source.add_argument("--from-env", action="store_true", help="take the variable of that name")
    parser.flag("-y", "--yes", help="at a terminal, do not ask before replacing one")
    args, rest = parser.parse_known_args(parser.arguments)
    if rest or "=" in args.name:
        parser.error("it takes only a name. Give the value at the prompt or on stdin, where `ps` cannot see it")
    name = checked_secret_name(args.name)
    if args.from_env:
        if not (value := os.environ.get(name)):
            raise BadInput(f"--from-env: {name} is not set here.")
    else:
        value = read_private(args.from_file) if args.from_file or not os.isatty(0) else ask_privately(name)
    transport, body = Transport(), {"value": value, "team": args.team}
    once_confirmed(
        lambda yes: transport.call("PUT", f"/secrets/{name}", body | {"replace": yes}, {}, repeatable=True),
        args.yes or not os.isatty(0),  # a script that renews a secret means to replace it
    )
    note(f"Set. A run is given it with --secret {name}.")


def secret_list(parser: Parser) -> None:
    def row(secret: SecretView) -> list[object]:
        return [
            secret["name"],
            secret["user"] or f"team {secret['team']}",
            secret["set_by"],
            local_time(secret["set_at"]),
        ]

    print_listing(parser.parse_json_flag(), Transport().get("/secrets"), ["NAME", "OWNER", "SET BY", "SET AT"], row)


def secret_remove(parser: Parser) -> None:
    parser.add_argument("name", metavar="NAME")
    owner = parser.add_mutually_exclusive_group()
    owner.add_argument("--team", help="remove this team's")
    owner.add_argument("--user", help="as an admin, remove someone else's")
    parser.flag("-y", "--yes", help="do not ask first if a workflow or a service names it")
    args, transport = parser.parse(), Transport()
    path = f"/secrets/{segment(args.name)}"
    once_confirmed(lambda yes: transport.delete(path, team=args.team, user=args.user, confirmed=yes), args.yes)


def ask_privately(what: str) -> str:
    """Prompt for a value without echoing it."""
    from getpass import getpass

    try:
        return getpass(f"{what}: ").strip()
    except EOFError:
        return ""


def read_private(path: str | None) -> str:
    """Read a secret's value from a file, or from stdin if `path` is None."""
    most = 2 * MAX_SECRET + 8  # it may be in UTF-16
    if len(data := read_file("-" if path is None else path, most)) > most:
        raise TooLarge(f"{quoted(path or 'stdin')} is larger than the limit of {MAX_SECRET >> 10}K.")
    return trimmed(decode(data))
