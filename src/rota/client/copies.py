"""Works out what `rota cp` means, and carries it out."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from rota.client.files import Files, Move, Place, below
from rota.model.errors import BadInput, NotFound, RotaError, quoted


def copy(
    files: Files,
    sources: Sequence[str],
    target: str,
    *,
    team: str | None = None,
    project: str | None = None,
    skipped: Callable[[str], None] = lambda _: None,
    progress: Callable[[int, int], None] = lambda *_: None,
) -> list[int]:
    """One side is STORE:PATH. Gives the size of each file that was copied."""
    *places, there = (Place.parse(text, team, project) for text in (*sources, target))
    if there and any(places):
        raise BadInput("Both sides are stores. Fetch it to this machine first, or copy it in a run that mounts both.")
    if not (there or all(places)):
        raise BadInput("One side must be a store, with a colon, as in `rota cp model.pt workspace:models/`.")
    inside = len(sources) > 1 or target.endswith(("/", os.sep))
    try:
        if there:
            moves = _uploads(files, sources, there, inside, skipped)
            _require_no_clash(files, moves)
        else:
            moves = _downloads(files, list(filter(None, places)), target, inside, skipped)
        sizes = [move.size for move in moves if move.size is not None]
        total = sum(sizes)
        (files.upload if there else files.download)(moves, lambda done: progress(done, total))
    except OSError as error:
        kind = NotFound if isinstance(error, FileNotFoundError) else RotaError
        raise kind(f"{quoted(str(error.filename2 or error.filename or target))}: {error.strerror}.") from None
    return sizes


def _uploads(
    files: Files, sources: Sequence[str], target: Place, inside: bool, skipped: Callable[[str], None]
) -> list[Move]:
    moves: list[Move] = []
    for source in sources:
        goes_inside = inside or not target.path or (os.path.isfile(source) and files.is_folder(target))
        name = os.path.basename(source.rstrip("/" + os.sep))
        moves += files.to_upload(source, target / name if goes_inside and name != ".." else target, skipped)
    return moves


def _downloads(
    files: Files, sources: list[Place], target: str, inside: bool, skipped: Callable[[str], None]
) -> list[Move]:
    moves: list[Move] = []
    for source in sources:
        try:
            size, name = files.size(source), source.path.rpartition("/")[2]
        except NotFound as error:
            hint = "\nA store's names take no wildcards. Name each file, or their folder." * ("*" in source.path)
            raise NotFound(f"{error}{hint}") from None
        goes_inside = inside or os.path.basename(target) in (".", "..") or (size is not None and os.path.isdir(target))
        moves += files.to_download(source, size, below(target, name) if goes_inside and name else target, skipped)
    return moves


def _require_no_clash(files: Files, moves: Sequence[Move]) -> None:
    """An object store would take a file and a folder of one name, and then hide one of them."""
    wanted: defaultdict[str, dict[str, bool]] = defaultdict(dict)  # by folder: whether each name in it is a folder
    for move in moves:
        path, is_folder = move.there.path, move.size is None
        while path:
            path, _, name = path.rpartition("/")
            wanted[path][name], is_folder = is_folder, True
    folders = [replace(move.there, path="") for move in moves[:1]]
    for folder in folders:
        names = wanted[folder.path]
        for name, is_folder in _kinds(files, folder, list(names)).items():
            if is_folder != names[name]:
                has, sent = ("folder", "file") if is_folder else ("file", "folder")
                raise BadInput(
                    f"{quoted(str(folder / name))} is a {has}, so a {sent} cannot have its name. Nothing was copied.\n"
                    "Choose another name, or use `rota files remove` first."
                )
            if is_folder:
                folders.append(folder / name)


def _kinds(files: Files, folder: Place, names: list[str]) -> dict[str, bool]:
    """Whether each of those that exist is a folder. One name is not worth listing a folder that may be huge."""
    with suppress(NotFound):
        if len(names) == 1:
            return {names[0]: files.size(folder / names[0]) is None}
        found = {entry["path"]: entry["size"] is None for entry in files.entries(folder)}
        return {name: found[name] for name in names if name in found}
    return {}
