"""Lists a store, and copies files between it and this machine, for `rota cp` and `rota files`.

A store is a bucket or a workspace. No file is ever whole in memory.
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
from typing import TYPE_CHECKING, NamedTuple

from rota.client.addresses import Address
from rota.client.transport import Transport, Upload, segment
from rota.model.errors import BadInput, NotFound, RotaError, quoted
from rota.model.storage.buckets import inner_path

if TYPE_CHECKING:
    from rota.wire.storage import EntryView

STORES = "A STORE is a bucket's name, or `workspace` or `team` as your runs have them."

_THREADS = 4


@dataclass(frozen=True)
class Place:
    """A path in a store."""

    store: str
    path: str = ""
    team: str | None = None
    project: str | None = None

    @classmethod
    def parse(cls, text: str, team: str | None = None, project: str | None = None) -> Place | None:
        """Parse STORE:PATH. Return None for a local path, such as C:\\data or ./a:b."""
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


class Transfer(NamedTuple):
    """One file or folder to upload or download."""

    local: str
    remote: Place
    size: int | None  # None for a folder


class Files:
    """The calls on stores, with a connection for each thread that makes them."""

    def __init__(self, address: Address | None = None) -> None:
        self._address, self._aborted = address, False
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
        """Return a file's size, or None for a folder."""
        size: int | None = self._transport.call("GET", place.route, None, place.query(), repeatable=True)["size"]
        return size

    def is_folder(self, place: Place) -> bool:
        with suppress(NotFound):
            return self.size(place) is None
        return False

    def entries(
        self, place: Place, recursive: bool = False, skipped: Callable[[str], None] = lambda _: None
    ) -> Iterator[EntryView]:
        """Yield a folder's entries. `skipped` is called with each that is neither a file nor a folder of the store."""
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

    def to_upload(self, local: str, remote: Place, skipped: Callable[[str], None]) -> Iterator[Transfer]:
        """Yield the transfers that upload a file or folder.

        A link to a file is followed. Below the top, a link to a folder is skipped.
        """
        status = os.stat(local)
        if stat.S_ISREG(status.st_mode):
            yield Transfer(local, remote, status.st_size)
        elif not stat.S_ISDIR(status.st_mode):
            raise BadInput(f"{quoted(local)} is neither a file nor a folder.")
        elif not (entries := sorted(os.scandir(local), key=lambda entry: entry.name)):
            if remote.path:  # the top of a store always exists
                yield Transfer(local, remote, None)
        else:
            for entry in entries:
                if os.path.isfile(entry.path) or entry.is_dir(follow_symlinks=False):
                    yield from self.to_upload(entry.path, remote / entry.name, skipped)
                else:
                    skipped(entry.path)

    def to_download(
        self, remote: Place, size: int | None, local: str, skipped: Callable[[str], None]
    ) -> Iterator[Transfer]:
        yield Transfer(local, remote, size)
        if size is not None:
            return
        for entry in list(self.entries(remote, True, skipped)):
            yield Transfer(below(local, entry["path"]), remote / entry["path"], entry["size"])

    def upload(self, transfers: Sequence[Transfer], progress: Callable[[int], None]) -> None:
        """Upload in parallel. `progress` is called, from any thread, with the bytes done so far."""
        self._in_parallel(self._upload, transfers, progress)

    def download(self, transfers: Sequence[Transfer], progress: Callable[[int], None]) -> None:
        self._in_parallel(self._download, transfers, progress)

    def _in_parallel(
        self,
        work: Callable[[Transfer, Callable[[int], None]], None],
        transfers: Sequence[Transfer],
        progress: Callable[[int], None],
    ) -> None:
        total, lock = 0, threading.Lock()

        def run_one(transfer: Transfer) -> None:
            counted = 0

            def report(done: int) -> None:
                nonlocal total, counted
                if self._aborted:
                    raise RotaError("It was given up.")
                with lock:
                    total, counted = total + done - counted, done
                    progress(total)

            report(0)
            work(transfer, report)

        self._aborted = False
        with ThreadPoolExecutor(_THREADS) as threads:
            try:
                for future in as_completed([threads.submit(run_one, transfer) for transfer in transfers]):
                    future.result()
            finally:
                self._aborted = True

    def _upload(self, transfer: Transfer, report: Callable[[int], None]) -> None:
        route, query = f"{transfer.remote.route}/content", transfer.remote.query()
        if transfer.size is None:
            self._transport.call("PUT", route, b"", query | {"path": f"{transfer.remote.path}/"}, repeatable=True)
            return
        with open(transfer.local, "rb") as file:

            def sent(done: int, size: int) -> None:
                if os.fstat(file.fileno()).st_size != size:
                    raise RotaError(f"{quoted(transfer.local)} changed while it was being sent. Copy it again.")
                report(done)

            self._transport.call("PUT", route, Upload(file, sent), query, repeatable=True)

    def _download(self, transfer: Transfer, report: Callable[[int], None]) -> None:
        if transfer.size is None:
            os.makedirs(transfer.local, exist_ok=True)
            return
        os.makedirs(os.path.dirname(transfer.local) or ".", exist_ok=True)
        partial = os.path.join(os.path.dirname(transfer.local), f".rota-{os.urandom(8).hex()}")
        try:
            with open(partial, "xb") as file:
                for data in self.read(transfer.remote):
                    file.write(data)
                    report(file.tell())
                if file.tell() != transfer.size:
                    raise RotaError(f"{transfer.remote} changed while it was being fetched. Copy it again.")
            os.replace(partial, transfer.local)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(partial)


def below(folder: str, name: str) -> str:
    """Join a name from a store to a local folder, refusing any name that would lead out of it."""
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
    """Copy to or from STORE:PATH, and return the size of each file that was copied."""
    *places, remote = (Place.parse(text, team, project) for text in (*sources, target))
    if remote and any(places):
        raise BadInput("Both sides are stores. Fetch it to this machine first, or copy it in a run that mounts both.")
    if not (remote or all(places)):
        raise BadInput("One side must be a store, with a colon, as in `rota cp model.pt workspace:models/`.")
    inside = len(sources) > 1 or target.endswith(("/", os.sep))
    try:
        if remote:
            transfers = _uploads(files, sources, remote, inside, skipped)
            _require_no_clash(files, transfers)
        else:
            transfers = _downloads(files, list(filter(None, places)), target, inside, skipped)
        sizes = [transfer.size for transfer in transfers if transfer.size is not None]
        total = sum(sizes)
        run_all = files.upload if remote else files.download
        run_all(transfers, lambda done: progress(done, total))
    except OSError as error:
        kind = NotFound if isinstance(error, FileNotFoundError) else RotaError
        raise kind(f"{quoted(str(error.filename2 or error.filename or target))}: {error.strerror}.") from None
    return sizes


def _uploads(
    files: Files, sources: Sequence[str], target: Place, inside: bool, skipped: Callable[[str], None]
) -> list[Transfer]:
    transfers: list[Transfer] = []
    for source in sources:
        goes_inside = inside or not target.path or (os.path.isfile(source) and files.is_folder(target))
        name = os.path.basename(source.rstrip("/" + os.sep))
        transfers += files.to_upload(source, target / name if goes_inside and name != ".." else target, skipped)
    return transfers


def _downloads(
    files: Files, sources: list[Place], target: str, inside: bool, skipped: Callable[[str], None]
) -> list[Transfer]:
    transfers: list[Transfer] = []
    for source in sources:
        try:
            size, name = files.size(source), source.path.rpartition("/")[2]
        except NotFound as error:
            if "*" not in source.path:
                raise
            raise NotFound(f"{error}\nA store's names take no wildcards. Name each file, or their folder.") from None
        goes_inside = inside or os.path.basename(target) in (".", "..") or (size is not None and os.path.isdir(target))
        transfers += files.to_download(source, size, below(target, name) if goes_inside and name else target, skipped)
    return transfers


def _require_no_clash(files: Files, transfers: Sequence[Transfer]) -> None:
    """Refuse to upload a file where the store has a folder of that name, or the reverse.

    An object store would accept both, and then hide one of them.
    """
    wanted: defaultdict[str, dict[str, bool]] = defaultdict(dict)  # by folder: whether each name in it is a folder
    for transfer in transfers:
        path, is_folder = transfer.remote.path, transfer.size is None
        while path:
            path, _, name = path.rpartition("/")
            wanted[path][name], is_folder = is_folder, True
    folders = [replace(transfer.remote, path="") for transfer in transfers[:1]]
    for folder in folders:  # it grows as subfolders are found
        names = wanted[folder.path]
        for name, is_folder in _existing(files, folder, list(names)).items():
            if is_folder != names[name]:
                has, sent = ("folder", "file") if is_folder else ("file", "folder")
                raise BadInput(
                    f"{quoted(str(folder / name))} is a {has}, so a {sent} cannot have its name. Nothing was copied.\n"
                    "Choose another name, or use `rota files remove` first."
                )
            if is_folder:
                folders.append(folder / name)


def _existing(files: Files, folder: Place, names: list[str]) -> dict[str, bool]:
    """Return, for each of the names that exists in a folder, whether it is a folder itself.

    A single name is looked up directly, since the folder may be huge.
    """
    with suppress(NotFound):
        if len(names) == 1:
            return {names[0]: files.size(folder / names[0]) is None}
        found = {entry["path"]: entry["size"] is None for entry in files.entries(folder)}
        return {name: found[name] for name in names if name in found}
    return {}
