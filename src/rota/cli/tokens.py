"""`rota token`, `login` and `logout`."""

from __future__ import annotations

import json
import os
import sys
from contextlib import suppress

from rota.cli.display import local_time, note, print_json, print_listing
from rota.client.addresses import Address, login_path
from rota.client.transport import Transport, segment
from rota.model.errors import BadInput

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rota.cli.parsing import Parser
    from rota.client.calls import Json


def token_create(parser: Parser) -> None:
    parser.add_argument("--name", default="", help="to know it by later")
    parser.add_argument("--expires", metavar="DURATION", default="90d", help="at most 366d (default: 90d)")
    parser.add_argument("--user", help="as an admin, make it for someone else")
    parser.json_flag()
    args = parser.parse()
    made = Transport().post("/tokens", {"user": args.user, "name": args.name, "expires": args.expires})
    if args.json:
        print_json(made)
    else:
        print(made["token"])
    note(f"Token {made['id']} acts as {made['user']} until {local_time(made['expires_at'])}. It is not shown again.")


def token_list(parser: Parser) -> None:
    def row(token: Json) -> list[object]:
        return [token["id"], token["user"], token["name"] or None, local_time(token["expires_at"])]

    print_listing(parser.parse_json_flag(), Transport().get("/tokens"), ["ID", "USER", "NAME", "EXPIRES"], row)


def token_revoke(parser: Parser) -> None:
    parser.add_argument("id", metavar="ID", help="its id, or the name of one of your own")
    name = parser.parse().id
    # Someone who pastes the whole token must not have it put in a URL.
    Transport().delete(f"/tokens/{segment(name.split('_')[1] if name.startswith('rota_') else name)}")


def login(parser: Parser) -> None:
    parser.epilog = "The token comes from ROTA_TOKEN, a prompt or stdin. Make one on the server: `rota token create`."
    parser.add_argument("url", metavar="URL", help="as in https://gpu1:8470")
    address = Address(url=parser.parse().url)
    address = Address(url=address.url, token=os.environ.get("ROTA_TOKEN") or _ask_for_token())
    status, path = Transport(address).get("/server"), login_path()
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(os.open(f"{path}.new", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
        json.dump({"url": address.url, "token": address.token}, file)
    os.replace(f"{path}.new", path)
    note(f"Logged in to {address} as {status['user']}.")
    if other := next((name for name in ("ROTA_URL", "ROTA_HOME") if os.environ.get(name)), None):
        note(f"{other} is set, and takes its place until you unset it.")


def logout(parser: Parser) -> None:
    parser.parse()
    with suppress(FileNotFoundError):
        os.remove(login_path())
    note("Logged out. The token works until it expires or is revoked.")


def _ask_for_token() -> str:
    from getpass import getpass

    if token := (getpass("Token: ") if os.isatty(0) else sys.stdin.readline(4096)).strip():
        return token
    raise BadInput("No token was given. Make one on the server with `rota token create`.")
