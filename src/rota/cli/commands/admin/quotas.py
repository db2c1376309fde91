"""`rota limits`, `credits` and `usage`."""

from __future__ import annotations

import os
import sys

from rota.cli.output import local_time, note, note_warnings, print_fields, print_json, print_listing
from rota.client.transport import Transport
from rota.model.words import format_money

TYPE_CHECKING = False
if TYPE_CHECKING:
    from argparse import Namespace, _MutuallyExclusiveGroup

    from rota.cli.parsing import Parser
    from rota.client.calls import Json
    from rota.wire.quotas import CreditsView, GrantView, LimitView

_SCOPES = ("user", "team", "project")
_GROUPINGS = (*_SCOPES, "month", "pool")
_FIGURES = ("gpu_hours", "idle_gpu_hours", "cpu_hours", "cost")


def limits(parser: Parser) -> None:
    parser.epilog = "Admins also have `rota limits set` and `rota limits list`."
    parser.add_argument("--user", help="as an admin, see someone else's")
    parser.json_flag()
    args = parser.parse()

    def row(limit: LimitView) -> list[object]:
        return [limit["key"], limit["limit_text"], limit["used_text"], limit["source"], local_time(limit["until"])]

    transport = Transport()
    found: list[LimitView] = transport.get("/limits", user=args.user)
    print_listing(args.json, found, ["KEY", "LIMIT", "IN USE", "SET FOR", "UNTIL"], row)
    own = next(limit for limit in found if limit["key"] == "monthly_credits")
    if own["limit"] is not None:
        note_warnings(transport.get("/credits", user=own["applies_to"]))


def limits_list(parser: Parser) -> None:
    def row(limit: LimitView) -> list[object]:
        return [limit["source"], limit["key"], limit["limit_text"], local_time(limit["until"])]

    print_listing(parser.parse_json_flag(), Transport().get("/limits/all"), ["SET FOR", "KEY", "LIMIT", "UNTIL"], row)


def limits_set(parser: Parser) -> None:
    from rota.model.limits import KEYS  # imported here, since it would slow the other commands

    keys = ", ".join(f"{key.name} ({key.help})" for key in KEYS.values())
    parser.epilog = (
        f"Keys: {keys}. "
        "Each is for one person; total.KEY caps a team or project together. "
        "`none` lifts a limit, and `inherit` takes this setting away."
    )
    _add_scopes(parser, required=True).add_argument("--default", action="store_true", help="for everyone else")
    parser.add_argument("--for", dest="lasts", metavar="DURATION", help="go back to the earlier limits after this long")
    parser.add_argument(
        "--only", choices=("standing", "temporary"), help="change only that kind of limit, and leave the other"
    )
    args, settings = parser.parse_settings()
    change = {**_scope(args), "settings": settings, "lasts": args.lasts, "only": args.only}
    note_warnings(Transport().patch("/limits", change))


def credits(parser: Parser) -> None:  # noqa: A001
    parser.epilog = "Admins also have `rota credits grant`."
    _add_scopes(parser, required=False).add_argument("--pool")
    parser.json_flag()
    args = parser.parse()
    found: CreditsView = Transport().get("/credits", pool=args.pool, **_scope(args))
    if args.json:
        print_json(found)
        return
    grants = found["grants"]
    print_fields(
        {
            "Credits of": found["payer"],
            "Available": "no limit" if found["available"] is None else format_money(found["available"]),
            "Held by live runs": format_money(found["held"]),
            "Spent this month": format_money(found["spent"]),
            "Monthly allowance": format_money(found["monthly"]) if found["monthly"] else None,
            "Grants left": format_money(grants) if grants > 0 else None,
            "Overdrawn": format_money(-grants) if grants < 0 else None,
        }
    )
    note_warnings(found)


def credits_grant(parser: Parser) -> None:
    _add_scopes(parser, required=True)
    parser.add_argument("amount", metavar="N", help="credits; a negative number takes some back")
    parser.add_argument("--note", default="", help="what it is for")
    parser.json_flag()
    args = parser.parse()
    grant = {**_scope(args), "amount": args.amount, "note": args.note, "key": os.urandom(16).hex()}
    found: GrantView = Transport().post("/credits/grants", grant, repeatable=True)
    if args.json:
        print_json(found)
    note(found["summary"])
    note_warnings(found)


def usage(parser: Parser) -> None:
    parser.add_argument(
        "--by", default="user", help=f"one or more of {', '.join(_GROUPINGS)}, with commas (default: user)"
    )
    for scope in (*_SCOPES, "pool"):
        parser.add_argument(f"--{scope}", help=f"only this {scope}'s")
    parser.add_argument("--month", metavar="YYYY-MM", help="only this month, in UTC (default: all)")
    parser.flag("--csv", help="print CSV")
    parser.json_flag()
    args = parser.parse()
    by = list(dict.fromkeys(args.by.lower().replace(",", " ").split()))
    if not by or not set(by) <= set(_GROUPINGS):
        parser.error(f"--by takes {', '.join(_GROUPINGS)}")
    rows = Transport().get("/usage", by=by, month=args.month, pool=args.pool, **_scope(args))
    if args.csv and not args.json:
        _print_csv([*by, *_FIGURES], rows)
        return

    def row(found: Json) -> list[object]:
        hours = [None if found[name] is None else f"{found[name]:,.2f}" for name in _FIGURES[:-1]]
        return [*(found[name] for name in by), *hours, format_money(found["cost"])]

    print_listing(args.json, rows, [name.upper().replace("_", " ") for name in (*by, *_FIGURES)], row)


def _print_csv(columns: list[str], rows: list[Json]) -> None:
    import csv

    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(columns)
    writer.writerows([spreadsheet_cell(row[column]) for column in columns] for row in rows)


def spreadsheet_cell(value: str | float | None) -> str:
    """Format a CSV cell, with a leading quote on text that a spreadsheet would run as a formula."""
    if isinstance(value, str):
        return f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) or value[:1].isspace() else value
    return "" if value is None else f"{value:.6f}"


def _add_scopes(parser: Parser, required: bool) -> _MutuallyExclusiveGroup:
    group = parser.add_mutually_exclusive_group(required=required)
    for scope in _SCOPES:
        group.add_argument(f"--{scope}")
    return group


def _scope(args: Namespace) -> Json:
    return {scope: getattr(args, scope) for scope in _SCOPES}
