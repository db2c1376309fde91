"""`rota apply`, `get`, `delete`, `template` and `schema`."""

from __future__ import annotations

import binascii
import os
from pathlib import Path

from rota.cli.output import note, plain, print_json, print_table, shorten
from rota.cli.prompts import read_file
from rota.client.transport import Transport, segment
from rota.model.errors import BadInput, TooLarge, quoted
from rota.model.sizes import MAX_MANIFEST, MAX_MANIFESTS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rota.cli.parsing import Parser
    from rota.client.calls import Json
    from rota.wire.manifests import AppliedView, DeletedView, PartView, ResourceView, StatusView

_TEMPLATES = Path(__file__).with_name("templates")
_TEMPLATE_ALIASES = {"compute": "etl", "machine-learning": "ml"}
_WIDEST_SUMMARY = 70


def apply(parser: Parser) -> None:
    _file_option(parser, required=True)
    parser.flag("--lint", help="check it and show what would change, but change nothing")
    parser.json_flag()
    args = parser.parse()
    changes: list[AppliedView] = Transport().post("/resources/apply", _files(args.file), lint=args.lint)
    if args.json:
        return print_json(changes)
    for each in changes:
        would = "would be " if args.lint and each["change"] != "unchanged" else ""
        print(f"{each['type']} {each['name']}: {would}{each['change']}")
        if each["change"] == "changed":
            for line in each["diff"].splitlines():
                print(f"  {plain(line)}")
        for warning in each.get("warnings", ()):
            note(f"Warning: {warning}")
        if status := each.get("status"):
            note(f"It is {status['state']}. {status['summary']}")
            if status.get("warning"):
                note(f"Warning: {status['warning']}")
    return None


def get(parser: Parser) -> None:
    _name_options(parser)
    parser.flag("--yaml", help="print manifests that `rota apply` takes (the default with --name)")
    parser.json_flag()
    args = parser.parse()
    found: list[ResourceView] = Transport().get("/resources", type=args.type, name=args.name)
    if args.json:
        print_json([each["manifest"] | ({"status": each["status"]} if each.get("status") else {}) for each in found])
    elif args.yaml:
        print("---\n".join(each["yaml"] for each in found), end="")
    elif args.name:
        print("---\n".join(each["yaml"] + _as_comments(each.get("status")) for each in found), end="")
    else:
        print_table(
            ["TYPE", "NAME", "STATE", "SUMMARY", "DESCRIPTION"],
            (row for each in found for row in _rows(each)),
            cut=True,
        )


def delete(parser: Parser) -> None:
    parser.usage = "rota delete (-f PATH | -t TYPE -n NAME)"
    _file_option(parser, required=False)
    _name_options(parser)
    parser.json_flag()
    args = parser.parse()
    if args.file and not (args.type or args.name):
        deleted: list[DeletedView] = Transport().post("/resources/delete", _files(args.file))
    elif args.type and args.name and not args.file:
        deleted = Transport().call("DELETE", f"/resources/{segment(args.name)}", None, {"type": args.type}, False)
    else:
        parser.error("give either -f, or both -t and -n")
    if args.json:
        print_json(deleted)
    else:
        for each in deleted:
            note(f"{each['type']} {each['name']}: deleted")


def template(parser: Parser) -> None:
    known = {path.stem: path.read_text() for path in sorted(_TEMPLATES.glob("*.yaml"))}
    parser.add_argument("name", metavar="NAME", nargs="?", help=f"{', '.join(known)} (default: all but task)")
    name = parser.parse().name
    name = _TEMPLATE_ALIASES.get(name, name)
    if name and name not in known:
        raise BadInput(f"There is no template {quoted(name)}. The templates are: {', '.join(known)}.")
    print(known[name] if name else "---\n".join(text for each, text in known.items() if each != "task"), end="")


def schema(parser: Parser) -> None:
    parser.add_argument("type", metavar="TYPE", nargs="?", help="a type of manifest, or task (default: any manifest)")
    parser.json_flag()
    print_json(Transport().get("/resources/schema", type=parser.parse().type))


def _file_option(parser: Parser, required: bool) -> None:
    text = "a YAML file, a folder of them, or - for standard input; repeat it for more"
    parser.add_argument("-f", "--file", metavar="PATH", action="append", required=required, help=text)


def _name_options(parser: Parser) -> None:
    parser.add_argument("-t", "--type", help="such as workflow, service, compute or pool")
    parser.add_argument("-n", "--name")


def _files(paths: list[str]) -> list[Json]:
    """Read the files that the paths name, and the YAML files in the folders that they name, for sending."""
    found: list[str] = []
    for path in paths:
        if not os.path.isdir(path):
            found.append(path)
        for folder, folders, names in os.walk(path):
            folders[:] = sorted(name for name in folders if not name.startswith("."))
            found += sorted(os.path.join(folder, name) for name in names if _is_manifest(name))
            if len(found) > MAX_MANIFESTS:
                raise TooLarge(f"There are more than the limit of {MAX_MANIFESTS} files in {quoted(path)}.")
    return list(map(_file, dict.fromkeys(found)))


def _is_manifest(name: str) -> bool:
    return name.lower().endswith((".yaml", ".yml")) and not name.startswith(".")


def _file(path: str) -> Json:
    return {
        "name": "stdin" if path == "-" else plain(path),
        "content": binascii.b2a_base64(read_file(path, MAX_MANIFEST), newline=False).decode(),
    }


def _rows(resource: ResourceView) -> list[list[object]]:
    """Return a resource's table row, followed by one for each of its parts, such as a workflow's steps."""
    manifest, status = resource["manifest"], resource.get("status")
    state, summary = (status["state"], status["summary"]) if status else (None, _summary(manifest))
    rows: list[list[object]] = [[manifest["type"], manifest["name"], state, summary, manifest.get("description")]]
    if status:
        for part in status["parts"]:
            rows.append(["", f"  {part['name']}", part["state"], shorten(_detail(part), _WIDEST_SUMMARY), ""])
    return rows


def _as_comments(status: StatusView | None) -> str:
    """Format a status as YAML comments, so that the printed manifest can still be applied."""
    if not status:
        return ""
    width = max((len(each["name"]) for each in status["parts"]), default=0)
    parts = (f"  {each['name']:{width}}  {each['state']:10} {_detail(each)}" for each in status["parts"])
    return "".join(f"# {plain(line).rstrip()}\n" for line in (f"{status['state']}: {status['summary']}", *parts))


def _detail(part: PartView) -> str:
    return ": ".join(filter(None, (f"run {part['run']}" if part["run"] else None, part["reason"])))


def _summary(manifest: Json) -> str:
    body = manifest[manifest["type"]]
    if manifest["type"] == "compute":
        body = {
            "pool": body["dataplane"],
            "purpose": body["purpose"],
            "nodes": [":".join(pair) for pair in body.get("nodePool", {}).get("nodeSelector", {}).items()] or "any",
        }
    settings = (f"{key}={','.join(value) if isinstance(value, list) else value}" for key, value in body.items())
    return shorten(" ".join(settings), _WIDEST_SUMMARY)
