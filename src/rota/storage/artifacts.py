"""Runs' outputs on the server's disk.

artifacts/UID/RUN          of a run on this machine, which writes there
artifacts/copies/UID/RUN   as a pod sent them

The first is its owner's to arrange. So the server follows no link in it, and reads only what that owner owns.
"""

import asyncio
import errno
import os
import shutil
import stat
import tarfile
from collections.abc import AsyncGenerator, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import BinaryIO

from rota.model.errors import BadInput
from rota.model.people import Account
from rota.model.workspaces import MAX_ARTIFACTS, Artifact, artifact_parts
from rota.parcels.entries import CHUNK
from rota.parcels.members import members
from rota.storage import gates


class Artifacts:
    def __init__(self, home: Path) -> None:
        self._top = home / "artifacts"

    def make(self, run: int, account: Account) -> Path:
        gates.make_passage(gates.make_passage(self._top) / str(account.uid))
        (folder := self._written(run, account.uid)).mkdir(0o700, exist_ok=True)
        if os.geteuid() == 0:
            os.chown(folder, account.uid, account.gid)
        return folder

    def drop_if_empty(self, run: int, uid: int) -> None:
        with suppress(OSError):
            self._written(run, uid).rmdir()

    def take(self, run: int, uid: int, archive: Path) -> None:
        """Adds the files of a tar that is not trusted. Raises OSError."""
        try:
            with archive.open("rb") as packed:
                for tar, member in islice(members(packed), MAX_ARTIFACTS):
                    if member.isreg() and (contents := tar.extractfile(member)):
                        path = self._copied(run, uid).joinpath(*artifact_parts(member.name))
                        gates.make_passage(self._top).joinpath("copies").mkdir(0o700, exist_ok=True)
                        path.parent.mkdir(parents=True, exist_ok=True)
                        with (draft := archive.with_suffix(".file")).open("wb") as file:
                            shutil.copyfileobj(contents, file, CHUNK)
                        os.utime(draft, (member.mtime, member.mtime))
                        draft.replace(path)
        except (tarfile.TarError, BadInput, ValueError, OverflowError) as error:
            raise OSError(errno.EINVAL, "their archive is damaged") from error

    async def listed(self, run: int, uid: int) -> list[Artifact]:
        return await asyncio.to_thread(lambda: list(islice(_files(self._folder(run, uid)), MAX_ARTIFACTS)))

    async def read(self, run: int, uid: int, name: str) -> AsyncGenerator[bytes, None]:
        """Raises OSError."""
        with await asyncio.to_thread(lambda: _open(self._folder(run, uid), name)) as file:
            while data := await asyncio.to_thread(file.read, CHUNK):
                yield data

    def folders(self, run: int, uid: int) -> list[Path]:
        """Those that it has."""
        return [folder for folder in (self._written(run, uid), self._copied(run, uid)) if folder.exists()]

    def _folder(self, run: int, uid: int) -> Path:
        return copied if (copied := self._copied(run, uid)).exists() else self._written(run, uid)

    def _written(self, run: int, uid: int) -> Path:
        return self._top / str(uid) / str(run)

    def _copied(self, run: int, uid: int) -> Path:
        return self._top / "copies" / str(uid) / str(run)


def _files(top: Path) -> Iterator[Artifact]:
    with suppress(FileNotFoundError, RecursionError):
        owner = top.stat().st_uid
        for folder, _, names, fd in os.fwalk(top):
            for name in names:
                with suppress(FileNotFoundError):
                    found = os.stat(name, dir_fd=fd, follow_symlinks=False)
                    if _is_artifact(found, owner):
                        yield Artifact(os.path.relpath(f"{folder}/{name}", top), found.st_size, found.st_mtime)


def _open(top: Path, name: str) -> BinaryIO:
    fd = os.open(top, os.O_PATH)
    try:
        owner = os.fstat(fd).st_uid
        for part in artifact_parts(name):
            above, fd = fd, os.open(part, os.O_PATH | os.O_NOFOLLOW, dir_fd=fd)
            os.close(above)
        if not _is_artifact(os.fstat(fd), owner):
            raise FileNotFoundError(errno.ENOENT, "It is not a file of the run's")
        return open(f"/proc/self/fd/{fd}", "rb")
    finally:
        os.close(fd)


def _is_artifact(found: os.stat_result, owner: int) -> bool:
    return stat.S_ISREG(found.st_mode) and found.st_uid == owner
