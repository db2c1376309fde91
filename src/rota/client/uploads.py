"""Uploads a submit folder to a server that has asked for it, and fetches what the job made there."""

from __future__ import annotations

import os
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice

from rota.archive.ignores import Ignores
from rota.archive.packing import Entry, digest_of, pack, walk
from rota.archive.unpacking import Unpacked, unpack
from rota.client.calls import run_path
from rota.client.transport import Transport, Upload
from rota.model.errors import BadInput, NeedsFolder, RotaError, TooLarge, quoted
from rota.model.sizes import MAX_FOLDER, MAX_FOLDER_ENTRIES
from rota.model.words import format_size

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Sequence
    from typing import IO, Any

    from rota.client.calls import Json
    from rota.wire.runs import RunView

_HINT = "List what the job does not need in .gitignore or .rotaignore, or give --no-ship."


def submit_with_folders(transport: Transport, wanted: Sequence[Json], post: Callable[[], Any]) -> Any:
    """Pack and upload the folders of the `wanted` submissions, and call `post` to submit again."""
    with ExitStack() as stack:
        digests, archives = {}, {}
        for job in wanted:
            upload = job["shipment"] = {"folder": job.get("folder", ""), **job.get("shipment", {})}
            folder = upload["folder"]
            if job.get("ship") is False or _holds_home(folder):
                upload["folder"] = ""
                continue
            if folder not in digests:
                archive = stack.enter_context(tempfile.TemporaryFile())
                digests[folder] = _pack(folder, archive)
                archives[digests[folder]] = archive
            upload["parcel"] = digests[folder]
        with suppress(NeedsFolder):  # the server may have them already
            return post()
        for digest, archive in archives.items():
            with progress_line("Sending") as progress:
                transport.call("PUT", f"/parcels/{digest}", Upload(archive, progress), {}, repeatable=True)
        return post()


def _holds_home(folder: str) -> bool:
    """Return whether a folder is or contains the user's home, and say so on a terminal.

    A home is never uploaded: it has its owner's keys, and is where people are when they mean no folder in particular.
    """
    top, home = (os.path.join(os.path.realpath(path), "") for path in (folder, os.path.expanduser("~")))
    if home.startswith(top) and _terminal():
        print("A home folder is never shipped, so the job starts in your home on its pool.", file=sys.stderr)
    return home.startswith(top)


def _pack(folder: str, archive: IO[bytes]) -> str:
    """Pack a folder into `archive`, and return the archive's digest."""
    try:
        entries = list(islice(walk(folder, Ignores(folder).keep), MAX_FOLDER_ENTRIES + 1))
        _require_small(folder, entries)
        with progress_line("Packing") as progress:
            pack(entries, archive, progress=progress)
    except OSError as error:
        if not error.filename:
            raise RotaError(f"The folder could not be packed in {tempfile.gettempdir()}: {error}.") from None
        name = quoted(os.path.relpath(error.filename, folder))
        raise BadInput(f"{name} cannot be read, so the folder cannot be shipped: {error.strerror}.\n{_HINT}") from None
    archive.seek(0)
    return digest_of(archive)


def _require_small(folder: str, entries: list[Entry]) -> None:
    if len(entries) > MAX_FOLDER_ENTRIES:
        fullest = Counter(entry.name.partition("/")[0] for entry in entries if "/" in entry.name).most_common(3)
        where = f" Most are in {', '.join(quoted(name) for name, _ in fullest)}." if fullest else ""
        too_many = f"has more than the limit of {MAX_FOLDER_ENTRIES:,} files"
        raise TooLarge(f"The folder {quoted(folder)} must be shipped, and {too_many}.{where}\n{_HINT}")
    if (size := sum(entry.size for entry in entries)) > MAX_FOLDER:
        largest = sorted(entries, key=lambda entry: -entry.size)[:3]
        raise TooLarge(
            f"The folder {quoted(folder)} must be shipped, and its {format_size(size)} is more than the limit of "
            f"{format_size(MAX_FOLDER)}. Its largest files are "
            f"{', '.join(f'{quoted(entry.name)} ({format_size(entry.size)})' for entry in largest)}.\n{_HINT}"
        )


def fetch(transport: Transport, run: RunView, folder: str | None) -> Unpacked:
    """Download a run's outputs into `folder`.

    With none, use the current folder, which must be the run's: a server does not choose where a client writes.
    """
    upload = run["shipment"]
    if upload and not folder and os.path.realpath(upload["folder"]) != os.path.realpath("."):
        raise BadInput(f"Run {run['id']} was submitted from {upload['folder']!r}. Fetch it there, or give --to FOLDER.")
    with tempfile.TemporaryFile() as archive:
        with progress_line("Fetching") as progress:
            for data in transport.stream("GET", run_path(run["id"], "/outputs"), None, {}):
                archive.write(data)
                progress(archive.tell(), 0)
        archive.seek(0)
        os.makedirs(folder or ".", exist_ok=True)
        return unpack(archive, folder or ".", run["id"])


def _terminal() -> bool:
    return bool(sys.stderr) and sys.stderr.isatty()


@contextmanager
def progress_line(doing: str) -> Iterator[Callable[[int, int], None]]:
    """Show progress on one line of a terminal, and erase it at the end. A total of 0 means unknown."""
    shown, due, terminal = "", 0.0, _terminal()

    def show(done: int, total: int) -> None:
        nonlocal shown, due
        if terminal and time.monotonic() >= due:
            due = time.monotonic() + 0.1
            shown = f"{doing} {format_size(done)}{f' of {format_size(total)}' if total else ''}".ljust(len(shown))
            print(f"\r{shown}", end="", file=sys.stderr, flush=True)

    try:
        yield show
    finally:
        if shown:
            print(f"\r{' ' * len(shown)}\r", end="", file=sys.stderr, flush=True)
