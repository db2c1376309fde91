"""Walks and removes folder trees that users have made, and flushes a folder to disk.

Such a tree can be deeper than a path or Python's stack allows, and can change while it is walked. So the walk keeps one
folder open, follows no link, and stays on the mount that it began on.
"""

from __future__ import annotations

import errno
import os
from contextlib import suppress
from typing import Generator, NamedTuple


class Entry(NamedTuple):
    folder: int  # a descriptor of the folder that holds it, valid until the next entry
    name: str
    is_folder: bool


class _Level(NamedTuple):
    name: str
    inode: int
    unvisited: list[str]


def walk(top: str | os.PathLike[str], *, unlock: bool = False) -> Generator[Entry, None, None]:
    """Yield all that is below `top`, each folder after its contents. What cannot be opened is passed over.

    With `unlock`, folders that their owner has made unreadable or read-only are opened up first.
    """
    try:
        here, mount = open_folder(os.fspath(top), None, None, unlock)
    except OSError:
        return
    try:
        levels = [_Level("", os.fstat(here).st_ino, [])]
        yield from _files(here, levels[-1].unvisited)
        while True:
            if levels[-1].unvisited:
                name = levels[-1].unvisited.pop()
                try:
                    inner, _ = open_folder(name, here, mount, unlock)
                except OSError:
                    continue
                os.close(here)
                here = inner
                levels.append(_Level(name, os.fstat(here).st_ino, []))
                yield from _files(here, levels[-1].unvisited)
                continue
            name = levels.pop().name
            if not levels:
                return
            outer = os.open("..", os.O_RDONLY | os.O_DIRECTORY, dir_fd=here)
            os.close(here)
            here = outer
            if os.fstat(here).st_ino != levels[-1].inode:  # the folder was moved, so this may be outside the tree
                return
            yield Entry(here, name, True)
    except OSError:
        return
    finally:
        os.close(here)


def remove_tree(top: str | os.PathLike[str]) -> None:
    """Remove a folder and as much of its contents as can be removed. It may be gone already."""
    for entry in walk(top, unlock=os.geteuid() != 0):
        with suppress(OSError):
            (os.rmdir if entry.is_folder else os.unlink)(entry.name, dir_fd=entry.folder)
    with suppress(OSError):
        os.rmdir(top)


def mount_id(fd: int) -> int:
    """Return the id of the mount that a descriptor is on. Unlike fstat, this never waits for a stalled filesystem."""
    with open(f"/proc/self/fdinfo/{fd}", "rb", buffering=0) as file:
        return int(file.read(512).partition(b"mnt_id:")[2].split()[0])


def open_folder(name: str, parent: int | None, mount: int | None, unlock: bool = False) -> tuple[int, int]:
    """Open a folder for listing. Return its descriptor and its mount, which must be `mount` if that is given."""
    handle = os.open(name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
    try:
        found = mount_id(handle)
        if mount not in (None, found):
            raise OSError(errno.EXDEV, "another filesystem is mounted there")
        if unlock and os.fstat(handle).st_mode & 0o700 != 0o700:
            with suppress(PermissionError):
                os.chmod(f"/proc/self/fd/{handle}", 0o700)
        return os.open(".", os.O_RDONLY | os.O_DIRECTORY, dir_fd=handle), found
    finally:
        os.close(handle)


def _files(folder: int, subfolders: list[str]) -> Generator[Entry, None, None]:
    """Yield a folder's other entries, and add the names of its folders to `subfolders`."""
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                subfolders.append(entry.name)
            else:
                yield Entry(folder, entry.name, False)


def sync_to_disk(path: str | os.PathLike[str]) -> None:
    """Flush a file's contents, or a folder's entries, to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
