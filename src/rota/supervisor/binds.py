"""Gives a plain process its mounts, in a mount namespace of its own. Without root, that is in a user namespace.

A target that is missing from a folder of root's, as /workspace is from /, is not made on the machine. That folder is
covered by a read-only one that has all the same entries, and the target too.

Root works here in a tree that the job's owner has had a hand in, so it goes by descriptors, and imports nothing.
"""

from __future__ import annotations

import ctypes
import os
import stat
from contextlib import ExitStack, contextmanager, suppress
from typing import Iterator, Sequence

from rota.supervisor.pins import CannotMount, Pin, pin
from rota.supervisor.spool import Bind, Identity
from rota.supervisor.tree import libc

_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_READ_ONLY, _NO_SUID, _NO_DEVICES, _REMOUNT, _BIND, _RECURSIVE, _SLAVE = 1, 2, 4, 32, 1 << 12, 1 << 14, 1 << 19
_LOCKED = 2 | 4 | 8  # nosuid, nodev and noexec, which a remount must repeat
_MOUNT_SETATTR, _AT_EMPTY_PATH, _AT_RECURSIVE = 442, 0x1000, 0x8000
_PR_SET_NO_NEW_PRIVS = 38


def enter(binds: Sequence[Bind], owner: Identity | None) -> None:
    """Call it before dropping to the owner. It leaves this process in /."""
    try:
        _unshare()
    except OSError as error:
        raise CannotMount(f"Its mounts need a namespace, and this machine gives none: {error.strerror}.") from None
    if not all(bind.standard for bind in binds):
        # With an /etc of their own making, anyone could talk a setuid program into anything.
        _call(libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
    ordered = sorted(binds, key=lambda bind: bind.target.count("/"))
    sources = pin(ordered, owner)
    os.umask(0o022)
    with _View(owner) as view:
        for bind, source in zip(ordered, sources):
            try:
                view.add(bind, source)
            except OSError as error:
                raise CannotMount(f"{bind.source!r} cannot be mounted at {bind.target}: {error.strerror}.") from None
        view.seal()
    os.chdir("/")


def _unshare() -> None:
    uid, gid = os.geteuid(), os.getegid()
    _call(libc.unshare(_NEW_MOUNTS | (_NEW_USERS if uid else 0)))
    if uid:
        for name, text in (("setgroups", "deny"), ("uid_map", f"{uid} {uid} 1"), ("gid_map", f"{gid} {gid} 1")):
            with open(f"/proc/self/{name}", "wb") as file:
                file.write(text.encode())
    _mount("none", "/", _RECURSIVE | _SLAVE)


class _View(ExitStack):
    """Its working folder is /proc/self/fd, so a descriptor's number is a path that no mount can redirect."""

    def __init__(self, owner: Identity | None) -> None:
        super().__init__()
        self._owner = owner
        self._covers: dict[int, int] = {}  # by device
        self._root_uid = os.stat("/").st_uid
        os.chdir("/proc/self/fd")

    def add(self, bind: Bind, source: Pin) -> None:
        self.callback(os.close, source.fd)
        self._make(bind.target, source.is_folder)
        _mount(source.fd, bind.target, _BIND | _RECURSIVE)
        if bind.read_only:
            _make_read_only(self._open(bind.target))

    def seal(self) -> None:
        """What was written in a cover would be lost unseen."""
        for cover in self._covers.values():
            _mount("none", cover, _REMOUNT | _BIND | _READ_ONLY | _NO_SUID | _NO_DEVICES)

    def _open(self, path: str, flags: int = 0, within: int | None = None) -> int:
        fd = os.open(path, os.O_PATH | flags, dir_fd=within)
        self.callback(os.close, fd)
        return fd

    def _make(self, path: str, is_folder: bool) -> None:
        if os.path.lexists(path):
            return None
        above, name = os.path.split(path)
        self._make(above, True)
        folder = self._open(above)
        about = os.fstat(folder)
        if about.st_dev in self._covers:
            return _create(folder, name, is_folder)
        coverable = about.st_uid == self._root_uid and about.st_mode & 0o7 == 0o5
        if above != "/":
            with suppress(*[OSError] if coverable else []), self._as_owner():
                return _create(folder, name, is_folder)
        return _create(self._cover(folder, above), name, is_folder)

    def _cover(self, folder: int, path: str) -> int:
        entries = {}
        for name in os.listdir(str(folder)):
            with suppress(OSError):  # it has just gone, or is a mount that is dead
                fd = self._open(name, os.O_NOFOLLOW, folder)
                entries[name] = fd, os.fstat(fd).st_mode
        own_name, parent = os.path.basename(os.readlink(str(folder))), self._open("..", within=folder)
        _mount("rota", folder, _NO_SUID | _NO_DEVICES, b"tmpfs", b"mode=755,size=1m")
        # Only a step up from the root leads into what is mounted on it.
        cover = self._open(own_name or "..", os.O_NOFOLLOW, parent)
        if os.listdir(str(cover)) or os.fstat(cover).st_dev == os.fstat(folder).st_dev:
            raise CannotMount(0, f"{path} changed meanwhile")
        self._covers[os.fstat(cover).st_dev] = cover
        for name, (fd, mode) in entries.items():
            if stat.S_ISLNK(mode):
                os.symlink(os.readlink("", dir_fd=fd), name, dir_fd=cover)
            else:
                _create(cover, name, stat.S_ISDIR(mode))
                _mount(fd, f"{cover}/{name}", _BIND | _RECURSIVE)
        if not own_name:
            os.chroot(str(cover))
        return cover

    @contextmanager
    def _as_owner(self) -> Iterator[None]:
        if not self._owner:
            yield
            return
        os.setgroups(self._owner.groups)
        os.setegid(self._owner.gid)
        os.seteuid(self._owner.uid)
        try:
            yield
        finally:
            os.seteuid(os.getuid())


def _create(folder: int, name: str, is_folder: bool) -> None:
    with suppress(FileExistsError):  # another of its processes came first
        if is_folder:
            os.mkdir(name, 0o755, dir_fd=folder)
        else:
            os.close(os.open(name, os.O_CREAT | os.O_EXCL, 0o644, dir_fd=folder))


def _make_read_only(mounted: int) -> None:
    """With all that is mounted below it, from Linux 5.12."""
    changes = (ctypes.c_uint64 * 4)(_READ_ONLY)
    if libc.syscall(_MOUNT_SETATTR, mounted, b"", _AT_EMPTY_PATH | _AT_RECURSIVE, changes, ctypes.c_size_t(32)):
        _mount("none", mounted, _REMOUNT | _BIND | _READ_ONLY | os.fstatvfs(mounted).f_flag & _LOCKED)


def _mount(source: int | str, target: int | str, flags: int, kind: bytes | None = None, data: bytes = b"") -> None:
    _call(libc.mount(os.fsencode(str(source)), os.fsencode(str(target)), kind, ctypes.c_ulong(flags), data or None))


def _call(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
