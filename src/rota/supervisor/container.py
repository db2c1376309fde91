"""Moves a process into the attempt's container.

The daemon's own process there only sleeps. The work joins its files and its shared memory, and stays in this
supervisor's tree and cgroup, so it is limited, measured and signalled like any other.

Root works here among files that the job's owner chose, so it follows no link by name, and imports nothing.
"""

from __future__ import annotations

import ctypes
import os
import signal
import sys
from contextlib import suppress
from functools import lru_cache
from itertools import count
from typing import NamedTuple, Sequence

from rota.supervisor import kernel, nodev, passwd, tree
from rota.supervisor.pins import CannotMount, as_owner, pin
from rota.supervisor.spool import Bind, Container, Identity
from rota.supervisor.tree import libc

_OPEN_TREE, _MOVE_MOUNT = 428, 429
_CLONE = 1 | os.O_CLOEXEC | kernel.AT_EMPTY_PATH | kernel.AT_RECURSIVE
_BY_DESCRIPTORS = 0x04 | 0x40
_PR_CAPBSET_DROP = 24


class _Namespaces(NamedTuple):
    user: int
    ipc: int
    mnt: int


@lru_cache(maxsize=None)
def hold(container: Container) -> _Namespaces:
    """The supervisor calls it first. They then outlast the sleeper, which is the image's program and may end."""
    held = _Namespaces(*(os.open(f"/proc/{container.pid}/ns/{name}", os.O_RDONLY) for name in _Namespaces._fields))
    if os.fstat(held.mnt).st_ino != container.mounts:
        raise OSError("its container has stopped")
    if not os.geteuid():  # the kernel gives a rootless daemon no device files
        nodev.enforce(held.mnt)
    return held


def stop(container: Container) -> None:
    """The daemon sees its process end, and keeps the container's files."""
    with suppress(OSError):
        if os.stat(f"/proc/{container.pid}/ns/mnt").st_ino == container.mounts:
            tree.send([container.pid], signal.SIGKILL)


def enter(container: Container, binds: Sequence[Bind], owner: Identity | None) -> None:
    """Call it before dropping to the owner. The mounts are this process's own, and end with its descendants."""
    held, uid, gid = hold(container), os.geteuid(), os.getegid()
    # The container has terminals of its own, so this one would have no name there.
    terminal = [Bind(os.ttyname(0), "/dev/console")] if os.isatty(0) else []
    ordered = sorted([*binds, *terminal], key=lambda bind: bind.target.count("/"))
    if uid:
        kernel.call(libc.setns(held.user, 0))
    kernel.own_mounts()
    sources = [(_detach(each.fd), each.is_folder) for each in pin(ordered, owner)]
    sys.meta_path.clear()
    for namespace in (held.ipc, held.mnt):
        kernel.call(libc.setns(namespace, 0))
    kernel.own_mounts()
    os.umask(0o022)
    with suppress(OSError):  # an image may have no /etc, or links for these
        passwd.enrol("passwd", container.passwd)
        passwd.enrol("group", container.groups)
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
    kernel.gain_nothing()
    for capability in count():
        if libc.prctl(_PR_CAPBSET_DROP, capability, 0, 0, 0):
            break


def _detach(source: int) -> int:
    """A copy of its mounts, which can be taken to another namespace."""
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
    """Links are read as text, since those in /proc would lead out of the container if they were followed."""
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
