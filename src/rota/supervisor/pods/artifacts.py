"""Packs a job's outputs folder for the server, since nothing can read it once the pod is gone."""

from __future__ import annotations

import os
import stat
from contextlib import suppress
from typing import Iterator

from rota.supervisor.pods import OUTPUTS, SCRATCH
from rota.supervisor.spool import Spool

ARCHIVE, LEFT_OUT = "artifacts.tar", "artifacts.left"  # the second has a sentence, if not all are in the first

_MOST_BYTES, _MOST_FILES = 4 << 30, 100_000  # the attempt holds its slots until they are sent


def make_folders() -> None:
    for folder in (OUTPUTS, SCRATCH):
        os.makedirs(folder, exist_ok=True)


def pack(spool: Spool, most_bytes: int = _MOST_BYTES) -> None:
    """The smallest first."""
    if not (files := sorted(_files())):
        return
    import tarfile

    room, packed = most_bytes, 0
    try:
        with tarfile.open(draft := spool.file(f"{ARCHIVE}.part"), "w", dereference=True, encoding="utf-8") as tar:
            for size, path in files[:_MOST_FILES]:
                if (room := room - size) >= 0 and os.access(path, os.R_OK):
                    tar.add(path, os.path.relpath(path, OUTPUTS))
                    packed += 1
        os.rename(draft, spool.file(ARCHIVE))
        lack = f"{len(files) - packed:,} are unreadable, or past the first 4G" if packed < len(files) else ""
    except OSError as error:
        with suppress(OSError):
            os.unlink(spool.file(f"{ARCHIVE}.part"))
        lack = f"they could not be packed ({error.strerror})"
    with suppress(OSError):
        spool.write(LEFT_OUT, lack.encode())


def _files() -> Iterator[tuple[int, str]]:
    for folder, _, names in os.walk(OUTPUTS):
        for path in (os.path.join(folder, name) for name in names):
            with suppress(OSError):
                if stat.S_ISREG((found := os.lstat(path)).st_mode):
                    yield found.st_size, path
