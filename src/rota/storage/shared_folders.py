"""Shares a folder between several Unix accounts by POSIX ACLs, with no Unix group to make.

The top folder's ACL says who may enter, so one change there shuts someone out. Inside, default ACLs give each new file
to the members by uid, and to no group or other user. So a file stays closed to other users wherever it is moved.
"""

import errno
import os
import stat
import struct
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from rota.storage.walking import walk_handles

_ACCESS, _DEFAULT = "system.posix_acl_access", "system.posix_acl_default"
_OWNER, _USER, _GROUP, _MASK, _OTHERS = 1, 2, 4, 0x10, 0x20
_NOBODY, _ALL = 0xFFFFFFFF, 7
_ENTRY = struct.Struct("<HHI")
_ROOT = 0  # an entry for root gives nothing away, and marks the ACLs that are Rota's to rewrite


class _Entry(NamedTuple):
    tag: int
    permissions: int
    id: int = _NOBODY


# The default ACL of folders from earlier releases, which opens every new file to all.
_OPEN_TO_ALL = [_Entry(tag, _ALL) for tag in (_OWNER, _GROUP, _OTHERS)]


def make_traversable(folder: Path) -> Path:
    """Make a folder that anyone can pass through, but only the server can list or change."""
    folder.mkdir(exist_ok=True)
    folder.chmod(0o711)
    return folder


def admit(folder: Path, uids: Collection[int]) -> None:
    """Let those users, and no others, into a folder. Raises OSError where its filesystem has no ACLs."""
    _write(folder, _ACCESS, _for_members(uids))


def share(top: Path, uids: Collection[int]) -> None:
    """Give those users, and no others, the shared files below a folder. It is one read if they have them already."""
    for _ in share_stepwise(top, uids):
        pass


def share_stepwise(top: Path, uids: Collection[int]) -> Iterator[None]:
    """Do as `share`, yielding after each file. If it is cut short, the next call starts again."""
    wanted = _for_members(uids)
    if _read(top, _DEFAULT) == wanted:
        return
    unfinished = [entry._replace(permissions=0) if entry.id == _ROOT else entry for entry in wanted]
    _write(top, _DEFAULT, unfinished)
    for fd in walk_handles(top):
        with suppress(FileNotFoundError, PermissionError):  # it has just gone, or is immutable
            _share_one(fd, uids)
        yield
    _write(top, _DEFAULT, wanted)


def lacks_acls(error: OSError) -> bool:
    return error.errno == errno.EOPNOTSUPP


def _share_one(fd: int, uids: Collection[int]) -> None:
    """Rewrite one file's ACLs. A file that was moved in, or that has an ACL of its owner's making, stays as it is."""
    about, path = os.fstat(fd), f"/proc/self/fd/{fd}"
    if stat.S_ISLNK(about.st_mode):
        return
    is_folder, mode = stat.S_ISDIR(about.st_mode), about.st_mode
    if is_folder and ((default := _read(path, _DEFAULT)) == _OPEN_TO_ALL or _ROOT in _named(default)):
        _write(path, _DEFAULT, _for_members(uids))
    named = _named(access := _read(path, _ACCESS))
    if _ROOT in named:
        if about.st_nlink > 1 and not is_folder and about.st_uid not in uids and named.isdisjoint(uids):
            return  # a hard link to another team's file
        mask = mode >> 3 & _ALL
    elif not access and mode & stat.S_IWOTH:
        mask = mode & _ALL
    else:
        return
    _write(path, _ACCESS, _for_members(uids, mode >> 6 & _ALL, mask))
    if is_folder and mask == _ALL and about.st_uid not in uids:
        # A former member's shell may still be inside, and an owner could give themselves access again.
        os.chown(path, _ROOT, -1)


def _for_members(uids: Collection[int], owner: int = _ALL, mask: int = _ALL) -> list[_Entry]:
    users = [_Entry(_USER, _ALL, uid) for uid in sorted({_ROOT, *uids})]
    return [_Entry(_OWNER, owner), *users, _Entry(_GROUP, 0), _Entry(_MASK, mask), _Entry(_OTHERS, 0)]


def _named(entries: list[_Entry]) -> set[int]:
    return {entry.id for entry in entries if entry.tag == _USER}


def _read(path: Path | str, kind: str) -> list[_Entry]:
    try:
        return [_Entry(*fields) for fields in _ENTRY.iter_unpack(os.getxattr(path, kind)[4:])]
    except OSError as error:
        if error.errno != errno.ENODATA:
            raise
        return []


def _write(path: Path | str, kind: str, entries: list[_Entry]) -> None:
    os.setxattr(path, kind, struct.pack("<I", 2) + b"".join(_ENTRY.pack(*entry) for entry in entries))
