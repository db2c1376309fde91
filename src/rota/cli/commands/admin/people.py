"""`rota user`, `team`, `project` and `audit`. `project init` and `launch` are in commands/projects.py."""

from __future__ import annotations

import argparse

from rota.cli.output import local_time, note, one_line, print_listing
from rota.cli.parsing import Parser, count
from rota.client import calls
from rota.client.transport import Transport, segment
from rota.model.errors import BadInput, Refused

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rota.client.calls import Json
    from rota.wire.common import NoteView
    from rota.wire.people import AddedUserView, ProjectView, TeamView, UserView
    from rota.wire.server import AuditView


def user_add(parser: Parser) -> int:
    """Add each of the users. One name that is refused does not keep the rest from being added."""
    parser.flag(
        "--restore", help="it is the removed user of that name: give them back their files, credits and history"
    )
    args, change = _parse_user(parser, several=True)
    if args.others and (args.account or args.uid or args.sign_in):
        parser.error("--account, --uid and --sign-in are for one user at a time")
    transport, status = Transport(), 0
    for name in (args.name, *args.others):
        try:
            added: AddedUserView = transport.post("/users", {"name": name, "restore": args.restore, **change})
            _print_note(added)
        except (BadInput, Refused) as error:
            note(f"rota: {one_line(error)}")
            status = status or error.exit_status
    return status


def user_set(parser: Parser) -> None:
    args, change = _parse_user(parser)
    parser.require_change(change)
    Transport().patch(f"/users/{segment(args.name)}", change)


def user_remove(parser: Parser) -> None:
    parser.flag("--force", help="cancel their live runs")
    args = _parse_name(parser)
    _remove(f"/users/{segment(args.name)}", force=args.force)


def user_list(parser: Parser) -> None:
    def row(user: UserView) -> list[object]:
        role = "admin" if user["admin"] else "user"
        account = user["account"] or (user["uid"] and f"uid {user['uid']}")
        if user["membership"] == "deleted":
            account = f"{account} (deleted)"
        return [user["name"], role, ",".join(user["teams"]) or None, account, *_fair_share_cells(user)]

    print_listing(
        parser.parse_json_flag(),
        Transport().get("/users"),
        ["NAME", "ROLE", "TEAMS", "ACCOUNT", "WEIGHT", "PRIORITY"],
        row,
    )


def team_add(parser: Parser) -> None:
    args, change = _parse_team(parser)
    Transport().post("/teams", {"name": args.name, **change})


def team_set(parser: Parser) -> None:
    args, change = _parse_team(parser)
    parser.require_change(change)
    Transport().patch(f"/teams/{segment(args.name)}", change)


def team_remove(parser: Parser) -> None:
    name = _parse_name(parser).name
    _remove(f"/teams/{segment(name)}")


def team_list(parser: Parser) -> None:
    def row(team: TeamView) -> list[object]:
        return [team["name"], *_fair_share_cells(team), ", ".join(team["members"]) or None]

    print_listing(parser.parse_json_flag(), Transport().get("/teams"), ["NAME", "WEIGHT", "PRIORITY", "MEMBERS"], row)


def project_add(parser: Parser) -> None:
    parser.add_argument("--team", help="whose members may use it (default: anyone)")
    args = _parse_name(parser)
    Transport().post("/projects", {"name": args.name, "team": args.team})


def project_remove(parser: Parser) -> None:
    name = _parse_name(parser).name
    _remove(f"/projects/{segment(name)}")


def project_list(parser: Parser) -> None:
    as_json = parser.parse_json_flag()
    projects: list[ProjectView] = Transport().get("/projects")
    print_listing(as_json, projects, ["NAME", "TEAM"], lambda each: [each["name"], each["team"]])
    if not as_json:
        note("These are for --project. Those from `rota project init` are in ~/workspace and `rota image list`.")


def audit(parser: Parser) -> None:
    parser.add_argument("--limit", type=count, default=100, metavar="N", help="the latest N; 0 for all (default: 100)")
    parser.json_flag()
    args = parser.parse()
    found: list[AuditView] = list(calls.pages(Transport(), "/audit", args.limit + 1 if args.limit else None))
    entries = found[: args.limit or None][::-1]
    print_listing(
        args.json,
        entries,
        ["WHEN", "WHO", "DID", "TO", "DETAIL"],
        lambda entry: [local_time(entry["at"]), entry["actor"], entry["action"], entry["target"], entry["detail"]],
    )
    if len(found) > len(entries):
        note("Earlier entries are left out. --limit 0 lists them all.")


def _remove(path: str, **query: object) -> None:
    _print_note(Transport().call("DELETE", path, None, query, repeatable=False))


def _print_note(answer: NoteView) -> None:
    if answer["note"]:
        note(answer["note"])


def _parse_name(parser: Parser, several: bool = False) -> argparse.Namespace:
    parser.add_argument("name", metavar="NAME")
    if several:
        parser.add_argument("others", metavar="NAME", nargs="*", default=[], help="more of them")
    return parser.parse()


def _parse_fair_share(parser: Parser, several: bool = False) -> tuple[argparse.Namespace, Json]:
    parser.add_argument("--weight", help="under fair share, 2 gets twice the share of 1 (default: 1)")
    parser.add_argument("--priority", help="under fair share, higher goes first (default: 0)")
    args = _parse_name(parser, several)
    return args, {"weight": args.weight, "priority": args.priority}


def _parse_team(parser: Parser) -> tuple[argparse.Namespace, Json]:
    parser.add_argument("--aliases", metavar="A,B", help="accounts that mean this team in Slurm scripts; *, or none")
    args, change = _parse_fair_share(parser)
    return args, change | {"aliases": args.aliases}


def _parse_user(parser: Parser, several: bool = False) -> tuple[argparse.Namespace, Json]:
    parser.add_argument("--admin", action=argparse.BooleanOptionalAction, help="an admin is as powerful as root")
    parser.add_argument(
        "--team", action="append", help="repeat it to give all their teams, the usual one first; or none"
    )
    parser.add_argument("--account", help="the Unix account that their jobs run as (default: their name)")
    parser.add_argument("--uid", help="that their jobs run as, where this machine has no account for them")
    parser.add_argument("--gid", help="with --uid (default: the same number)")
    parser.add_argument("--sign-in", metavar="EMAIL", help="their address at the single sign-on provider; or none")
    args, change = _parse_fair_share(parser, several)
    if "none" in (args.team or ()) and len(args.team) > 1:
        parser.error("give either --team none, or their teams")
    teams = args.team and [team.strip() for text in args.team for team in text.split(",") if text != "none"]
    return args, {
        **change,
        "admin": args.admin,
        "teams": teams,
        "account": args.account,
        "uid": args.uid,
        "gid": args.gid,
        "sign_in": args.sign_in,
    }


def _fair_share_cells(who: UserView | TeamView) -> list[object]:
    return [f"{who['weight']:g}", who["priority"]]
