"""Lists a folder's entries and writes them to an archive. The same entries give the same bytes.

An entry is a file, a link or a folder, named by its path from the top, with forward slashes.
"""

from __future__ import annotations

import gzip
import hashlib
import os
import stat
import tarfile
from typing import IO, Callable, Iterator, Mapping, NamedTuple, Sequence

CHUNK = 1 << 18
FOLDER = "folder"  # every folder's fingerprint
WAS = "ROTA.was"  # the header that lists the fingerprints of the versions that an entry may replace

_JUNCTION = 0xA0000003  # Windows' link to a folder, which lstat calls a folder
# More than this is mostly weights or data, which gzip takes minutes over and hardly shrinks.
_WORTH_COMPRESSING = 128 << 20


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
    """Yield the entries below `top` in a fixed order, each folder before its contents. No link is followed."""
    folders = [("", top)]
    while folders:
        prefix, folder = folders.pop()
        for name in sorted(os.listdir(folder)):
            path = os.path.join(folder, name)
            try:
                entry = Entry(prefix + name, path, os.lstat(path))
            except FileNotFoundError:  # such as an editor's temporary file
                continue
            if _is_packable(name, entry) and wanted(entry):
                yield entry
                if entry.is_folder:
                    folders.append((f"{entry.name}/", path))


def _is_packable(name: str, entry: Entry) -> bool:
    """Return False for special files, git's folder, bytecode caches and Python environments."""
    if name.lower() in (".git", "__pycache__"):
        return False
    if entry.is_folder:
        return not any(os.path.lexists(os.path.join(entry.path, mark)) for mark in ("pyvenv.cfg", "conda-meta"))
    return stat.S_ISREG(entry.status.st_mode) or stat.S_ISLNK(entry.status.st_mode)


def is_real_folder(status: os.stat_result) -> bool:
    return stat.S_ISDIR(status.st_mode) and getattr(status, "st_reparse_tag", 0) != _JUNCTION


def fingerprint(path: str) -> str | None:
    """Return a string that is the same for the same contents, or None if nothing is at the path."""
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


def pack(
    entries: Sequence[Entry],
    archive: IO[bytes],
    replaces: Mapping[str, Sequence[str]] | None = None,
    progress: Callable[[int, int], None] = lambda *_: None,
) -> None:
    """Write entries to a tar.gz.

    `replaces` has the fingerprints of each name's earlier versions. `progress` is given the bytes done and the total.
    """
    done, total = 0, sum(entry.size for entry in entries)
    packed = gzip.GzipFile("", "wb", int(total <= _WORTH_COMPRESSING), archive, mtime=0)
    with packed, tarfile.open(fileobj=packed, mode="w", format=tarfile.PAX_FORMAT, encoding="utf-8") as tar:
        for entry in entries:
            _add(tar, entry, (replaces or {}).get(entry.name, ()))
            done += entry.size
            progress(done, total)


def _add(tar: tarfile.TarFile, entry: Entry, was: Sequence[str]) -> None:
    member = tarfile.TarInfo(entry.name)
    member.mode = 0o755 if os.name == "nt" else entry.status.st_mode & 0o777  # Windows marks no script as runnable
    member.pax_headers = {WAS: " ".join(was)} if was else {}
    if entry.is_folder:
        member.type = tarfile.DIRTYPE
        tar.addfile(member)
    elif stat.S_ISLNK(entry.status.st_mode):
        member.type, member.linkname = tarfile.SYMTYPE, os.readlink(entry.path).replace(os.sep, "/")
        tar.addfile(member)
    else:
        with open(entry.path, "rb") as file:
            status = os.fstat(file.fileno())
            member.size, member.mtime = status.st_size, int(status.st_mtime)
            tar.addfile(member, file)
