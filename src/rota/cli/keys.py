"""`rota key`."""

from __future__ import annotations

import os

from rota.cli.display import local_time, note, print_json, print_listing
from rota.cli.inputs import read_file
from rota.client.transport import Transport
from rota.model.errors import BadInput, quoted
from rota.model.text import decode

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rota.cli.parsing import Parser
    from rota.client.calls import Json

_MAX_FILE = 1 << 18


def key_add(parser: Parser) -> None:
    parser.add_argument("key", metavar="KEY", nargs="+", help="a .pub file, the key's own text, or - for stdin")
    parser.json_flag()
    args = parser.parse()
    added = add(Transport(), " ".join(args.key))
    if args.json:
        print_json(added)


def key_list(parser: Parser) -> None:
    def row(key: Json) -> list[object]:
        return [key["fingerprint"], key["algorithm"], local_time(key["added_at"]), key["name"] or None]

    parser.add_argument("--user", help="as an admin, someone else's")
    parser.json_flag()
    args = parser.parse()
    print_listing(args.json, Transport().get("/keys", user=args.user), ["FINGERPRINT", "TYPE", "ADDED", "NAME"], row)


def key_remove(parser: Parser) -> None:
    parser.add_argument("key", metavar="KEY", help="its fingerprint or its name")
    parser.add_argument("--user", help="as an admin, someone else's")
    args = parser.parse()
    Transport().delete("/keys", key=args.key, user=args.user)


def add(transport: Transport, given: str) -> list[Json]:
    """`given` is as `rota key add` takes it."""
    pasted = given.lstrip().startswith(("ssh-", "ecdsa-", "sk-")) and not os.path.exists(given) and "AAAA" in given
    text = (given if pasted else _read(given)).encode(errors="replace").decode()
    if "PRIVATE KEY" in text or text.startswith("PuTTY-User-Key"):
        raise BadInput("That is a private key, and it was not sent. Give its public half, the file that ends in .pub.")
    added: list[Json] = transport.post("/keys", {"keys": text}, repeatable=True)
    for key in added:
        note(f"The gateway takes your key {key['name'] or key['fingerprint']}.")
    return added


def _read(path: str) -> str:
    if len(data := read_file(os.path.expanduser(path), _MAX_FILE)) > _MAX_FILE:
        raise BadInput(f"{quoted(path)} is larger than the limit of 256K, so it is no list of keys.")
    return decode(data)
