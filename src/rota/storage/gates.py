"""Folders that several Unix accounts share, with no Unix group to make.

The folder's own ACL says who may pass, and all that is made inside is open to whoever has. So a newcomer can change
old files, and one who leaves loses them all, by a change to one folder.
"""

import errno
import os
import struct
from collections.abc import Collection, Iterable
from pathlib import Path

_ACCESS, _DEFAULT = "system.posix_acl_access", "system.posix_acl_default"
_OWNER, _USER, _GROUP, _MASK, _OTHERS = 1, 2, 4, 0x10, 0x20
_NOBODY, _ALL = 0xFFFFFFFF, 7


def make_passage(folder: Path) -> Path:
    """Anyone can pass through it, but only the server can list or change it."""
    folder.mkdir(exist_ok=True)
    folder.chmod(0o711)
    return folder


def admit(folder: Path, uids: Collection[int]) -> None:
    """Those and no others. Raises OSError where its filesystem has no ACLs."""
    users = [(_USER, _ALL, uid) for uid in sorted(uids)]
    rest = [(_GROUP, 0, _NOBODY), (_MASK, _ALL, _NOBODY), (_OTHERS, 0, _NOBODY)]
    os.setxattr(folder, _ACCESS, _acl([(_OWNER, _ALL, _NOBODY), *users, *rest]))


def open_within(folder: Path) -> None:
    """What is made in it from now on pays no heed to its maker's umask."""
    os.setxattr(folder, _DEFAULT, _acl((tag, _ALL, _NOBODY) for tag in (_OWNER, _GROUP, _OTHERS)))


def lacks_acls(error: OSError) -> bool:
    return error.errno == errno.EOPNOTSUPP


def _acl(entries: Iterable[tuple[int, int, int]]) -> bytes:
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *entry) for entry in entries)
