"""Lists a store, and copies files and folders between it and this machine. No file is ever whole in memory.

Works out what `rota cp` means, and carries it out.
"""

from __future__ import annotations

import json
import os
import re
import stat
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from rota.client.addresses import Address
from rota.client.transport import Transport, Upload, segment
from rota.model.errors import BadInput, NotFound, RotaError, quoted
from rota.model.storage.buckets import inner_path

STORES = "A STORE is a bucket's name, or `workspace` or `team` as your runs have them."

_AT_ONCE = 4


@dataclass(frozen=True)
class Place:
    store: str
    path: str = ""
    team: str | None = None
    project: str | None = None

    @classmethod
    def parse(cls, text: str, team: str | None = None, project: str | None = None) -> Place | None:
        """STORE:PATH. None for a path of this machine's, such as C:\\data or ./a:b."""
        if not (match := re.fullmatch(r"([\w-]{2,}):(.*)", text, re.DOTALL)):
            return None
        if match[2].startswith("//") and match[1] in ("s3", "gs", "az", "http", "https"):
            raise BadInput(f"{quoted(text)} is a URL. Name a bucket of `rota bucket list`, as in NAME:PATH.")
        return cls(match[1], inner_path(match[2]), team, project)

    @classmethod
    def require(cls, text: str, team: str | None = None, project: str | None = None) -> Place:
        if place := cls.parse(text, team, project):
            return place
        raise BadInput(f"{quoted(text)} is not STORE:PATH, as in workspace:models. {STORES}")

    def __truediv__(self, name: str) -> Place:
        return replace(self, path=inner_path(f"{self.path}/{name}"))

    def __str__(self) -> str:
        return f"{self.store}:{self.path}"

    @property
    def route(self) -> str:
        return f"/files/{segment(self.store)}"

    def query(self, **more: object) -> dict[str, object]:
        return {"path": self.path, "team": self.team, "project": self.project, **more}


class Move(NamedTuple):
    here: str
    there: Place
    size: int | None  # None for a folder


class Files:
    def __init__(self, address: Address | None = None) -> None:
        self._address, self._given_up = address, False
        self._transports: dict[int, Transport] = {}  # by thread

    @property
    def _transport(self) -> Transport:
        if (thread := threading.get_ident()) not in self._transports:
            self._transports[thread] = Transport(self._address)
        return self._transports[thread]

    def close(self) -> None:
        for transport in self._transports.values():
            transport.close()

    def size(self, place: Place) -> int | None:
        """None for a folder."""
        size: int | None = self._transport.call("GET", place.route, None, place.query(), repeatable=True)["size"]
        return size

    def is_folder(self, place: Place) -> bool:
        with suppress(NotFound):
            return self.size(place) is None
        return False

    def entries(
        self, place: Place, recursive: bool = False, skipped: Callable[[str], None] = lambda _: None
    ) -> Iterator[dict[str, Any]]:
        """`skipped` is given each name that is neither a file nor a folder of the store's own."""
        rest, query = b"", place.query(recursive=recursive, left_out=True)
        for data in self._transport.stream("GET", f"{place.route}/entries", None, query):
            *lines, rest = (rest + data).split(b"\n")
            for entry in map(json.loads, lines):
                if "left_out" in entry:
                    skipped(f"{place}{'/' if place.path else ''}{entry['path']}")
                else:
                    yield entry

    def read(self, place: Place) -> Iterator[bytes]:
        return self._transport.stream("GET", f"{place.route}/content", None, place.query())

    def remove(self, place: Place, recursive: bool = False) -> None:
        self._transport.call("DELETE", place.route, None, place.query(recursive=recursive), repeatable=False)

    def to_upload(self, here: str, there: Place, skipped: Callable[[str], None]) -> Iterator[Move]:
        """A link to a file stands for that file. Below the top, a link to a folder is skipped."""
        about = os.stat(here)
        if stat.S_ISREG(about.st_mode):
            yield Move(here, there, about.st_size)
        elif not stat.S_ISDIR(about.st_mode):
            raise BadInput(f"{quoted(here)} is neither a file nor a folder.")
        elif not (entries := sorted(os.scandir(here), key=lambda entry: entry.name)):
            yield from [Move(here, there, None)] * bool(there.path)
        else:
            for entry in entries:
                if os.path.isfile(entry.path) or entry.is_dir(follow_symlinks=False):
                    yield from self.to_upload(entry.path, there / entry.name, skipped)
                else:
                    skipped(entry.path)

    def to_download(self, there: Place, size: int | None, here: str, skipped: Callable[[str], None]) -> Iterator[Move]:
        yield Move(here, there, size)
        for entry in list(self.entries(there, True, skipped)) if size is None else ():
            yield Move(below(here, entry["path"]), there / entry["path"], entry["size"])

    def upload(self, moves: Sequence[Move], progress: Callable[[int], None]) -> None:
        """`progress` is given the bytes done so far, from any thread."""
        self._in_parallel(self._upload, moves, progress)

    def download(self, moves: Sequence[Move], progress: Callable[[int], None]) -> None:
        self._in_parallel(self._download, moves, progress)

    def _in_parallel(
        self,
        work: Callable[[Move, Callable[[int], None]], None],
        moves: Sequence[Move],
        progress: Callable[[int], None],
    ) -> None:
        total, lock = 0, threading.Lock()

        def carry(move: Move) -> None:
            counted = 0

            def reached(done: int) -> None:
                nonlocal total, counted
                if self._given_up:
                    raise RotaError("It was given up.")
                with lock:
                    total, counted = total + done - counted, done
                    progress(total)

            reached(0)
            work(move, reached)

        self._given_up = False
        with ThreadPoolExecutor(_AT_ONCE) as threads:
            try:
                for future in as_completed([threads.submit(carry, move) for move in moves]):
                    future.result()
            finally:
                self._given_up = True

    def _upload(self, move: Move, reached: Callable[[int], None]) -> None:
        route, query = f"{move.there.route}/content", move.there.query()
        if move.size is None:
            self._transport.call("PUT", route, b"", query | {"path": f"{move.there.path}/"}, repeatable=True)
            return
        with open(move.here, "rb") as file:

            def sent(done: int, size: int) -> None:
                if os.fstat(file.fileno()).st_size != size:
                    raise RotaError(f"{quoted(move.here)} changed while it was being sent. Copy it again.")
                reached(done)

            self._transport.call("PUT", route, Upload(file, sent), query, repeatable=True)

    def _download(self, move: Move, reached: Callable[[int], None]) -> None:
        os.makedirs(move.here if move.size is None else os.path.dirname(move.here) or ".", exist_ok=True)
        if move.size is None:
            return
        draft = os.path.join(os.path.dirname(move.here), f".rota-{os.urandom(8).hex()}")
        try:
            with open(draft, "xb") as file:
                for data in self.read(move.there):
                    file.write(data)
                    reached(file.tell())
                if file.tell() != move.size:
                    raise RotaError(f"{move.there} changed while it was being fetched. Copy it again.")
            os.replace(draft, move.here)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(draft)


def below(folder: str, name: str) -> str:
    """A name from a store must stay in the folder that it is fetched to."""
    parts = name.split("/")
    if any(part in ("", ".", "..") or (os.name == "nt" and re.search(r"[\\:]", part)) for part in parts):
        raise RotaError(f"The store has {quoted(name)}, which cannot be the name of a file here.")
    return os.path.join(folder, *parts)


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
