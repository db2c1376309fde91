"""Moves a process into the attempt's container.

The container daemon's own process there only sleeps. The job joins its files and its shared memory, but stays in the
supervisor's process tree and cgroup, so it is limited, measured and signalled like any other. Its PID and network
namespaces are those of container_init.py.

Root works here among files that the job's owner chose, so it follows no link by name, and imports nothing.
"""

from __future__ import annotations

import ctypes
import errno
import fcntl
import os
import signal
import stat
import sys
from contextlib import suppress
from functools import lru_cache
from itertools import count
from typing import NamedTuple, Sequence

from rota.node import processes
from rota.node.isolation import kernel, seccomp
from rota.node.isolation.kernel import NO_DEVICES, NO_SUID
from rota.node.isolation.mount_sources import CannotMount, as_owner, open_sources
from rota.node.processes import libc
from rota.node.spool import Bind, Container, Identity

_OF_THE_DAEMON = {(b"/dev", b"/", b"tmpfs"), (b"/dev/pts", b"/", b"devpts")}
_CGROUPS = "/sys/fs/cgroup"
_LONGEST_ACCOUNTS = 1 << 20
_OPEN_TREE, _MOVE_MOUNT = 428, 429
_CLONE = 1 | os.O_CLOEXEC | kernel.AT_EMPTY_PATH | kernel.AT_RECURSIVE
_BY_DESCRIPTORS = 0x04 | 0x40
_PR_CAPBSET_DROP = 24


class _Namespaces(NamedTuple):
    user: int
    ipc: int
    mnt: int


# The supervisor's. In a rootless daemon's user namespace a process has become root, and could no longer tell.
_UID, _GID = os.geteuid(), os.getegid()


@lru_cache(maxsize=None)
def hold(container: Container) -> _Namespaces:
    """Open the container's namespaces, once.

    The supervisor calls this first. They then outlast the sleeping process, which is the image's program and may end.
    """
    held = _Namespaces(*(os.open(f"/proc/{container.pid}/ns/{name}", os.O_RDONLY) for name in _Namespaces._fields))
    if os.fstat(held.mnt).st_ino != container.mounts:
        raise OSError("its container has stopped")
    if not os.geteuid():  # the kernel gives a rootless daemon no device files
        _block_devices(held.mnt)
    return held


def stop(container: Container) -> None:
    """Kill the container's sleeping process. The daemon sees it end, and keeps the container's files."""
    with suppress(OSError):
        if os.stat(f"/proc/{container.pid}/ns/mnt").st_ino == container.mounts:
            processes.send([container.pid], signal.SIGKILL)


def enter(container: Container, binds: Sequence[Bind], owner: Identity | None) -> None:
    """Join the container and mount `binds` in it. Call it in a process from `Init.fork`, before dropping to the owner.

    The mounts are this process's own, and end with its descendants.
    """
    held, uid, gid = hold(container), _UID, _GID
    # The container has terminals of its own, so this one would have no name there.
    terminal = [Bind(os.ttyname(0), "/dev/console")] if os.isatty(0) else []
    ordered = sorted([*binds, *terminal], key=lambda bind: bind.target.count("/"))
    kernel.own_mounts()
    _mount_own_views(container)
    sources = [(_detach(each.fd), each.is_folder) for each in open_sources(ordered, owner)]
    sys.meta_path.clear()
    for namespace in (held.ipc, held.mnt):
        kernel.call(libc.setns(namespace, 0))
    kernel.own_mounts()
    os.umask(0o022)
    with suppress(OSError):  # an image may have no /etc, or links for these
        _add_accounts("passwd", container.passwd)
        _add_accounts("group", container.groups)
    if not uid and not os.access("/", os.W_OK):  # Podman's is 555, which stops a root that cannot pass over modes
        os.chmod("/", 0o755)
    # Root makes folders only while all that it can reach is the image's.
    for bind, (_, is_folder) in zip(ordered, sources):
        with suppress(OSError):
            os.close(_make(bind.target, is_folder))
    for bind, source in zip(ordered, sources):
        try:
            _attach(bind, *source, owner)
        except OSError as error:
            raise CannotMount(f"{bind.source!r} cannot be mounted at {bind.target}: {error.strerror}.") from None
    if uid:  # a rootless daemon's root is this user, who gets their own number back
        kernel.own_users((uid, gid))
    kernel.no_new_privileges()
    for capability in count():
        if libc.prctl(_PR_CAPBSET_DROP, capability, 0, 0, 0):
            break
    seccomp.for_containers().apply()


def _mount_own_views(container: Container) -> None:
    """Mount a /proc and a /sys that show the container's own processes and network, to be bound into it."""
    flags = NO_SUID | NO_DEVICES | kernel.NO_EXEC
    kernel.mount("proc", "/proc", flags, b"proc")
    if container.network:
        cgroups = _detach(os.open(_CGROUPS, os.O_PATH))  # programs size themselves by these
        kernel.mount("sysfs", "/sys", flags | kernel.READ_ONLY, b"sysfs")
        _attach(Bind(_CGROUPS, _CGROUPS), cgroups, True, None)


def _detach(source: int) -> int:
    """Return a detached copy of a source's mounts, which can be attached in another namespace."""
    try:
        return kernel.call(libc.syscall(ctypes.c_long(_OPEN_TREE), source, b"", _CLONE))
    finally:
        os.close(source)


def _attach(bind: Bind, source: int, is_folder: bool, owner: Identity | None) -> None:
    with as_owner(owner):
        target = _make(bind.target, is_folder)
    kernel.call(libc.syscall(ctypes.c_long(_MOVE_MOUNT), source, b"", target, b"", _BY_DESCRIPTORS))
    if bind.read_only:
        kernel.call(kernel.seal(source))
    os.close(source)
    os.close(target)


def _make(path: str, is_folder: bool) -> int:
    """Make a mount target and return its descriptor.

    Links are resolved as text, since following those in /proc would lead out of the container.
    """
    names, fd = os.path.realpath(path).split("/")[1:], os.open("/", os.O_PATH)
    for place, name in enumerate(names, 1):
        folder, above = is_folder or place < len(names), fd
        try:
            with suppress(FileExistsError):
                if folder:
                    os.mkdir(name, 0o755, dir_fd=above)
                else:
                    os.mknod(name, 0o644, dir_fd=above)
            fd = os.open(name, os.O_PATH | os.O_NOFOLLOW | (os.O_DIRECTORY if folder else 0), dir_fd=above)
        finally:
            os.close(above)
    return fd


class _Mount(NamedTuple):
    device: int
    point: bytes
    part: bytes  # of its filesystem
    kind: bytes


def _block_devices(mounts: int) -> None:
    """Allow only the devices that the daemon put in /dev to be opened, in that mount namespace and its later copies.

    An image is untrusted, and may have a file for any of the machine's devices, with any mode. The daemon leaves that
    to a cgroup of its own, which the job is not in. Nor is a login, which could reach the files by /proc/PID/root.
    """
    if not (pid := os.fork()):
        number = errno.EIO
        try:
            _remount_nodev(mounts)
            number = 0
        except OSError as error:
            number = error.errno or number
        finally:
            os._exit(number)
    if status := os.waitpid(pid, 0)[1]:
        raise OSError(f"its image's devices cannot be shut: {os.strerror(os.WEXITSTATUS(status) or errno.EINTR)}")


def _remount_nodev(mounts: int) -> None:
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


def _add_accounts(name: str, entries: str) -> None:
    """Put lines in the image's /etc/passwd or /etc/group, in place of any that have the same name or number."""
    etc = os.open("/etc", os.O_PATH | os.O_NOFOLLOW | os.O_DIRECTORY)
    try:
        fd = os.open(name, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY, 0o644, dir_fd=etc)
    finally:
        os.close(etc)
    with open(fd, "r+b", buffering=0) as file:
        if not stat.S_ISREG((about := os.fstat(fd)).st_mode) or about.st_size > _LONGEST_ACCOUNTS:
            return
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)  # whoever has it is writing the same
        before, ours = os.read(fd, _LONGEST_ACCOUNTS), os.fsencode(entries).splitlines()
        taken = {key for line in ours for key in _keys(line)}
        lines = [*(line for line in before.splitlines() if taken.isdisjoint(_keys(line))), *ours]
        if (after := b"\n".join([*lines, b""])) != before:
            os.pwrite(fd, after, 0)
            file.truncate(len(after))


def _keys(entry: bytes) -> list[bytes]:
    """Return an entry's name and number."""
    return entry.split(b":")[0:3:2]
