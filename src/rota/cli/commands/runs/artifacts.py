"""`rota artifacts`."""

import os
import posixpath
from typing import Any

from rota.cli.output import local_time, note, plain, print_json, print_listing
from rota.cli.parsing import Parser
from rota.cli.prompts import confirm_removal
from rota.client.artifacts import add, chosen, fetch, remove
from rota.client.calls import run_path
from rota.client.transport import Transport
from rota.model.errors import NotFound, quoted
from rota.model.words import counted, format_size, listed


def artifacts(parser: Parser) -> None:
    parser.epilog = "An array's id means each of its tasks that has ended, in a folder of its own."
    parser.add_argument("id", metavar="ID")
    parser.add_argument("names", metavar="NAME", nargs="*", default=[], help="only these files or folders")
    parser.add_argument("--to", metavar="FOLDER", help="fetch them there, in place of files of the same names")
    parser.json_flag()
    args, transport = parser.parse_mixed(), Transport()
    found, omissions = chosen(transport, args.id, args.names)
    if not found and not omissions and not args.json:
        note(f"Run {args.id} has no artifacts. They are the files that it writes in $ROTA_OUTPUTS.")
    elif args.to is None:
        print_listing(args.json, found, ["NAME", "SIZE", "MODIFIED"], _row)
    else:
        paths = []
        for each in found:
            folder = os.path.join(args.to or ".", each.get("task", ""))
            paths.append(fetch(transport, each.get("task", args.id), each["name"], folder))
            if not args.json:
                print(plain(paths[-1]), flush=True)
        if args.json:
            print_json(paths)
        note(f"Fetched {counted(len(paths), 'file')}, {format_size(sum(each['size'] for each in found))}.")
    for sentence in omissions:
        note(plain(sentence))
    if args.names and not found:
        raise NotFound(f"Run {args.id} has no artifact {quoted(args.names[0])} that can be fetched.")


def artifacts_add(parser: Parser) -> None:
    parser.epilog = "The run must have started, and may have ended."
    parser.add_argument("id", metavar="ID")
    parser.add_argument("files", metavar="FILE", nargs="+")
    parser.add_argument("--to", metavar="FOLDER", default="", help="a folder in its outputs, which is made if need be")
    parser.flag("--replace", help="write over files of the same names")
    parser.json_flag()
    args, transport = parser.parse_mixed(), Transport()
    names = [posixpath.normpath(posixpath.join(args.to, os.path.basename(file))) for file in args.files]
    for file, name in zip(args.files, names, strict=True):
        add(transport, args.id, file, name, args.replace)
        if not args.json:
            print(plain(name), flush=True)
    if args.json:
        print_json(names)


def artifacts_remove(parser: Parser) -> None:
    parser.epilog = "A run must have ended. An array's id means each of its tasks that has."
    parser.add_argument("ids", metavar="ID", nargs="+")
    parser.flag("-y", "--yes", help="do not ask first")
    args, transport = parser.parse_mixed(), Transport()
    # Check every id first: `artifacts remove 1041 model.pt` must not remove all the outputs of 1041.
    for run in args.ids:
        transport.get(run_path(run))
    if not args.yes:
        confirm_removal(f"all the outputs of {listed(args.ids)}")
    for run in args.ids:
        note(" ".join(remove(transport, run)) or f"The outputs of {run} are removed.")


def _row(artifact: dict[str, Any]) -> list[object]:
    name = posixpath.join(artifact.get("task", ""), artifact["name"])
    return [name, format_size(artifact["size"]), local_time(artifact["modified_at"])]
