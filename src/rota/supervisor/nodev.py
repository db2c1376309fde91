"""Keeps an image's device files shut.

An image is anyone's work, and may have a file for any of the machine's devices, with any mode. The daemon leaves that
to a cgroup of its own, which the work is not in. Nor is a login, which could come in by /proc/PID/root.
"""

from __future__ import annotations

import errno
import os
from typing import NamedTuple

from rota.supervisor import kernel
from rota.supervisor.kernel import NO_DEVICES, NO_SUID
from rota.supervisor.tree import libc

_OF_THE_DAEMON = {(b"/dev", b"/", b"tmpfs"), (b"/dev/pts", b"/", b"devpts")}


class _Mount(NamedTuple):
    device: int
    point: bytes
    part: bytes  # of its filesystem
    kind: bytes


def enforce(mounts: int) -> None:
    """In that mount namespace and its later copies, only the devices that the daemon put in /dev can be opened."""
    if not (pid := os.fork()):
        number = errno.EIO
        try:
            _enforce(mounts)
            number = 0
        except OSError as error:
            number = error.errno or number
        finally:
            os._exit(number)
    if status := os.waitpid(pid, 0)[1]:
        raise OSError(f"its image's devices cannot be shut: {os.strerror(os.WEXITSTATUS(status) or errno.EINTR)}")


def _enforce(mounts: int) -> None:
    myself, trusted = os.open("/proc/self", os.O_PATH), {os.stat("/dev").st_dev}
    kernel.call(libc.setns(mounts, 0))
    with open(os.open("mountinfo", os.O_RDONLY, dir_fd=myself), "rb") as table:
        in_dev = [each for each in map(_parse, table) if (each.point + b"/").startswith(b"/dev/")]
    # An image can have a volume put anywhere, with its own files in it.
    trusted.update(each.device for each in in_dev if each[1:] in _OF_THE_DAEMON)
    kernel.call(kernel.restrict(os.open("/", os.O_PATH), NO_DEVICES | NO_SUID))
    for each in in_dev:
        if each.device in trusted and os.fstat(fd := os.open(each.point, os.O_PATH)).st_dev in trusted:
            kernel.call(kernel.relax(fd, NO_DEVICES))


def _parse(line: bytes) -> _Mount:
    words = line.split(b" ")
    return _Mount(os.makedev(*map(int, words[2].split(b":"))), words[4], words[3], words[words.index(b"-") + 1])
