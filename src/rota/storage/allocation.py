"""Reserves disk space for a volume's image, so that no write inside the volume can meet a full disk."""

import errno
import fcntl
import os
import struct
import threading
from contextlib import suppress
from pathlib import Path

from rota.model.words import format_size
from rota.storage.space import room
from rota.storage.system_tools import run

_GET_FLAGS, _SET_FLAGS, _NO_COPY_ON_WRITE = 0x80086601, 0x40086602, 0x00800000
_ONE_AT_A_TIME = threading.Lock()  # or two volumes could each be promised the same free space


def create(image: Path) -> None:
    """Make an empty image. On btrfs it is overwritten in place, since a copy on write needs new space."""
    image.touch(0o600)
    with image.open("rb") as file, suppress(OSError):
        (flags,) = struct.unpack("I", fcntl.ioctl(file, _GET_FLAGS, bytes(4)))
        fcntl.ioctl(file, _SET_FLAGS, struct.pack("I", flags | _NO_COPY_ON_WRITE))


def allocated(image: Path) -> int:
    """Return how many of its bytes have their place on the disk."""
    about = image.stat()
    return min(about.st_blocks * 512, about.st_size)


def missing(image: Path) -> int:
    """Return how many of its bytes have no place on the disk yet."""
    return image.stat().st_size - allocated(image)


def shortage(folder: Path, needed: int) -> str:
    """Say, with the figures, that the folder's disk cannot give that many bytes. Empty if it can."""
    if not needed or needed <= (left := room(folder)):
        return ""
    return (
        f"it needs {format_size(needed)} of the server's disk, which has {format_size(left)} to give "
        "beside what is kept for the database and other runs"
    )


def reserve(image: Path, size: int) -> bool:
    """Allocate its first `size` bytes, keeping their contents. Return False on a filesystem that cannot, such as ZFS.

    Raises OSError with ENOSPC if there is no room.
    """
    with _ONE_AT_A_TIME:
        if not (needed := size - allocated(image)):
            return True
        if why := shortage(image.parent, needed):
            raise OSError(errno.ENOSPC, why)
        try:
            # Not posix_fallocate: where it has to write zeros instead, it races with a mounted image's own writes.
            run("fallocate", "--length", str(size), image)
        except OSError as error:
            if os.strerror(errno.EOPNOTSUPP) in str(error):
                return False
            raise
        return allocated(image) >= size
