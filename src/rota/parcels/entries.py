"""What travels: files, links and folders, each named by its path from the top, with forward slashes."""

from __future__ import annotations

import hashlib
import os
import stat
from typing import IO, Callable, Iterator, NamedTuple

CHUNK = 1 << 18
FOLDER = "folder"  # every folder's fingerprint
WAS = "ROTA.was"  # the header that lists the fingerprints of the versions that an entry may replace

_JUNCTION = 0xA0000003  # Windows' link to a folder, which lstat calls a folder


class Entry(NamedTuple):
    name: str
    path: str
    status: os.stat_result

    @property
    def is_folder(self) -> bool:
        return is_real_folder(self.status)

    @property
    def size(self) -> int:
        return self.status.st_size if stat.S_ISREG(self.status.st_mode) else 0


def walk(top: str, wanted: Callable[[Entry], bool] = lambda _: True) -> Iterator[Entry]:
    """In a fixed order, each folder before its contents. No link is followed."""
    folders = [("", top)]
    while folders:
        prefix, folder = folders.pop()
        for name in sorted(os.listdir(folder)):
            path = os.path.join(folder, name)
            try:
                entry = Entry(prefix + name, path, os.lstat(path))
            except FileNotFoundError:  # such as an editor's passing file
                continue
            if _travels(name, entry) and wanted(entry):
                yield entry
                if entry.is_folder:
                    folders.append((f"{entry.name}/", path))


def _travels(name: str, entry: Entry) -> bool:
    if name.lower() in (".git", "__pycache__"):
        return False
    if entry.is_folder:
        return not any(os.path.lexists(os.path.join(entry.path, mark)) for mark in ("pyvenv.cfg", "conda-meta"))
    return stat.S_ISREG(entry.status.st_mode) or stat.S_ISLNK(entry.status.st_mode)


def is_real_folder(status: os.stat_result) -> bool:
    return stat.S_ISDIR(status.st_mode) and getattr(status, "st_reparse_tag", 0) != _JUNCTION


def fingerprint(path: str) -> str | None:
    """The same for the same contents. None if nothing is there."""
    try:
        status = os.lstat(path)
    except FileNotFoundError:
        return None
    if stat.S_ISLNK(status.st_mode):
        return "link:" + hashlib.sha256(os.fsencode(os.readlink(path))).hexdigest()
    if not stat.S_ISREG(status.st_mode):
        return FOLDER if is_real_folder(status) else "special"
    with open(path, "rb") as file:
        return digest_of(file)


def digest_of(file: IO[bytes]) -> str:
    digest = hashlib.sha256()
    while data := file.read(CHUNK):
        digest.update(data)
    return digest.hexdigest()
