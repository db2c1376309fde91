"""`rota reserve`."""

from __future__ import annotations

from rota.cli.display import note, print_json
from rota.cli.submitting import parse_options
from rota.client import calls

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rota.cli.parsing import Parser


def reserve(parser: Parser) -> None:
    parser.json_flag()
    args, transport, body = parse_options(parser, with_command=False)
    answer = calls.submit(transport, "/runs", body | {"kind": "reservation"})
    if args.json:
        print_json(answer["run"])
    else:
        print(answer["run"]["id"])
    for text in answer["warnings"] + answer["notes"]:
        note(text)
