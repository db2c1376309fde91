"""Removes archived logs, and remembers which were removed.

logs/N/RUN.ATTEMPT/  an attempt's log and metrics, where N is RUN // 1000. One that printed nothing has no folder.
logs/N/removed       the ids of the runs whose logs were removed on request, one on each line
"""

import os
import re
from collections.abc import Iterator, Set
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from rota.supervisor.folders import remove_tree

REMOVED = "removed"

_ARCHIVE = re.compile(r"(\d+)\.\d+")


class Removed(NamedTuple):
    runs: int
    bytes: int


def archives_in(group: Path) -> Iterator[tuple[int, Path]]:
    """Yield each attempt's folder in one of the folders logs/N, with its run's id."""
    with suppress(FileNotFoundError, NotADirectoryError):
        for name in os.listdir(group):
            if match := _ARCHIVE.fullmatch(name):
                yield int(match[1]), group / name


def remove(home: Path, runs: Set[int]) -> Removed:
    """Remove the logs of those runs. Raises OSError."""
    count = size = 0
    for number in {run // 1000 for run in runs}:
        group, gone = home / "logs" / str(number), set()
        for run, folder in archives_in(group):
            if run in runs:
                size += sum(file.lstat().st_blocks * 512 for file in folder.glob("*"))
                remove_tree(folder)
                gone.add(run)
        if gone:  # only now, since the disk may have been full
            with (group / REMOVED).open("a") as file:
                file.writelines(f"{run}\n" for run in gone)
        count += len(gone)
    return Removed(count, size)


def was_removed(home: Path, run: int) -> bool:
    try:
        return b"%d" % run in (home / "logs" / str(run // 1000) / REMOVED).read_bytes().split()
    except OSError:
        return False
