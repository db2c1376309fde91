"""Removes users' folder trees for the server, or sets them aside where only root can reach them.

The folders of removed users, teams and projects are set aside, and can be moved back.

A tree can take minutes to remove, so this never uses the event loop's shared thread pool. The threads are daemons, so
that a server can stop meanwhile.
"""

import asyncio
import errno
import os
import re
import threading
from collections.abc import Collection
from concurrent.futures import Future
from pathlib import Path
from queue import SimpleQueue

from rota.model.people import Account
from rota.node.folders import remove_tree
from rota.storage.walking import walk_handles

_LARGE = 16 << 20


def move_aside(folder: Path | str, destination: Path, parent: int | None = None) -> Path | None:
    """Move a folder, and return its new path. Return None if it is missing, or was empty and has been removed.

    `folder` is relative to the descriptor `parent`, if that is given. Nothing at the destination is replaced.
    """
    try:
        os.rmdir(folder, dir_fd=parent)
        return None
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        if error.errno != errno.ENOTEMPTY:
            raise
    if destination.exists():
        destination = destination.with_name(f"{destination.name}.{os.urandom(4).hex()}")
    os.rename(folder, destination, src_dir_fd=parent)
    return destination


def intended_name(path: Path) -> str:
    """Return a moved folder's name without the suffix that `move_aside` adds to one that is taken."""
    return re.sub(r"\.[0-9a-f]{8}$", "", path.name)


def moved_to(destination: Path) -> list[Path]:
    """Return every folder that `move_aside` has moved to a destination."""
    return sorted(path for path in destination.parent.glob("*") if intended_name(path) == destination.name)


def move_back(folder: Path, place: Path) -> None:
    """Move a folder to its place, or into a new folder there if the place has files already."""
    in_use = place.is_dir() and any(place.iterdir())
    folder.rename(place / f"restored-{os.urandom(4).hex()}" if in_use else place)


def make_closed(folder: Path) -> Path:
    """Make a folder that only the server can enter."""
    folder.mkdir(0o700, exist_ok=True)
    return folder


def change_owner(top: Path, former_uids: Collection[int], account: Account) -> None:
    """Give to an account whatever in a tree belongs to the uids that its person had before."""
    if not former_uids:
        return
    for fd in walk_handles(top):
        if os.fstat(fd).st_uid in former_uids:
            os.chown(f"/proc/self/fd/{fd}", account.uid, account.gid)  # of a link, this changes the link itself
    if top.stat().st_uid in former_uids:
        os.chown(top, account.uid, account.gid)


def unlink(path: str) -> None:
    """Remove a file at once. A large one's blocks are freed in a thread, since that can take seconds."""
    if os.lstat(path).st_size < _LARGE:
        os.unlink(path)
        return
    handle = os.open(path, os.O_PATH | os.O_NOFOLLOW)
    try:
        os.unlink(path)
    finally:
        threading.Thread(target=os.close, args=[handle], name="unlink", daemon=True).start()


async def remove(top: Path) -> None:
    """Remove a tree as far as possible, in a thread of its own."""
    done: Future[None] = Future()
    done.set_running_or_notify_cancel()

    def work() -> None:
        try:
            remove_tree(top)
        finally:
            done.set_result(None)

    threading.Thread(target=work, name="remove", daemon=True).start()
    await asyncio.wrap_future(done)


class RemovalQueue:
    """Removes trees that nobody waits for, one at a time."""

    def __init__(self) -> None:
        self._waiting: SimpleQueue[Path] = SimpleQueue()
        self._thread: threading.Thread | None = None

    def add(self, top: Path) -> None:
        self._waiting.put(top)
        if not self._thread:
            self._thread = threading.Thread(target=self._work, name="removals", daemon=True)
            self._thread.start()

    def _work(self) -> None:
        while True:
            remove_tree(self._waiting.get())
