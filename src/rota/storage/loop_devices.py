"""Allocates the ext4 images of volumes, and mounts them through loop devices.

An image's space is reserved in full, so that no write inside the volume can meet a full disk. It is mounted in a way
that keeps that space and reports write errors.
"""

import errno
import fcntl
import os
import shutil
import struct
import subprocess
import threading
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from rota.model.words import format_size
from rota.node.processes import libc
from rota.storage.space import room

_PATH = "/usr/sbin:/sbin:/usr/bin:/bin"
_GET_FLAGS, _SET_FLAGS, _NO_COPY_ON_WRITE = 0x80086601, 0x40086602, 0x00800000
_ONE_AT_A_TIME = threading.Lock()  # or two volumes could each be promised the same free space
# A loop device turns each discard, and each range that the kernel zeroes, into a hole in the image.
_KEEP_SPACE = "nodiscard,noinit_itable"
_STOP_AT_ERRORS = "errors=remount-ro,data_err=abort"
_LOOP_ADD, _LOOP_REMOVE = 0x4C80, 0x4C81


def run(*command: str | Path, fine: Collection[int] = (0,)) -> str:
    """Run a system program, such as mount or e2fsck, and return its output.

    Raises OSError with the program's message if its exit status is not in `fine`.
    """
    if not shutil.which(command[0], path=_PATH):
        raise OSError(errno.ENOENT, f"{command[0]} is not installed")
    ran = subprocess.run(command, input="", capture_output=True, text=True, env={"PATH": _PATH}, check=False)
    if ran.returncode not in fine:
        said = " ".join((ran.stderr or ran.stdout).split()).rstrip(".")[-300:]
        raise OSError(errno.ENOSPC if os.strerror(errno.ENOSPC) in said else errno.EIO, said)
    return ran.stdout


def create(image: Path) -> None:
    """Make an empty image. On btrfs it is overwritten in place, since a copy on write needs new space."""
    image.touch(0o600)
    with image.open("rb") as file, suppress(OSError):
        (flags,) = struct.unpack("I", fcntl.ioctl(file, _GET_FLAGS, bytes(4)))
        fcntl.ioctl(file, _SET_FLAGS, struct.pack("I", flags | _NO_COPY_ON_WRITE))


def allocated(image: Path) -> int:
    """Return how many of an image's bytes are allocated on the disk."""
    about = image.stat()
    return min(about.st_blocks * 512, about.st_size)


def missing(image: Path) -> int:
    """Return how many of an image's bytes are not allocated yet."""
    return image.stat().st_size - allocated(image)


def shortage(folder: Path, needed: int) -> str:
    """Return why the folder's disk cannot give that many bytes, with the figures, or an empty string if it can."""
    if not needed or needed <= (left := room(folder)):
        return ""
    return (
        f"it needs {format_size(needed)} of the server's disk, which has {format_size(left)} to give "
        "beside what is kept for the database and other runs"
    )


def reserve(image: Path, size: int) -> bool:
    """Allocate an image's first `size` bytes, keeping their contents. Return False where that cannot be, as on ZFS.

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


def mount(image: Path, folder: Path) -> None:
    run("mount", "-t", "ext4", "-o", f"loop,nosuid,nodev,{_KEEP_SPACE},{_STOP_AT_ERRORS}", image, folder)
    _forbid_holes(folder)


def remount(folder: Path) -> None:
    """Give a mount that an earlier release made the options of a new one."""
    _forbid_holes(folder)
    run("mount", "-o", f"remount,{_KEEP_SPACE},{_STOP_AT_ERRORS}", folder)


def flush(folder: Path) -> bool:
    """Write out all that is cached for the mount, and return whether every write has arrived."""
    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except OSError:  # a filesystem that has shut down cannot even be opened
        return False
    try:
        return not (libc.syncfs(descriptor) or os.fstatvfs(descriptor).f_flag & os.ST_RDONLY or has_errors(folder))
    finally:
        os.close(descriptor)


def has_errors(folder: Path) -> bool:
    """Return whether the filesystem has recorded an error since e2fsck last repaired it."""
    with suppress(OSError):
        return int(Path("/sys/fs/ext4", _device(folder), "errors_count").read_text()) > 0
    return False


def unmount(folder: Path) -> None:
    """Unmount it and remove its folder, which takes the mount's copies out of other jobs' namespaces too."""
    device = _device(folder)
    run("umount", "--lazy", folder)
    folder.rmdir()
    # The device would refuse its next user's discards too, and only a new one forgets that. One in use is left alone.
    with suppress(OSError, ValueError), open("/dev/loop-control", "rb") as control:
        for request in (_LOOP_REMOVE, _LOOP_ADD):
            fcntl.ioctl(control, request, int(device.removeprefix("loop")))


def _forbid_holes(folder: Path) -> None:
    """Turn off fstrim, and ext4's zeroing of small ranges. In a container /sys may be read-only."""
    device = _device(folder)
    for setting in (f"block/{device}/queue/discard_max_bytes", f"fs/ext4/{device}/extent_max_zeroout_kb"):
        with suppress(OSError):
            Path("/sys", setting).write_text("0")


def _device(folder: Path) -> str:
    """Return the kernel's name for the device that is mounted there, such as loop3."""
    number = folder.stat().st_dev
    return Path(f"/sys/dev/block/{os.major(number)}:{os.minor(number)}").resolve().name
