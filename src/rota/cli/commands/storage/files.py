"""`rota cp`, `files` and `workspace`."""

from __future__ import annotations

import sys

from rota.cli.output import local_time, note, print_listing
from rota.cli.parsing import Parser
from rota.client.files import STORES, Files, Place, copy
from rota.client.transport import Transport
from rota.client.uploads import progress_line
from rota.model.errors import BadInput, quoted
from rota.model.words import counted, format_size

TYPE_CHECKING = False
if TYPE_CHECKING:
    import argparse

    from rota.cli.parsing import Parser
    from rota.wire.storage import EntryView, WorkspaceView


def cp(parser: Parser) -> None:
    parser.epilog = f"One side is STORE:PATH. {STORES} A folder is copied whole, and no file is ever deleted."
    parser.add_argument("sources", metavar="SOURCE", nargs="+")
    parser.add_argument("target", metavar="TARGET", help="ending in /, it is the folder to put them in; - is stdout")
    parser.flag("-r", "--recursive", help="is taken for granted")
    args = _parse(parser)
    if args.target == "-":
        _write_to_stdout([Place.require(text, args.team, args.project) for text in args.sources])
        return
    with progress_line("Copying") as show:
        sizes = copy(
            Files(),
            args.sources,
            args.target,
            team=args.team,
            project=args.project,
            skipped=_note_skipped,
            progress=show,
        )
    note(f"Copied {counted(len(sizes), 'file')}, {format_size(sum(sizes))}.")


def files(parser: Parser) -> None:
    def row(entry: EntryView) -> list[object]:
        name = entry["path"] or place.path
        if entry["size"] is None:
            return [None, None, f"{name}/"]
        return [format_size(entry["size"]), local_time(entry["modified_at"]), name]

    parser.epilog = STORES
    parser.add_argument("place", metavar="STORE:PATH", nargs="?", default="workspace:")
    parser.flag("-r", "--recursive", help="list what is in its folders too")
    parser.json_flag()
    args = _parse(parser)
    # Without a colon, take STORE/PATH as --bucket does, or /workspace/PATH as a run sees it.
    store, _, path = args.place.lstrip("/").partition("/")
    place = Place.require(args.place if ":" in args.place else f"{store}:{path}", args.team, args.project)
    entries: list[EntryView] = sorted(
        Files().entries(place, args.recursive, _note_skipped), key=lambda entry: entry["path"]
    )
    print_listing(args.json, entries, ["SIZE", "MODIFIED", "NAME"], row)


def files_remove(parser: Parser) -> None:
    parser.epilog = STORES
    parser.add_argument("places", metavar="STORE:PATH", nargs="+")
    parser.flag("-r", "--recursive", help="a folder, with all that is in it")
    args = _parse(parser)
    for place in [Place.require(text, args.team, args.project) for text in args.places]:
        Files().remove(place, args.recursive)


def workspace_list(parser: Parser) -> None:
    def row(workspace: WorkspaceView) -> list[object]:
        return [workspace.get("team"), workspace.get("user"), workspace.get("source")]

    print_listing(parser.parse_json_flag(), Transport().get("/workspaces"), ["TEAM", "USER", "WHERE"], row)


def workspace_set(parser: Parser) -> None:
    whose = parser.add_mutually_exclusive_group(required=True)
    whose.add_argument("--team")
    whose.add_argument("--user", help="for the runs of theirs that have no team")
    parser.add_argument(
        "source", metavar="FOLDER", help="on a shared filesystem, or BUCKET:FOLDER; none is the server's own"
    )
    args = parser.parse()
    Transport().patch("/workspaces", {"team": args.team, "user": args.user, "source": args.source})
    note("Runs that start from now on have it. No file was moved.")
    if args.source.strip().startswith("/"):
        note("The folder is neither made nor checked now. A run that cannot open it on its node will not start.")


def _note_skipped(path: str) -> None:
    note(f"Skipped {quoted(path)}, which is neither a file nor a real folder, or leads out of its store.")


def _parse(parser: Parser) -> argparse.Namespace:
    parser.add_argument("--team", help="whose workspace is meant (default: your first team's)")
    parser.add_argument("--project", help="mean this project's workspace")
    return parser.parse()


def _write_to_stdout(places: list[Place]) -> None:
    store = Files()
    for place in places:
        if store.size(place) is None:
            raise BadInput(f"{quoted(str(place))} is a folder, and only files can go to stdout.")
        sys.stdout.buffer.writelines(store.read(place))
