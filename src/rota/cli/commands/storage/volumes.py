"""`rota volume`."""

from __future__ import annotations

from urllib.parse import quote

from rota.cli.output import note, print_json, print_listing
from rota.cli.parsing import Parser
from rota.cli.prompts import confirm_removal, once_confirmed
from rota.client.transport import Transport
from rota.model.storage.volumes import volume_name
from rota.model.words import format_size

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rota.wire.storage import VolumeView


def volume_create(parser: Parser) -> None:
    parser.add_argument("name", metavar="NAME")
    parser.add_argument("--size", required=True, help="such as 100G")
    parser.add_argument("--pool", help="where to make it; its runs go there")
    parser.add_argument("--team", help="whose members may use it, or none (default: your first)")
    parser.json_flag()
    args = parser.parse()
    volume: VolumeView = Transport().post(
        "/volumes", {key: getattr(args, key) for key in ("name", "size", "pool", "team")}
    )
    whose = f", for team {volume['team']}" if volume["team"] else ""
    _report(
        volume, args.json, f"is made in pool {volume['pool']}{whose}. Attach it with --volume {volume['name']}:/data"
    )


def volume_list(parser: Parser) -> None:
    def row(volume: VolumeView) -> list[object]:
        size = format_size(volume["size"]) + ("" if volume["enforced"] else " (not enforced)")
        runs, cost = ",".join(map(str, volume["runs"])) or None, volume["monthly_cost"] or "free"
        return [volume["name"], volume["pool"], size, volume["user"], volume["team"], runs, cost]

    as_json, header = parser.parse_json_flag(), ["NAME", "POOL", "SIZE", "USER", "TEAM", "RUNS", "MONTHLY"]
    print_listing(as_json, Transport().get("/volumes"), header, row)


def volume_resize(parser: Parser) -> None:
    parser.add_argument("name", metavar="NAME")
    parser.add_argument("bare_size", metavar="SIZE", nargs="?", help="such as 200G")
    parser.add_argument("--size", help="the same")
    parser.json_flag()
    args = parser.parse_mixed()
    if bool(args.size) == bool(args.bare_size):
        parser.error("give its new size once, as in --size 200G")
    _report(Transport().patch(_path(args.name), {"size": args.size or args.bare_size}), args.json, "is resized")


def volume_remove(parser: Parser) -> None:
    parser.add_argument("name", metavar="NAME")
    parser.flag("-y", "--yes", help="do not ask first")
    parser.flag("--force", help="for an admin: forget it even if its pool cannot remove its data")
    args, transport = parser.parse(), Transport()
    name = volume_name(args.name)
    # Ask only about a volume that is listed. The server refuses any other name at once, and says why.
    if not args.yes and any(each["name"] == name for each in transport.get("/volumes")):
        confirm_removal(f"volume {name} and all its data")
    once_confirmed(lambda yes: transport.delete(_path(name), force=args.force or None, confirmed=yes), args.yes)
    note(f"Volume {name} is removed.")


def _path(name: str) -> str:
    return f"/volumes/{quote(volume_name(name))}"


def _report(volume: VolumeView, as_json: bool, outcome: str) -> None:
    if as_json:
        print_json(volume)
    cost = f" It costs {volume['monthly_cost']:g} credits a month." if volume["monthly_cost"] else ""
    note(f"Volume {volume['name']} ({format_size(volume['size'])}) {outcome}.{cost} {volume['note']}".strip())
