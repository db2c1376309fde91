"""Submits a build: a local Dockerfile, with the files that it copies."""

from __future__ import annotations

import os
import posixpath
import re
import tempfile
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path

from rota.archive.packing import Entry, digest_of, pack, walk
from rota.client.transport import Transport, Upload, segment
from rota.client.uploads import progress_line
from rota.model.errors import BadInput, NeedsFolder, NotFound, TooLarge
from rota.model.sizes import MAX_FOLDER, MAX_FOLDER_ENTRIES
from rota.model.storage.dockerfiles import needs_of
from rota.model.text import decode
from rota.model.words import format_size

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import IO

    from rota.wire.storage import BuildView, ImageView

_IGNORE_FILE = ".dockerignore"


def read_dockerfile(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return decode(file.read(1 << 20))
    except OSError as error:
        raise BadInput(f"{path} cannot be read: {error.strerror}.") from None


def submit_build(transport: Transport, name: str, dockerfile: str, folder: Path | None, **options: object) -> BuildView:
    """Queue a build, unless the image is up to date. COPY takes its files from `folder`."""
    on_server = transport.address.is_local  # another machine's proxies may be out of the server's reach
    proxies = {key: value for key, value in os.environ.items() if on_server and key.lower().endswith("_proxy")}
    with tempfile.TemporaryFile() as archive:
        context = _pack_context(dockerfile, folder, archive) if folder else None
        body = {"dockerfile": dockerfile, "context": context, "proxies": proxies, **options}

        def post() -> BuildView:
            build: BuildView = transport.post(f"/images/{segment(name)}/builds", body, repeatable=True)
            return build

        with suppress(NeedsFolder):  # the server may have it already
            return post()
        with progress_line("Sending") as progress:
            transport.call("PUT", f"/parcels/{context}", Upload(archive, progress), {}, repeatable=True)
        return post()


def built_by(transport: Transport, build: BuildView) -> ImageView:
    """Return the image that a completed build has made."""
    found: list[ImageView] = transport.get("/images", everyone=bool(build["team"]))  # an admin need not be a member
    for image in found:
        if (image["name"], image["team"]) == (build["name"], build["team"]):
            return image
    raise NotFound(f"{build['name']} was built, and has been deleted since.")


def _pack_context(dockerfile: str, folder: Path, archive: IO[bytes]) -> str | None:
    """Pack the build's context, and return the archive's digest, or None if the build needs no file."""
    try:
        if not (entries := context_entries(dockerfile, folder)):
            return None
        with progress_line("Packing") as progress:
            pack(entries, archive, progress=progress)
    except OSError as error:
        raise BadInput(f"{error.filename or folder} cannot be packed for the build: {error.strerror}.") from None
    archive.seek(0)
    return digest_of(archive)


def context_entries(dockerfile: str, folder: Path) -> list[Entry]:
    """List what the Dockerfile copies and .dockerignore keeps, since a project's folder may hold its data too."""
    sources = needs_of(dockerfile).sources
    if not sources or not folder.is_dir():
        return []
    top = os.path.realpath(folder)
    targets = (os.path.relpath(os.path.realpath(f"{top}/{each}"), top) for each in sources if "\0" not in each)
    wanted = {tuple(_parts(each)) for each in (*sources, *targets, _IGNORE_FILE) if not each.startswith("../")}
    rules = _ignore_rules(folder / _IGNORE_FILE)

    def is_needed(entry: Entry) -> bool:
        path = entry.name.split("/")
        if not any(_matches(pattern, path, or_below=entry.is_folder) for pattern in wanted):
            return False
        # The last rule that matches decides. An ignored folder is entered if a later rule keeps something in it.
        deciding = (keeps for keeps, pattern in reversed(rules) if _matches(pattern, path, keeps and entry.is_folder))
        return entry.name == _IGNORE_FILE or next(deciding, True)

    entries = list(islice(walk(top, is_needed), MAX_FOLDER_ENTRIES + 1))
    if len(entries) > MAX_FOLDER_ENTRIES or sum(entry.size for entry in entries) > MAX_FOLDER:
        raise TooLarge(
            f"The Dockerfile copies more than the limit of {format_size(MAX_FOLDER)} in {MAX_FOLDER_ENTRIES:,} files.\n"
            f"List what the build does not need in {folder / _IGNORE_FILE}. "
            "A container sees the whole project at /workspace."
        )
    return entries


def _ignore_rules(path: Path) -> list[tuple[bool, list[str]]]:
    """Return the rules of a .dockerignore: whether each keeps what it matches, and its pattern."""
    lines = (line.strip() for line in read_dockerfile(path).splitlines()) if path.is_file() else ()
    rules = ((line[0] == "!", _parts(line.lstrip("!").strip())) for line in lines if line and line[0] != "#")
    return [(keeps, pattern) for keeps, pattern in rules if pattern]


def _parts(pattern: str) -> list[str]:
    """Split a pattern of Docker's into one of fnmatch's for each part of a path, or `**` for any number of parts."""
    text = re.sub(r"(?<![^/])\*\*(?=[^/*])", "**/*", pattern.replace("[^", "[!"))
    return [part for part in posixpath.normpath(f"/{text}").split("/") if part]


def _matches(pattern: Sequence[str], path: Sequence[str], or_below: bool) -> bool:
    """Return whether a pattern matches a path or a folder above it, or with `or_below`, could match something in it."""
    reached = {0}  # how many parts of the path the pattern so far can match
    for part in pattern:
        if not reached or (or_below and len(path) in reached):
            break
        if part == "**":
            reached = set(range(min(reached), len(path) + 1))
        else:
            reached = {at + 1 for at in reached if at < len(path) and fnmatchcase(path[at], part)}
    return bool(reached)
