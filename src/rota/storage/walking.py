"""Walks a folder tree that its users can change meanwhile, safely for root: by descriptors, following no link.

It stays on the mount that it began on. A mount point is reported, but not entered.

`rota.node.folders.walk` is for removing and measuring: it gives no paths, and stops where a folder was moved. Both
enter folders with `open_folder`, which has the safety rules.
"""

import errno
import os
from collections.abc import Generator, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from rota.node.folders import mount_id, open_folder

LONGEST_PATH = 4096  # PATH_MAX. A folder with a longer path is reported, but not entered.

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_NOT_TO_ENTER = (errno.ENOENT, errno.ENOTDIR, errno.EACCES, errno.EPERM, errno.EXDEV)


class Found(NamedTuple):
    parent: int  # a descriptor of its folder, valid until the next entry is asked for
    name: str
    path: str  # from the top of the walk
    is_folder: bool


class _Level(NamedTuple):
    prefix: str
    about: os.stat_result
    subfolders: list[str]  # those still to be entered


def walk(top: Path | str) -> Generator[Found, None, None]:
    """Yield everything below `top`, in no fixed order, each folder before its contents.

    However deep or wide the tree, this holds a few descriptors and only the names of the folders still to enter.
    """
    fd, mount = open_folder(os.fspath(top), None, None)
    try:
        levels = [_Level("", os.fstat(fd), [])]
        yield from _entries(fd, levels[0])
        while levels:
            level = levels[-1]
            if level.subfolders:
                name = level.subfolders.pop()
                try:
                    inner, _ = open_folder(name, fd, mount)
                except OSError as error:
                    if error.errno in _NOT_TO_ENTER:
                        continue
                    raise
                os.close(fd)
                fd = inner
                levels.append(_Level(f"{level.prefix}{name}/", os.fstat(fd), []))
                yield from _entries(fd, levels[-1])
            else:
                levels.pop()
                if levels:
                    left, fd = fd, _return_to(top, levels, fd)
                    os.close(left)
    finally:
        os.close(fd)


def walk_handles(top: Path) -> Generator[int, None, None]:
    """Yield an O_PATH descriptor of everything below `top`, each valid until the next. Use this to change files.

    Whatever is mounted there, folder or file, is left out.
    """
    for found in walk(top):
        try:
            fd = os.open(found.name, os.O_PATH | os.O_NOFOLLOW, dir_fd=found.parent)
        except (FileNotFoundError, PermissionError):
            continue
        try:
            if mount_id(fd) == mount_id(found.parent):
                yield fd
        finally:
            os.close(fd)


def open_below(top: Path | str, parts: list[str], flags: int = os.O_PATH) -> int:
    """Open a path below `top`, following no link."""
    fd = os.open(top, flags | os.O_NOFOLLOW)
    for part in parts:
        above = fd
        try:
            fd = os.open(part, flags | os.O_NOFOLLOW, dir_fd=above)
        finally:
            os.close(above)
    return fd


def _entries(fd: int, level: _Level) -> Iterator[Found]:
    with os.scandir(fd) as entries:
        for entry in entries:
            found = Found(fd, entry.name, level.prefix + entry.name, entry.is_dir(follow_symlinks=False))
            if found.is_folder and len(found.path) < LONGEST_PATH:
                level.subfolders.append(entry.name)
            yield found


def _return_to(top: Path | str, levels: list[_Level], child: int) -> int:
    """Open the last level's folder again. If its child has been moved, find it by name, or drop it if it has gone."""
    with suppress(FileNotFoundError, PermissionError):
        parent = os.open("..", _FOLDER, dir_fd=child)
        if os.path.samestat(os.fstat(parent), levels[-1].about):
            return parent
        os.close(parent)
    while len(levels) > 1:
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            return open_below(top, levels[-1].prefix.split("/")[:-1], _FOLDER)
        levels.pop()
    return os.open(top, _FOLDER)
