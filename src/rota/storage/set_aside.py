"""Moves the folders of removed users, teams and projects to where only root can reach them, and back."""

import errno
import os
import re
from collections.abc import Collection
from pathlib import Path

from rota.model.people import Account
from rota.storage.walking import walk_handles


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
