"""Packs a job's outputs folder for the server, since nothing can read it once the pod is gone."""

from __future__ import annotations

import os
import stat
from contextlib import suppress

from rota.node.pods import OUTPUTS, SCRATCH
from rota.node.spool import Spool

ARCHIVE, LEFT_OUT = "artifacts.tar", "artifacts.left"  # the second says why any files are not in the first

_MOST_BYTES, _MOST_FILES = 4 << 30, 1_000_000  # the attempt holds its slots until they are sent


def make_folders() -> None:
    for folder in (OUTPUTS, SCRATCH):
        os.makedirs(folder, exist_ok=True)


def pack(spool: Spool, most_bytes: int = _MOST_BYTES) -> None:
    """Pack the outputs folder into the spool, smallest files first.

    A link or a special file goes as an empty FIFO, so that the server can name it.
    """
    files, unreadable = _files()
    if not files and not unreadable:
        return
    import tarfile

    room, packed = most_bytes, 0
    try:
        with tarfile.open(draft := spool.file(f"{ARCHIVE}.part"), "w", dereference=True, encoding="utf-8") as tar:
            for size, name, regular in sorted(files)[:_MOST_FILES]:
                if not regular:
                    stand_in = tarfile.TarInfo(name)
                    stand_in.type = tarfile.FIFOTYPE
                    tar.addfile(stand_in)
                elif (room := room - size) >= 0 and os.access(path := os.path.join(OUTPUTS, name), os.R_OK):
                    tar.add(path, name)
                else:
                    continue
                tar.members.clear()  # type: ignore[attr-defined]  # or it keeps every header in memory
                packed += 1
        os.rename(draft, spool.file(ARCHIVE))
        limit = "million" if len(files) > _MOST_FILES else "4G"
        left = len(files) + unreadable - packed
        lack = f"{left:,} are unreadable, or past the first {limit}" if left else ""
    except OSError as error:
        with suppress(OSError):
            os.unlink(spool.file(f"{ARCHIVE}.part"))
        lack = f"they could not be packed ({error.strerror})"
    with suppress(OSError):
        spool.write(LEFT_OUT, lack.encode())


def _files() -> tuple[list[tuple[int, str, bool]], int]:
    """Return each file's size, name and whether it is a regular one, and how many paths cannot be read."""
    files, unreadable, waiting = [], 0, [""]
    while waiting:
        path = os.path.join(OUTPUTS, name := waiting.pop())
        try:
            if stat.S_ISDIR((found := os.lstat(path)).st_mode):
                waiting += [os.path.join(name, each) for each in os.listdir(path)]
            else:
                files.append((found.st_size, name, stat.S_ISREG(found.st_mode)))
        except FileNotFoundError:
            pass
        except OSError:
            unreadable += 1
    return files, unreadable
