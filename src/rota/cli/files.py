"""`rota cp` and `rota files`."""

from __future__ import annotations

import os

from rota.cli.display import local_time, note, print_listing
from rota.client.files import Files, Move, Place, below
from rota.client.shipping import progress_line
from rota.model.errors import BadInput, NotFound, RotaError, quoted
from rota.model.words import counted, format_size

TYPE_CHECKING = False
if TYPE_CHECKING:
    import argparse

    from rota.cli.parsing import Parser
    from rota.client.calls import Json

_STORES = "A STORE is a bucket's name, or `workspace` or `team` as your runs have them."


def cp(parser: Parser) -> None:
    parser.epilog = f"One side is STORE:PATH. {_STORES} A folder is copied whole, and no file is ever deleted."
    parser.add_argument("sources", metavar="SOURCE", nargs="+")
    parser.add_argument("target", metavar="TARGET", help="ending in /, it is the folder to put them in")
    parser.flag("-r", "--recursive", help="is taken for granted")
    args, files = _parse(parser), Files()
    *sources, target = (Place.parse(text, args.team, args.project) for text in (*args.sources, args.target))
    if any(sources) if target else not all(sources):
        parser.error("copy between this machine and a store, as in `rota cp model.pt workspace:models/`")
    inside = len(sources) > 1 or args.target.endswith(("/", os.sep))
    try:
        if target:
            moves = _uploads(files, args.sources, target, inside)
        else:
            moves = _downloads(files, list(filter(None, sources)), args.target, inside)
        sizes = [move.size for move in moves if move.size is not None]
        total = sum(sizes)
        with progress_line("Copying") as show:
            (files.upload if target else files.download)(moves, lambda done: show(done, total))
    except OSError as error:
        kind = NotFound if isinstance(error, FileNotFoundError) else RotaError
        raise kind(f"{quoted(str(error.filename2 or error.filename or args.target))}: {error.strerror}.") from None
    note(f"Copied {counted(len(sizes), 'file')}, {format_size(total)}.")


def files(parser: Parser) -> None:
    def row(entry: Json) -> list[object]:
        name = entry["path"] or place.path
        if entry["size"] is None:
            return [None, None, f"{name}/"]
        return [format_size(entry["size"]), local_time(entry["modified_at"]), name]

    parser.epilog = _STORES
    parser.add_argument("place", metavar="STORE:PATH", nargs="?", default="workspace:")
    parser.flag("-r", "--recursive", help="list what is in its folders too")
    parser.json_flag()
    args = _parse(parser)
    place = _place(args.place if ":" in args.place else f"{args.place}:", args)
    entries = sorted(Files().entries(place, args.recursive), key=lambda entry: entry["path"])
    print_listing(args.json, entries, ["SIZE", "MODIFIED", "NAME"], row)


def files_remove(parser: Parser) -> None:
    parser.epilog = _STORES
    parser.add_argument("places", metavar="STORE:PATH", nargs="+")
    parser.flag("-r", "--recursive", help="a folder, with all that is in it")
    args = _parse(parser)
    for place in [_place(text, args) for text in args.places]:
        Files().remove(place, args.recursive)


def _parse(parser: Parser) -> argparse.Namespace:
    parser.add_argument("--team", help="whose workspace is meant (default: your first team's)")
    parser.add_argument("--project", help="mean this project's workspace")
    return parser.parse()


def _place(text: str, args: argparse.Namespace) -> Place:
    if place := Place.parse(text, args.team, args.project):
        return place
    raise BadInput(f"{quoted(text)} is not STORE:PATH, as in workspace:models. {_STORES}")


def _uploads(files: Files, sources: list[str], target: Place, inside: bool) -> list[Move]:
    def skipped(path: str) -> None:
        note(f"Skipped {quoted(path)}, which is neither a file nor a real folder.")

    moves: list[Move] = []
    for source in sources:
        goes_inside = inside or not target.path or (os.path.isfile(source) and files.is_folder(target))
        name = os.path.basename(source.rstrip("/" + os.sep))
        moves += files.to_upload(source, target / name if goes_inside and name != ".." else target, skipped)
    return moves


def _downloads(files: Files, sources: list[Place], target: str, inside: bool) -> list[Move]:
    moves: list[Move] = []
    for source in sources:
        size, name = files.size(source), source.path.rpartition("/")[2]
        goes_inside = inside or os.path.basename(target) in (".", "..") or (size is not None and os.path.isdir(target))
        moves += files.to_download(source, size, below(target, name) if goes_inside and name else target)
    return moves
