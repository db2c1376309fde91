"""Mounts an ext4 image through a loop device, in a way that keeps its space and reports its write errors."""

import ctypes
import fcntl
import os
from contextlib import suppress
from pathlib import Path

from rota.storage.system_tools import run

# A loop device turns each discard, and each range that the kernel zeroes, into a hole in the image.
_KEEP_SPACE = "nodiscard,noinit_itable"
_STOP_AT_ERRORS = "errors=remount-ro,data_err=abort"
_LOOP_ADD, _LOOP_REMOVE = 0x4C80, 0x4C81

_libc = ctypes.CDLL(None, use_errno=True)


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
        return not (_libc.syncfs(descriptor) or os.fstatvfs(descriptor).f_flag & os.ST_RDONLY or has_errors(folder))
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
