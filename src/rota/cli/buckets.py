"""`rota bucket`."""

from __future__ import annotations

import csv
import json
import os
import re

from rota.cli.display import note, print_listing
from rota.cli.secrets import ask_privately, read_private
from rota.client.transport import Transport, segment
from rota.model.buckets import Location, Provider
from rota.model.errors import BadInput, quoted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    from rota.cli.parsing import Parser
    from rota.client.calls import Json

# Each credential by rclone's name, and then as the providers' own tools and files spell it, in capitals with _.
_SPELLINGS = {
    Provider.S3: {
        "access_key_id": ("AWS_ACCESS_KEY_ID", "ACCESS_KEY_ID", "ACCESSKEYID", "ACCESSKEY"),
        "secret_access_key": ("AWS_SECRET_ACCESS_KEY", "SECRET_ACCESS_KEY", "SECRETACCESSKEY", "SECRETKEY"),
        "session_token": ("AWS_SESSION_TOKEN", "SESSION_TOKEN", "SESSIONTOKEN"),
    },
    Provider.AZURE: {
        "account": ("AZURE_STORAGE_ACCOUNT", "ACCOUNT", "ACCOUNTNAME"),
        "key": ("AZURE_STORAGE_KEY", "KEY", "ACCOUNTKEY"),
        "sas_url": ("AZURE_STORAGE_SAS_URL", "SAS_URL"),
    },
}


def bucket_add(parser: Parser) -> None:
    parser.epilog = (
        "Credentials come from --credentials, else from the provider's usual variables, such as AWS_ACCESS_KEY_ID, "
        "else from a prompt."
    )
    parser.add_argument("name", metavar="NAME", help="for --bucket and `rota cp`")
    parser.add_argument("url", metavar="URL", help="s3://BUCKET[/PREFIX], gs://BUCKET or az://CONTAINER")
    parser.add_argument("--endpoint", metavar="URL", help="of a store that is not the provider's own, such as MinIO")
    parser.add_argument("--region")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--credentials", metavar="FILE", help="as the provider gave them; - is stdin")
    source.add_argument("--public", action="store_true", help="it needs no credentials, and is only read")
    parser.add_argument("--team", action="append", default=[], help="open it only to these teams")
    parser.add_argument("--user", action="append", default=[], help="and to these users (default: everyone)")
    parser.flag("--read-only", help="nobody may write to it")
    parser.flag("--copy", help="copy it in and out, even where it could be mounted")
    parser.flag("--expose-key", help="allow it on clusters too, where a run's owner can get at its key")
    parser.flag("--replace", help="take the place of the bucket of this name")
    parser.flag("--no-check", help="add it without trying it first")
    args = parser.parse()
    provider = Location.parse(args.url, args.endpoint, args.region).provider
    new = {
        **{name: getattr(args, name) for name in ("name", "url", "endpoint", "region", "replace")},
        "credentials": {} if args.public else _credentials(provider, args.credentials),
        "teams": _names(args.team),
        "users": _names(args.user),
        "read_only": args.read_only or args.public,
        "copied": args.copy,
        "key_exposed": args.expose_key,
        "check": not args.no_check,
    }
    added = Transport().post("/buckets", new)
    note(f"Added, open to {_audience(added)}. A run mounts it with --bucket {args.name}:/data.")


def bucket_list(parser: Parser) -> None:
    def row(bucket: Json) -> list[object]:
        ways = ["read" if bucket["read_only"] else "read, write", *["copied"] * bucket["copied"]]
        ways += ["key exposed"] * bucket["key_exposed"]
        return [bucket["name"], bucket["url"], bucket["endpoint"], ", ".join(ways), _audience(bucket)]

    header = ["NAME", "URL", "ENDPOINT", "ACCESS", "OPEN TO"]
    print_listing(parser.parse_json_flag(), Transport().get("/buckets"), header, row)


def bucket_remove(parser: Parser) -> None:
    parser.add_argument("name", metavar="NAME")
    name = parser.parse().name
    Transport().delete(f"/buckets/{segment(name)}")
    note("Removed from Rota. What is in the store stays.")


def _names(given: list[str]) -> list[str]:
    return [name.strip() for each in given for name in each.split(",")]


def _audience(bucket: Json) -> str:
    return ", ".join([*(f"team {team}" for team in bucket["teams"]), *bucket["users"]]) or "everyone"


def _credentials(provider: Provider, path: str | None) -> dict[str, str]:
    if provider is Provider.GCS:
        if path := path or os.environ.get("GOOGLE_APPLICATION_CREDENTIALS"):
            return {"service_account_credentials": read_private(path)}
        raise BadInput("Give a service account's JSON key with --credentials FILE, or add --public.")
    if path:
        return credentials_in(provider, read_private(path), quoted(path))
    spellings = _SPELLINGS[provider].items()
    if found := {name: os.environ[usual] for name, (usual, *_) in spellings if os.environ.get(usual)}:
        return found
    needed = list(spellings)[:2]
    if os.isatty(0):
        return {name: ask_privately(name.replace("_", " ").capitalize()) for name, _ in needed}
    variables = " and ".join(usual for _, (usual, *_) in needed)
    raise BadInput(f"No credentials were given. Set {variables}, or add --credentials FILE.")


def credentials_in(provider: Provider, text: str, source: str) -> dict[str, str]:
    names = {spelling: name for name, spellings in _SPELLINGS[provider].items() for spelling in spellings}
    found: dict[str, str] = {}
    for key, value in _pairs(text):
        name = names.get(re.sub(r"\s+", "_", key.strip().upper()))
        if name and value.strip() and found.setdefault(name, value.strip()) != value.strip():
            raise BadInput(f"{source} has more than one {name}. Give a file with only this bucket's.")
    if not found:
        usual = next(iter(names))
        raise BadInput(f"{source} has no credentials for {provider}://. It needs lines like {usual}=VALUE.")
    return found


def _pairs(text: str) -> Iterable[tuple[str, str]]:
    """From JSON, a console's CSV, a connection string, or lines of KEY=VALUE as in a profile or a .env file."""
    lines = [line.strip() for line in text.splitlines()]
    lines = [line for line in lines if line and not line.startswith(("#", ";", "```"))]
    string = r'("(?:[^"\\\0-\37]|\\["\\/]|\\u[0-9a-fA-F]{4})*")'
    if members := re.findall(rf"{string}\s*:\s*{string}", "\n".join(lines)):
        return [(json.loads(key), json.loads(value)) for key, value in members]
    for at, line in enumerate(lines):
        if separator := re.match("(?i)[^=]*?access.?key[^=]*?([,;\t])", line):
            header, *rows = csv.reader(lines[at:], delimiter=separator[1], skipinitialspace=True)
            return [pair for row in rows for pair in zip(header, row, strict=False)]
    setting = r"(?:^|;)\s*(?:(?:export|set)\s+|\$[Ee]nv:)?(\w+)\s*[=:]\s*[\"'“‘]?([^\s;\"'”’]*)"  # noqa: RUF001
    return [pair for line in lines for pair in re.findall(setting, line)]
