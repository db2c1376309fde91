"""`rota token`, `login` and `logout`."""

from __future__ import annotations

import json
import os
import re
import sys
from contextlib import suppress

from rota.cli.output import local_time, note, print_json, print_listing
from rota.client.addresses import Address, login_path
from rota.client.transport import Interrupted, Transport, segment
from rota.model.errors import BadInput, RotaError, quoted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rota.cli.parsing import Parser
    from rota.client.calls import Json
    from rota.wire.people import NewTokenView, TokenView
    from rota.wire.server import ServerView

_MAX_CERTIFICATES = 1 << 20


def token_create(parser: Parser) -> None:
    parser.add_argument("--name", default="", help="to know it by later")
    parser.add_argument("--expires", metavar="DURATION", default="90d", help="at most 366d (default: 90d)")
    parser.add_argument("--user", help="as an admin, make it for someone else")
    parser.json_flag()
    args = parser.parse()
    made: NewTokenView = Transport().post("/tokens", {"user": args.user, "name": args.name, "expires": args.expires})
    if args.json:
        print_json(made)
    else:
        print(made["token"])
    note(f"Token {made['id']} acts as {made['user']} until {local_time(made['expires_at'])}. It is not shown again.")


def token_list(parser: Parser) -> None:
    def row(token: TokenView) -> list[object]:
        expires = f"{local_time(token['expires_at'])}{' (expired)' if token['expired'] else ''}"
        return [token["id"], token["user"], token["name"] or None, expires]

    print_listing(parser.parse_json_flag(), Transport().get("/tokens"), ["ID", "USER", "NAME", "EXPIRES"], row)


def token_revoke(parser: Parser) -> None:
    parser.add_argument("id", metavar="ID", help="its id, or the name of one of your own")
    name = parser.parse().id
    # Someone who pastes the whole token must not have it put in a URL.
    whole = re.match(r"\s*rota_([0-9a-f]{12})_", name)
    Transport().delete(f"/tokens/{segment(whole[1] if whole else name)}")


def login(parser: Parser) -> None:
    parser.epilog = (
        "https:// takes a token from ROTA_TOKEN, a prompt or stdin. `rota token create` on the server makes one."
    )
    parser.add_argument("url", metavar="URL", help="as in ssh://alice@gpu1 or https://gpu1:8470")
    parser.add_argument("--certificate", metavar="FILE", help="the server's or its issuer's, to trust for this login")
    args = parser.parse()
    certificate = _read_certificate(args.certificate) if args.certificate else ""
    if certificate and not args.url.lower().startswith("https://"):
        parser.error("--certificate is only for an https:// URL")
    if not (address := Address(url=args.url)).over_ssh:
        address = Address(url=args.url, token=os.environ.get("ROTA_TOKEN") or _ask_for_token(), certificate=certificate)
    try:
        status: ServerView = Transport(address).call("GET", "/server", None, {}, repeatable=False)
    except Interrupted as error:
        raise RotaError(f"{error} A server that has a certificate answers only to https://.") from None
    _save({"url": address.url, "token": address.token or "", "certificate": certificate})
    note(f"Logged in to {address} as {status['user']}.")
    if other := next((name for name in ("ROTA_URL", "ROTA_HOME") if os.environ.get(name)), None):
        note(f"{other} is set, and takes its place until you unset it.")


def logout(parser: Parser) -> None:
    parser.parse()
    with suppress(FileNotFoundError):
        os.remove(login_path())
    note("Logged out. A token works until it expires or is revoked.")


def _read_certificate(path: str) -> str:
    """Return the PEM certificates in a file, after checking that they load."""
    import ssl

    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            text = file.read(_MAX_CERTIFICATES)
    except OSError as error:
        raise BadInput(f"--certificate: {quoted(path)} cannot be read: {error.strerror}.") from None
    # Nothing else is kept, since such a file may hold the private key too.
    found = "\n".join(re.findall(r"-----BEGIN CERTIFICATE-----[\sA-Za-z0-9+/=]+-----END CERTIFICATE-----", text))
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=found)
    except (ssl.SSLError, ValueError, TypeError):
        raise BadInput(f"--certificate: {quoted(path)} holds no certificate in PEM form.") from None
    return found


def _save(login: Json) -> None:
    path = login_path()
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(os.open(f"{path}.new", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
            json.dump(login, file)
        os.replace(f"{path}.new", path)
    except OSError as error:
        raise RotaError(f"The login cannot be saved in {path}: {error.strerror}.") from None


def _ask_for_token() -> str:
    from getpass import getpass

    if token := (getpass("Token: ") if os.isatty(0) else sys.stdin.readline(4096)).strip():
        return token
    raise BadInput("No token was given. Make one on the server with `rota token create`.")
