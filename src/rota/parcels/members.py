"""Goes through a tar that is not trusted. tarfile believes its headers, and they can make it loop or fill memory."""

from __future__ import annotations

import re
import tarfile
from typing import IO, Any, Iterator

_LONGEST_HEADER = 1 << 18
_DIGITS = re.compile(rb"(?<![0-9])[0-9]{1000}")  # older Pythons take minutes over a long run of them


class _Measured:
    def __init__(self, file: Any) -> None:
        self._file, self.in_header = file, True
        self.seek, self.tell, self.seekable = file.seek, file.tell, file.seekable

    def read(self, size: int) -> bytes:
        if not self.in_header:
            return bytes(self._file.read(size))
        if not 0 <= size <= _LONGEST_HEADER or _DIGITS.search(header := bytes(self._file.read(size))):
            raise ValueError("not a header")
        return header


def members(file: IO[bytes] | Any) -> Iterator[tuple[tarfile.TarFile, tarfile.TarInfo]]:
    """Raises TarError for any damage."""
    measured: Any = _Measured(file)
    try:
        with tarfile.open(fileobj=measured, mode="r:", encoding="utf-8") as tar:
            for member in tar:
                # Rota packs no sparse file, and a few bytes of one could fill a disk.
                if member.size < 0 or tar.offset < member.offset_data or member.issparse():
                    raise tarfile.ReadError("an entry has an impossible size")
                measured.in_header = False
                yield tar, member
                measured.in_header = True
    except (ValueError, OverflowError, IndexError, RecursionError):
        raise tarfile.ReadError("a header cannot be read") from None
