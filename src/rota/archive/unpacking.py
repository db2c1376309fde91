"""Unpacks an archive into a folder. The archive is not trusted, and nothing in the folder is lost.

An entry replaces only a version that its header lists. Anything else in its way stays, and the entry is put beside it
under another name. That goes for a link in place of a folder too, so none is followed.
"""

from __future__ import annotations

import errno
import gzip
import itertools
import os
import re
import shutil
import tarfile
import zlib
from contextlib import suppress
from typing import IO, Any, Iterator, NamedTuple

from rota.archive.packing import CHUNK, WAS, fingerprint, is_real_folder
from rota.model.errors import RotaError, quoted
from rota.model.words import counted, listed

_LONGEST_HEADER = 1 << 18
_DIGITS = re.compile(rb"(?<![0-9])[0-9]{1000}")  # older Pythons take minutes over a long run of them
_LONGEST_NAME = 255
_DEEPEST = 200  # Python cannot remove a tree that is much deeper
_OTHER_ON_WINDOWS = r"(?i)[\\:]|[. ]$|^git~\d"  # names that mean some other file there
_DAMAGE = (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError)


class _GuardedFile:
    """A file for tarfile to read, which refuses headers that are too long or too slow to parse."""

    def __init__(self, file: Any) -> None:
        self._file, self.in_header = file, True
        self.last_header = b""
        self.seek, self.tell, self.seekable = file.seek, file.tell, file.seekable

    def read(self, size: int) -> bytes:
        if not self.in_header:
            return bytes(self._file.read(size))
        if not 0 <= size <= _LONGEST_HEADER or _DIGITS.search(header := bytes(self._file.read(size))):
            raise ValueError("not a header")
        self.last_header = header
        return header


def members(file: IO[bytes] | Any) -> Iterator[tuple[tarfile.TarFile, tarfile.TarInfo]]:
    """Yield the members of a tar that is not trusted, and raise TarError for any damage.

    tarfile alone believes the headers, and they can make it loop or fill memory.
    """
    guarded: Any = _GuardedFile(file)
    try:
        with tarfile.open(fileobj=guarded, mode="r:", encoding="utf-8") as tar:
            for member in tar:
                # Rota packs no sparse file, and a few bytes of one could fill a disk.
                if member.size < 0 or tar.offset < member.offset_data or member.issparse():
                    raise tarfile.ReadError("an entry has an impossible size")
                guarded.in_header = False
                yield tar, member
                guarded.in_header = True
            if guarded.last_header != bytes(tarfile.BLOCKSIZE):  # tarfile takes a bad header for the end
                raise tarfile.ReadError("it does not end as an archive does")
    except (ValueError, OverflowError, IndexError, RecursionError):
        raise tarfile.ReadError("a header cannot be read") from None


class Unpacked(NamedTuple):
    files: list[str]  # as they are now called, links included
    set_aside: list[str]  # those of them whose own names were taken

    @property
    def remark(self) -> str:
        if not self.set_aside:
            return ""
        names = listed(map(quoted, self.set_aside), 3)
        return f"So as to replace nothing of yours, {counted(len(self.set_aside), 'output')} took a new name: {names}."


def unpack(archive: IO[bytes], folder: str, run: object) -> Unpacked:
    """Unpack a tar.gz into a folder. `run` goes in the new name of an entry whose own is taken.

    Doing it again changes nothing. An entry that cannot be written does not keep the rest out.
    """
    target, unpacked, failures = _Target(folder, f"rota-{run}"), Unpacked([], []), []
    try:
        with gzip.GzipFile(fileobj=archive, mode="rb") as plain:
            for tar, member in members(plain):
                try:
                    name = target.put(tar, member)
                except (OSError, ValueError, OverflowError) as error:
                    failures.append((member.name, getattr(error, "strerror", None) or error))
                    continue
                if not member.isdir():
                    unpacked.files.append(name)
                    if name != member.name:
                        unpacked.set_aside.append(name)
            while plain.read(CHUNK):  # the checksum is at the end
                pass
    except _DAMAGE as error:
        raise RotaError(f"The archive is damaged: {error}.") from None
    if failures:
        more = f", nor could {len(failures) - 1:,} more" if failures[1:] else ""
        raise RotaError(f"{quoted(failures[0][0])} could not be written{more}: {failures[0][1]}.")
    return unpacked


class _Target:
    def __init__(self, folder: str, tag: str) -> None:
        self._top, self._tag = folder, tag

    def put(self, tar: tarfile.TarFile, member: tarfile.TarInfo) -> str:
        """Write one entry, and return the name that it was given."""
        *parents, last = _parts(member.name)
        folder, taken = self._top, []
        for part in parents:
            taken.append(self._make_folder(folder, part))
            folder = os.path.join(folder, taken[-1])
        if member.isdir():
            last = self._make_folder(folder, last, member.mode & 0o777 | 0o700)
        else:
            last = self._make_file(folder, last, tar, member)
        return "/".join([*taken, last])

    def _make_folder(self, parent: str, name: str, mode: int | None = None) -> str:
        """Make a folder and return the name that it was given. One that is there already keeps its mode."""
        paths = (os.path.join(parent, each) for each in self._names(name))
        path = next(each for each in paths if not os.path.lexists(each) or is_real_folder(os.lstat(each)))
        if not os.path.lexists(path):
            os.mkdir(path)
            if mode:
                os.chmod(path, mode)
        return os.path.basename(path)

    def _make_file(self, folder: str, name: str, tar: tarfile.TarFile, member: tarfile.TarInfo) -> str:
        draft = os.path.join(folder, f".{self._tag}.part")
        with suppress(FileNotFoundError):
            os.unlink(draft)
        try:
            _write(draft, tar, member)
            replaceable = {None, fingerprint(draft), *member.pax_headers.get(WAS, "").split()}
            free = next(
                each
                for each in self._names(name)
                if _fingerprint_if_readable(os.path.join(folder, each)) in replaceable
            )
            os.replace(draft, os.path.join(folder, free))
            return free
        finally:
            with suppress(OSError):
                os.unlink(draft)

    def _names(self, name: str) -> Iterator[str]:
        """Yield the names to try: `model.pt`, `model.rota-1041.pt`, `model.rota-1041-2.pt` and so on."""
        yield name
        stem, suffix = os.path.splitext(name)
        for number in itertools.count(1):
            ending = f".{self._tag}{f'-{number}' if number > 1 else ''}{suffix[:20]}"
            while len(os.fsencode(stem + ending)) > _LONGEST_NAME:
                stem = stem[:-1]
            yield stem + ending


def _parts(name: str) -> list[str]:
    if len(parts := name.split("/")) > _DEEPEST:
        raise OSError(errno.EINVAL, f"It is more than {_DEEPEST} folders deep")
    for part in parts:
        if part.lower() in ("", ".", "..", ".git") or (os.name == "nt" and re.search(_OTHER_ON_WINDOWS, part)):
            raise OSError(errno.EINVAL, "No file in the folder may have that name")
    return parts


def _write(path: str, tar: tarfile.TarFile, member: tarfile.TarInfo) -> None:
    if member.issym():
        os.symlink(member.linkname, path)
    elif member.isreg() and (contents := tar.extractfile(member)):
        with open(path, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            shutil.copyfileobj(contents, file, CHUNK)
        os.utime(path, (member.mtime, member.mtime))
        os.chmod(path, member.mode & 0o777)
    else:
        raise OSError(errno.EINVAL, "It is not a file, a link or a folder")


def _fingerprint_if_readable(path: str) -> str | None:
    try:
        return fingerprint(path)
    except PermissionError:
        return "unreadable"
