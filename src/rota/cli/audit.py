"""`rota audit`."""

from __future__ import annotations

from rota.cli.display import local_time, note, print_listing
from rota.cli.parsing import Parser, count
from rota.client import calls
from rota.client.transport import Transport


def audit(parser: Parser) -> None:
    parser.add_argument("--limit", type=count, default=100, metavar="N", help="the latest N; 0 for all (default: 100)")
    parser.json_flag()
    args = parser.parse()
    found = list(calls.pages(Transport(), "/audit", args.limit + 1 if args.limit else None))
    entries = found[: args.limit or None][::-1]
    print_listing(
        args.json,
        entries,
        ["WHEN", "WHO", "DID", "TO", "DETAIL"],
        lambda entry: [local_time(entry["at"]), entry["actor"], entry["action"], entry["target"], entry["detail"]],
    )
    if len(found) > len(entries):
        note("Earlier entries are left out. --limit 0 lists them all.")
