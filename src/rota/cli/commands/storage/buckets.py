"""`rota bucket`."""

from __future__ import annotations

import os

from rota.cli.commands.storage.secrets import ask_privately, read_private
from rota.cli.output import note, print_listing
from rota.cli.prompts import once_confirmed
from rota.client.transport import Transport, segment
from rota.model.errors import BadInput, quoted
from rota.model.storage.buckets import SPELLINGS, Location, Provider, credentials_in

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rota.cli.parsing import Parser
    from rota.wire.storage import BucketView

# The field, then the flag that turns it on with its help, then the flag that turns it off with its help.
_SWITCHES = (
    ("read_only", "--read-only", "nobody may write to it", "--writable", "allow writes"),
    ("copied", "--copy", "copy it in and out, even where it could be mounted", "--no-copy", "mount it where possible"),
    (
        "key_exposed",
        "--expose-key",
        "allow it on clusters too, where a run's owner can get at its key",
        "--no-expose-key",
        "keep it off clusters",
    ),
)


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
    parser.add_argument("--team", action="append", help="open it only to these teams")
    parser.add_argument("--user", action="append", help="and to these users (default: everyone)")
    parser.flag("--everyone", help="with --replace: open it to everyone")
    for field, on, does, off, undoes in _SWITCHES:
        pair = parser.add_mutually_exclusive_group()
        pair.add_argument(on, dest=field, action="store_const", const=True, help=does)
        pair.add_argument(off, dest=field, action="store_const", const=False, help=f"with --replace: {undoes}")
    parser.flag("--replace", help="change the bucket of this name, as for a new key; options that are left out stay")
    parser.flag("--no-check", help="add it without trying it first")
    args = parser.parse()
    if args.everyone and (args.team or args.user):
        raise BadInput("--everyone cannot go with --team or --user.")
    if args.public and args.read_only is False:
        raise BadInput("A bucket that is --public is only read, so it cannot be --writable.")
    provider = Location.parse(args.url, args.endpoint, args.region).provider
    new = {
        **{name: getattr(args, name) for name in ("name", "url", "endpoint", "region", "copied", "key_exposed")},
        "credentials": {} if args.public else _credentials(provider, args.credentials),
        "teams": [] if args.everyone else _names(args.team, args.replace and any(args.user or ())),
        "users": [] if args.everyone else _names(args.user, args.replace and any(args.team or ())),
        "read_only": args.public or args.read_only,
        "replace": args.replace,
        "check": not args.no_check,
    }
    added: BucketView = Transport().post("/buckets", {name: value for name, value in new.items() if value is not None})
    state = f"open to {_audience(added)}{', read-only' if added['read_only'] else ''}"
    note(f"Added, {state}. A run mounts it with --bucket {args.name}:/data.")


def bucket_list(parser: Parser) -> None:
    def row(bucket: BucketView) -> list[object]:
        access = ["read" if bucket["read_only"] else "read, write"]
        if bucket["copied"]:
            access.append("copied")
        if bucket["key_exposed"]:
            access.append("key exposed")
        return [bucket["name"], bucket["url"], bucket["endpoint"], ", ".join(access), _audience(bucket)]

    header = ["NAME", "URL", "ENDPOINT", "ACCESS", "OPEN TO"]
    print_listing(parser.parse_json_flag(), Transport().get("/buckets"), header, row)


def bucket_remove(parser: Parser) -> None:
    parser.add_argument("name", metavar="NAME")
    parser.flag("-y", "--yes", help="do not ask first if a workflow or a service names it")
    args, transport = parser.parse(), Transport()
    once_confirmed(lambda yes: transport.delete(f"/buckets/{segment(args.name)}", confirmed=yes), args.yes)
    note("Removed from Rota. What is in the store stays.")


def _names(given: list[str] | None, may_be_empty: bool) -> list[str] | None:
    """Return the names in repeated, comma-separated options. None keeps the list that the bucket has.

    An empty name clears the list if it `may_be_empty`, which is when the other list, of teams or users, is given.
    """
    if given is None:
        return None
    if given == [""] and may_be_empty:
        return []
    return [name.strip() for each in given for name in each.split(",")]


def _audience(bucket: BucketView) -> str:
    return ", ".join([*(f"team {team}" for team in bucket["teams"]), *bucket["users"]]) or "everyone"


def _credentials(provider: Provider, path: str | None) -> dict[str, str]:
    """Return a bucket's credentials from a file, else the provider's variables, else a prompt."""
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
