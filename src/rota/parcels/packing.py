"""Writes entries to an archive. The same entries give the same bytes."""

from __future__ import annotations

import gzip
import os
import stat
import tarfile
from typing import IO, Callable, Mapping, Sequence

from rota.parcels.entries import WAS, Entry

# More than this is mostly weights or data, which gzip takes minutes over and hardly shrinks.
_WORTH_COMPRESSING = 128 << 20


def pack(
    entries: Sequence[Entry],
    archive: IO[bytes],
    replaces: Mapping[str, Sequence[str]] | None = None,
    progress: Callable[[int, int], None] = lambda *_: None,
) -> None:
    """`replaces` has the fingerprints of each name's earlier versions. `progress` is given bytes done, and in all."""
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
