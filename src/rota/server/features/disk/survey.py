"""Measures who uses how much of the server's disk, in a process of its own.

It reads a SurveyRequest as a line of JSON, and then each run's owner as an array of integers, indexed by run id. It
prints a Usage for each owner, as JSON.
"""

import heapq
import json
import os
import re
import sys
import time
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from rota.node.folders import walk
from rota.node.supervisor.metrics import METRICS

NOBODY = 0  # owns what removed users and teams have left, and the files of runs that have no record
KINDS = ("logs", "outputs", "scratch", "workspace")
OWNERS_TYPE = "i"

_SECONDS_A_TREE = 60
_LARGEST_RUNS = 5
_OF_A_RUN = re.compile(r"(\d+)(\.\d+)?")
_OUTPUTS = ("artifacts/[0-9]*/*", "artifacts/copies/*/*", "outputs/*")
_SCRATCH = ("shipped/*", "buckets/*")
_GROWING_IN_A_SPOOL = ("log", "log.stderr", METRICS, "reported")


class SurveyRequest(NamedTuple):
    home: str
    scratch: str
    workspaces: list[str]  # the folders of workspaces that an admin has put elsewhere
    people: list[tuple[int, int]]  # a uid, and the id of the person who holds it


class Usage(NamedTuple):
    bytes: dict[str, int]  # by kind
    files: dict[str, int]  # folders included
    largest_runs: list[tuple[int, int, int]]  # a run, the bytes of its logs, and those of its outputs
    complete: bool  # no tree of theirs was too large to finish


class _Survey:
    def __init__(self, request: SurveyRequest, owners: "array[int]") -> None:
        self._request, self._owners, self._people = request, owners, dict(request.people)
        self._bytes: defaultdict[int, Counter[str]] = defaultdict(Counter)
        self._files: defaultdict[int, Counter[str]] = defaultdict(Counter)
        self._by_run: dict[str, Counter[int]] = {kind: Counter() for kind in KINDS}
        self._linked: set[tuple[int, int]] = set()
        self._incomplete: set[int] = set()

    def run(self) -> dict[int, Usage]:
        home = Path(self._request.home)
        folders = {
            "logs": home.glob("logs/[0-9]*/[0-9]*"),
            "outputs": (folder for pattern in _OUTPUTS for folder in home.glob(pattern)),
            "scratch": [
                *Path(self._request.scratch).glob("[0-9]*"),
                *(it for each in _SCRATCH for it in home.glob(each)),
            ],
        }
        for kind, of_kind in folders.items():
            for folder in of_kind:
                run = _run_of(folder)
                self._by_run[kind][run] += self._add_tree(folder, kind, self._owner(run))
        for spool in home.glob("spool/[0-9]*"):
            for name in _GROWING_IN_A_SPOOL:
                with suppress(OSError):
                    size = self._add(os.lstat(spool / name), "logs", self._owner(_run_of(spool)))
                    self._by_run["logs"][_run_of(spool)] += size
        for folder in home.glob("parcels/[0-9]*"):
            self._add_tree(folder, "scratch", _run_of(folder))  # named for a person's id
        for folder in home.glob("builds/[0-9]*"):
            self._add_tree(folder, "images", int(folder.name.partition(".")[0]))  # begins with a person's id
        workspaces = [*home.glob("workspaces/users/*"), *home.glob("workspaces/teams/*")]
        for workspace in {os.path.realpath(each) for each in (*workspaces, *map(Path, self._request.workspaces))}:
            self._add_tree(workspace, "workspace", None)
        for folder in home.glob("workspaces/removed/*"):
            self._add_tree(folder, "workspace", NOBODY)
        self._add_tree(home / "artifacts/removed", "outputs", NOBODY)
        return self._result()

    def _owner(self, run: int) -> int:
        return self._owners[run] if run < len(self._owners) else NOBODY

    def _add_tree(self, top: Path | str, kind: str, owner: int | None) -> int:
        """Count a tree's files, and return their bytes. With no owner, each file counts for whoever wrote it."""
        total, until, whose = 0, time.monotonic() + _SECONDS_A_TREE, set()
        for found in _stats(top):
            whose.add(person := self._people.get(found.st_uid, NOBODY) if owner is None else owner)
            total += self._add(found, kind, person)
            if time.monotonic() > until:
                self._incomplete |= whose
                break
        return total

    def _add(self, found: os.stat_result, kind: str, owner: int) -> int:
        """Count one file, and return its bytes. A file with several hard links counts once."""
        if found.st_nlink > 1:
            if (found.st_dev, found.st_ino) in self._linked:
                return 0
            self._linked.add((found.st_dev, found.st_ino))
        self._bytes[owner][kind] += (size := found.st_blocks * 512)
        self._files[owner][kind] += 1
        return size

    def _result(self) -> dict[int, Usage]:
        logs, outputs, runs = self._by_run["logs"], self._by_run["outputs"], defaultdict(list)
        for run in logs + outputs:
            runs[self._owner(run)].append((run, logs[run], outputs[run]))
        runs.pop(NOBODY, None)
        return {
            owner: Usage(
                sizes,
                self._files[owner],
                heapq.nlargest(_LARGEST_RUNS, runs[owner], key=lambda each: each[1] + each[2]),
                owner not in self._incomplete,
            )
            for owner, sizes in self._bytes.items()
        }


def _run_of(folder: Path) -> int:
    """Return the id in the name of a run's or an attempt's folder, or 0 for a stray one."""
    return int(match[1]) if (match := _OF_A_RUN.fullmatch(folder.name)) else 0


def _stats(top: Path | str) -> Iterator[os.stat_result]:
    with closing(walk(top)) as entries:
        for entry in entries:
            with suppress(OSError):
                yield os.stat(entry.name, dir_fd=entry.folder, follow_symlinks=False)


if __name__ == "__main__":
    os.nice(5)
    given = SurveyRequest(*json.loads(sys.stdin.buffer.readline()))
    json.dump(_Survey(given, array(OWNERS_TYPE, sys.stdin.buffer.read())).run(), sys.stdout)
