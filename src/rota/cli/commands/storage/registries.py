"""`rota registry`."""

from __future__ import annotations

import os

from rota.cli.commands.storage.secrets import ask_privately, read_private
from rota.cli.output import local_time, note, note_warnings, print_json, print_listing
from rota.client.transport import Transport
from rota.model.storage.registries import registry_host

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rota.cli.parsing import Parser
    from rota.wire.storage import RegistryLoginView


def registry_login(parser: Parser) -> None:
    parser.epilog = "The password or token comes from a prompt, or from stdin."
    parser.add_argument("host", metavar="HOST", help="such as ghcr.io, nvcr.io or docker.io")
    parser.add_argument("-u", "--username", help="at a terminal, it is asked for")
    parser.add_argument("--team", help="share it with this team's members")
    parser.flag("--password-stdin", help="read the password from stdin, even at a terminal")
    parser.json_flag()
    args, rest = parser.parse_known_args(parser.arguments)
    if rest:  # which is not shown, since it may be the password
        parser.error("it takes only a host. Give the password at the prompt or on stdin, where `ps` cannot see it")
    host, asks = registry_host(args.host), os.isatty(0) and not args.password_stdin
    if not (username := args.username or (asks and _ask_username())):
        parser.error("give the username with --username")
    password = ask_privately("Password or token") if asks else read_private(None)
    body = {"username": username, "password": password, "team": args.team}
    login: RegistryLoginView = Transport().call("PUT", f"/registries/{host}", body, {}, repeatable=True)
    whose = f"The runs and builds of team {login['team']}'s members" if login["team"] else "Your runs and builds"
    _report(login, args.json, f"Saved. {whose} now pull from {host} as {username}.")


def registry_list(parser: Parser) -> None:
    def row(login: RegistryLoginView) -> list[object]:
        owner = login["user"] or f"team {login['team']}"
        return [login["host"], login["username"], owner, login["set_by"], local_time(login["set_at"])]

    headings = ["HOST", "USERNAME", "OWNER", "SET BY", "SET AT"]
    print_listing(parser.parse_json_flag(), Transport().get("/registries"), headings, row)


def registry_logout(parser: Parser) -> None:
    parser.add_argument("host", metavar="HOST")
    owner = parser.add_mutually_exclusive_group()
    owner.add_argument("--team", help="remove this team's")
    owner.add_argument("--user", help="as an admin, remove someone else's")
    parser.json_flag()
    args = parser.parse()
    path, query = f"/registries/{registry_host(args.host)}", {"team": args.team, "user": args.user}
    login = Transport().call("DELETE", path, None, query, repeatable=False)
    _report(login, args.json, f"Logged out of {login['host']}.")


def _ask_username() -> str:
    try:
        return input("Username: ").strip()
    except EOFError:
        return ""


def _report(login: RegistryLoginView, as_json: bool, sentence: str) -> None:
    note_warnings(login)
    if as_json:
        print_json(login)
    else:
        note(sentence)
