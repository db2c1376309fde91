"""Folders that a run is given, and where it sees them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from pathlib import PurePosixPath

from rota.model.errors import BadInput, quoted

WORKSPACE, TEAM = "/workspace", "/team"
MAX_MOUNTS = 32

_LONGEST_PATH = 1000
_OF_THE_SYSTEM = ("/proc", "/sys", "/dev", "/rota")


class MountKind(StrEnum):
    PATH = "path"
    VOLUME = "volume"
    BUCKET = "bucket"


@dataclass(frozen=True, slots=True)
class Mount:
    kind: MountKind
    source: str  # an absolute path on the run's nodes, a volume's name, or a bucket's NAME[/FOLDER]
    target: str
    read_only: bool = False
    standard: bool = False  # Rota adds it to every run. Its folder is made if it is missing.

    @classmethod
    def parse(cls, kind: MountKind, text: str) -> "Mount":
        """Parse SOURCE:TARGET[:ro]. A bucket's folder may follow a colon too, as it does for `rota cp`."""
        parts = text.strip().split(":")
        if kind is MountKind.BUCKET and len(parts) > 2 and parts[2].startswith("/"):
            parts[:2] = ["/".join(parts[:2])]
        mode = parts.pop().lower() if len(parts) == 3 else "rw"
        if len(parts) != 2 or not all(parts) or mode not in ("ro", "rw"):
            form = "HOST:PATH" if kind is MountKind.PATH else "NAME:PATH"
            raise BadInput(f"{quoted(text)} is not {form}, or {form}:ro to only read it.")
        source, target = _source(kind, parts[0]), absolute_path(parts[1])
        of_the_system = any(PurePosixPath(target).is_relative_to(each) for each in _OF_THE_SYSTEM)
        if target == "/" or (of_the_system and not target.startswith("/dev/shm/")):
            raise BadInput(f"Nothing can be mounted at {quoted(target)}. Choose a folder such as /data.")
        return cls(kind, source, target, mode == "ro")

    def __str__(self) -> str:
        text = f"{self.source}:{self.target}"
        if self.read_only:
            return f"{text}:ro"
        return f"{text}:rw" if self.target[-1:].isspace() else text  # or `parse` would strip the space


def has_mount(mounts: Iterable[Mount], kind: MountKind, name: str) -> bool:
    """Return whether one of the mounts is the volume or the bucket of that name, or a folder in it."""
    return any(mount.source.partition("/")[0] == name for mount in of_kind(kind, mounts))


def of_kind(kind: MountKind, mounts: Iterable[Mount]) -> list[Mount]:
    return [mount for mount in mounts if mount.kind is kind]


def distinct(mounts: Iterable[Mount]) -> tuple[Mount, ...]:
    """Return the mounts without repeats. Refuse two at one target, or too many."""
    found: dict[str, Mount] = {}
    for mount in mounts:
        if (other := found.setdefault(mount.target, mount)) != mount:
            raise BadInput(f"{quoted(other.source)} and {quoted(mount.source)} cannot both be at {mount.target}.")
    if len(found) > MAX_MOUNTS:
        raise BadInput(f"A run can have {MAX_MOUNTS} mounts, volumes and buckets, and this has {len(found)}.")
    return tuple(found.values())


def absolute_path(text: str) -> str:
    if not text.startswith("/"):
        raise BadInput(f"{quoted(text)} must be an absolute path.")
    return "/" + _relative_path(text)


def _source(kind: MountKind, text: str) -> str:
    if kind is MountKind.PATH:
        return absolute_path(text)
    name, slash, _ = text.partition("/")
    if not re.fullmatch(r"\w[\w.@-]{0,63}", name) or (slash and kind is MountKind.VOLUME):
        raise BadInput(f"{quoted(text)} is not the name of a {kind}. For a folder of the machine, use --mount.")
    return _relative_path(text)


def _relative_path(text: str) -> str:
    parts = [part for part in text.split("/") if part not in ("", ".")]
    if ".." in parts or not text.isprintable():
        raise BadInput(f"{quoted(text)} cannot have .. or control characters in it.")
    if len(text) > _LONGEST_PATH:
        raise BadInput(f"{quoted(text)} is longer than {_LONGEST_PATH} characters.")
    return "/".join(parts)
