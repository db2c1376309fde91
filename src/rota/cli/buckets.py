"""`rota bucket`."""

from __future__ import annotations

import os

from rota.cli.display import note, print_listing
from rota.cli.secrets import ask_privately, read_private
from rota.client.transport import Transport, segment
from rota.model.buckets import Location, Provider
from rota.model.credentials import SPELLINGS, credentials_in
from rota.model.errors import BadInput, quoted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rota.cli.parsing import Parser
    from rota.client.calls import Json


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
        path = path or os.environ.get("GOOGLE_APPLICATION_CREDENTIALS")
        if not path:
            raise BadInput("Give a service account's JSON key with --credentials FILE, or add --public.")
    if path:
        return credentials_in(provider, read_private(path), quoted(path))
    spellings = SPELLINGS[provider].items()
    if found := {name: os.environ[usual] for name, (usual, *_) in spellings if os.environ.get(usual)}:
        return found
    needed = list(spellings)[:2]
    if os.isatty(0):
        return {name: ask_privately(name.replace("_", " ").capitalize()) for name, _ in needed}
    variables = " and ".join(usual for _, (usual, *_) in needed)
    raise BadInput(f"No credentials were given. Set {variables}, or add --credentials FILE.")
