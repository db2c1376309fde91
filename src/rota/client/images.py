"""Sends a local Dockerfile, and the files that it copies, to the server to be built."""

from __future__ import annotations

import binascii
import json
import os
import re
import shlex
from pathlib import Path

from rota.client.transport import Interrupted, Transport, segment
from rota.model.errors import BY_CODE, BadInput, RotaError, TooLarge, quoted
from rota.model.sizes import MAX_BUILD, MAX_BUILD_FILES
from rota.model.text import decode

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from rota.client.calls import Json
    from rota.wire.storage import ImageView

_LONGEST_SOURCE = 1024


def read_dockerfile(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return decode(file.read(1 << 20))
    except OSError as error:
        raise BadInput(f"{path} cannot be read: {error.strerror}.") from None


def build(
    transport: Transport, name: str, dockerfile: str, folder: Path, show: Callable[[str], object], **options: object
) -> ImageView:
    """Build an image and return it.

    COPY takes its files from `folder`, and `show` is called with the build's output.
    """
    body, rest = {"dockerfile": dockerfile, "files": _files(dockerfile, folder), **options}, b""
    for data in transport.stream("PUT", f"/images/{segment(name)}", body, {}):
        *lines, rest = (rest + data).split(b"\n")
        for message in map(json.loads, lines):
            if "error" in message:
                raise BY_CODE.get(message["error"], RotaError)(message["message"])
            if "image" in message:
                image: ImageView = message["image"]
                return image
            show(message["text"])
    raise Interrupted(f"The server stopped before {name} was built.")


def _files(dockerfile: str, folder: Path) -> list[Json]:
    """Read only the files that the Dockerfile copies, since a project's folder may hold its data too."""
    found: dict[Path, Json] = {}
    bytes_left = MAX_BUILD
    for source in dict.fromkeys(_sources(dockerfile)):
        for path in _matching_files(folder, source):
            if path in found:
                continue
            try:
                with path.open("rb") as file:
                    data = file.read(bytes_left + 1)
            except OSError as error:
                raise BadInput(f"{path} cannot be read: {error.strerror}.") from None
            if (bytes_left := bytes_left - len(data)) < 0 or len(found) == MAX_BUILD_FILES:
                raise TooLarge(
                    f"The Dockerfile copies more than the limit of {MAX_BUILD >> 20}M in {MAX_BUILD_FILES} files.\n"
                    "Copy only what the build needs. A container sees the whole project at /workspace."
                )
            name, content = path.relative_to(folder).as_posix(), binascii.b2a_base64(data, newline=False).decode()
            found[path] = {"path": name, "content": content, "executable": os.access(path, os.X_OK)}
    return list(found.values())


def _sources(dockerfile: str) -> Iterator[str]:
    """Yield the local sources of the Dockerfile's COPY and ADD instructions."""
    joined = re.sub(r"\\[ \t]*\n(?:[ \t]*(?:#.*)?\n)*", "", dockerfile)
    for flags, rest in re.findall(r"(?im)^[ \t]*(?:COPY|ADD)[ \t]+((?:--\S+[ \t]+)*)(.*)", joined):
        try:
            words = json.loads(rest) if rest.startswith("[") else shlex.split(rest)
        except (ValueError, RecursionError):
            words = rest.split()
        if "--from=" not in flags:
            yield from (str(word) for word in words[:-1] if not re.search("^<<|://|^git@", str(word)))


def _matching_files(folder: Path, source: str) -> Iterator[Path]:
    pattern = os.path.normpath(source.lstrip("/"))
    if pattern.split(os.sep)[0] == "..":
        raise BadInput(f"The Dockerfile copies {quoted(source)}, which is outside {folder}.")
    if len(pattern) > _LONGEST_SOURCE:
        raise BadInput(f"The Dockerfile copies {quoted(source)}, which is too long to be a file's name.")
    try:
        matches = [folder] if pattern == "." else sorted(folder.glob(re.sub(r"\*+", "*", pattern)))
    except (OSError, ValueError, RecursionError):  # no file can have such a name
        matches = []
    if not matches and not re.search(r"[*?\[]", pattern):
        raise BadInput(f"The Dockerfile copies {quoted(source)}, which is not in {folder}.")
    for match in matches:
        if match.is_file():
            yield match
        for parent, folders, names in os.walk(match):
            folders[:] = sorted(name for name in folders if name != ".git")
            yield from (path for name in sorted(names) if (path := Path(parent, name)).is_file())
