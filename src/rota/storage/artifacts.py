"""Runs' outputs on the server's disk.

artifacts/UID/RUN                       of a run on this machine, which writes there
artifacts/copies/UID/RUN                as a pod sent them
artifacts/removed/NAME-ID/RUN           the same two, of a person who no longer holds that uid
artifacts/removed/NAME-ID/copies/RUN

A run's owner controls the first. So the server follows no link in it, and reads only the files that the owner owns.
"""

import asyncio
import errno
import os
import shutil
import stat
import tarfile
from collections.abc import AsyncGenerator, AsyncIterator, Generator
from contextlib import ExitStack, suppress
from itertools import islice
from pathlib import Path
from typing import BinaryIO

from rota.archive.packing import CHUNK
from rota.archive.unpacking import members
from rota.model.errors import BadInput
from rota.model.people import Account
from rota.model.storage.workspaces import NOT_A_FILE, Artifact, artifact_parts
from rota.storage import shared_folders
from rota.storage.removals import intended_name, make_closed, move_aside, move_back, moved_to
from rota.storage.space import require_room, while_there_is_room
from rota.storage.walking import LONGEST_PATH, open_below, walk

_PAGE = 1000  # files


class Artifacts:
    def __init__(self, home: Path) -> None:
        self._top = home / "artifacts"

    def make(self, run: int, account: Account) -> Path:
        shared_folders.make_traversable(shared_folders.make_traversable(self._top) / str(account.uid))
        (folder := self._written(run, account.uid)).mkdir(0o700, exist_ok=True)
        if os.geteuid() == 0:
            os.chown(folder, account.uid, account.gid)
        return folder

    def make_copy(self, run: int, uid: int) -> Path:
        """Make the folder for the outputs that a run on another machine sends."""
        make_closed(shared_folders.make_traversable(self._top) / "copies")
        (folder := self._copied(run, uid)).mkdir(parents=True, exist_ok=True)
        return folder

    def drop_if_empty(self, run: int, uid: int) -> None:
        with suppress(OSError):
            self._written(run, uid).rmdir()

    def take(self, run: int, uid: int, archive: Path) -> None:
        """Add the files of an untrusted tar to a run's outputs. Raises OSError."""
        try:
            with archive.open("rb") as packed:
                for tar, member in members(packed):
                    tar.members.clear()  # type: ignore[attr-defined]  # or it keeps every header in memory
                    if member.isreg() or member.isfifo():
                        path = self.make_copy(run, uid).joinpath(*artifact_parts(member.name))
                        path.parent.mkdir(parents=True, exist_ok=True)
                        (draft := archive.with_suffix(".file")).unlink(missing_ok=True)
                        if contents := tar.extractfile(member):
                            with draft.open("wb") as file:
                                shutil.copyfileobj(contents, file, CHUNK)
                        else:
                            os.mkfifo(draft, 0)  # stands for a link or a special file, so that lists can name it
                        os.utime(draft, (member.mtime, member.mtime))
                        draft.replace(path)
        except (tarfile.TarError, BadInput, ValueError, OverflowError, RecursionError) as error:
            raise OSError(errno.EINVAL, "their archive is damaged") from error

    async def pages(self, run: int, uid: int, parts: list[str]) -> AsyncGenerator[list[Artifact], None]:
        """List what is at a path in a run's outputs, a page at a time and in no fixed order."""
        entries = _entries(await asyncio.to_thread(self._folder, run, uid), parts)
        while page := await asyncio.to_thread(list, islice(entries, _PAGE)):
            yield page

    async def read(self, run: int, uid: int, name: str) -> AsyncGenerator[bytes, None]:
        """Yield the contents of one output file. Raises OSError."""
        with await asyncio.to_thread(lambda: _open(self._folder(run, uid), name)) as file:
            while data := await asyncio.to_thread(file.read, CHUNK):
                yield data

    def folders(self, run: int, uid: int) -> list[Path]:
        """Return those of a run's output folders that exist."""
        return [folder for folder in (self._written(run, uid), self._copied(run, uid)) if folder.exists()]

    def anywhere(self, run: int, uid: int) -> list[Path]:
        """Return a run's folders, even if they have been set aside. A pod's copy comes last."""
        removed = self._top / "removed"
        return self.folders(run, uid) or [*removed.glob(f"*/{run}"), *removed.glob(f"*/copies*/{run}")]

    def uids(self) -> list[int]:
        names = (path.name for pattern in ("*", "copies/*") for path in self._top.glob(pattern))
        return [int(name) for name in names if name.isdecimal()]

    def labels(self) -> list[str]:
        """Return the labels, NAME-ID, of the people whose outputs are set aside."""
        return [intended_name(path) for path in self._top.glob("removed/*")]

    def kept(self, label: str) -> list[Path]:
        """Return the folders that are set aside under a label."""
        return moved_to(self._top / "removed" / label)

    def set_aside(self, uid: int, label: str) -> None:
        """Move all of a uid's outputs to where only root can reach them."""
        written, copies = self._top / str(uid), self._top / "copies" / str(uid)
        if written.exists() or copies.exists():
            kept = make_closed(self._top / "removed") / label
            kept = move_aside(written, kept) or kept
            if copies.exists():
                move_aside(copies, make_closed(kept) / "copies")

    def bring_back(self, label: str, uid: int) -> None:
        """Undo `set_aside`, putting the outputs under the person's present uid."""
        for kept in self.kept(label):
            for copies in moved_to(kept / "copies"):
                _move_runs(copies, make_closed(make_closed(self._top / "copies") / str(uid)))
            _move_runs(kept, shared_folders.make_traversable(self._top / str(uid)))

    def _folder(self, run: int, uid: int) -> Path:
        return (self.anywhere(run, uid) or [self._written(run, uid)])[-1]

    def _written(self, run: int, uid: int) -> Path:
        return self._top / str(uid) / str(run)

    def _copied(self, run: int, uid: int) -> Path:
        return self._top / "copies" / str(uid) / str(run)


async def write_file(top: Path, name: str, size: int, chunks: AsyncIterator[bytes]) -> None:
    """Write a file atomically below an outputs folder, for the folder's owner. It follows no link. Raises OSError."""
    *folders, last = artifact_parts(name)
    await require_room(top, size)
    about, draft = await asyncio.to_thread(top.stat), f".rota-{os.urandom(8).hex()}"
    folder = _make_below(top, folders, about)
    try:
        with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644, dir_fd=folder), "wb") as file:
            _give(file.fileno(), about)
            async for chunk in while_there_is_room(top, size, chunks):
                await asyncio.to_thread(file.write, chunk)
            file.flush()
            await asyncio.to_thread(os.fsync, file.fileno())
        os.replace(draft, last, src_dir_fd=folder, dst_dir_fd=folder)
    finally:
        with suppress(OSError):
            os.unlink(draft, dir_fd=folder)
        os.close(folder)


def _make_below(top: Path, parts: list[str], owner: os.stat_result) -> int:
    """Open a folder below `top`, and make any part of its path that is missing. It follows no link."""
    flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
    fd = os.open(top, flags)
    with ExitStack() as opened:
        opened.callback(os.close, fd)
        for part in parts:
            is_new = False
            with suppress(FileExistsError):
                os.mkdir(part, 0o755, dir_fd=fd)
                is_new = True
            opened.callback(os.close, fd := os.open(part, flags, dir_fd=fd))
            if is_new and os.fstat(fd).st_uid == os.geteuid() and not os.listdir(fd):  # the run may have swapped it
                _give(fd, owner)
            if os.fstat(fd).st_uid != owner.st_uid:
                raise PermissionError(errno.EACCES, f"{part} is another user's folder")
        return os.dup(fd)


def _give(fd: int, owner: os.stat_result) -> None:
    if os.geteuid() == 0:
        os.fchown(fd, owner.st_uid, owner.st_gid)


def _move_runs(source: Path, destination: Path) -> None:
    for folder in list(source.iterdir()):
        move_back(folder, destination / folder.name)
    source.rmdir()


def _entries(top: Path, parts: list[str]) -> Generator[Artifact, None, None]:
    """Yield what is at a path in an outputs folder: one file, or all that is below a folder."""
    try:
        owner, fd = top.stat().st_uid, open_below(top, parts)
    except (FileNotFoundError, NotADirectoryError):
        return
    try:
        if not stat.S_ISDIR((about := os.fstat(fd)).st_mode):
            yield _artifact("/".join(parts), about, owner)
            return
        prefix = "".join(f"{part}/" for part in parts)
        for found in walk(f"/proc/self/fd/{fd}/."):
            with suppress(FileNotFoundError):
                if not found.is_folder or len(found.path) >= LONGEST_PATH:
                    yield _artifact(prefix + found.path, os.lstat(found.name, dir_fd=found.parent), owner)
                elif not os.access(found.name, os.R_OK | os.X_OK, dir_fd=found.parent):
                    yield Artifact(prefix + found.path, 0, 0, "a folder that cannot be read")
    finally:
        os.close(fd)


def _artifact(name: str, about: os.stat_result, owner: int) -> Artifact:
    left_out = ""
    if stat.S_ISDIR(about.st_mode):
        left_out = "a folder whose path is too long"
    elif not stat.S_ISREG(about.st_mode):
        left_out = NOT_A_FILE
    elif about.st_uid != owner:
        left_out = "another user's file"
    return Artifact(name, 0, 0, left_out) if left_out else Artifact(name, about.st_size, about.st_mtime)


def _open(top: Path, name: str) -> BinaryIO:
    owner, fd = top.stat().st_uid, open_below(top, artifact_parts(name))
    try:
        if _artifact(name, os.fstat(fd), owner).left_out:
            raise FileNotFoundError(errno.ENOENT, "It is not a file of the run's")
        return open(f"/proc/self/fd/{fd}", "rb")
    finally:
        os.close(fd)
