"""Gives a plain process its bind mounts, in a mount namespace of its own. Without root, that is in a user namespace.

A target that is missing from a folder of root's, as /workspace is from /, is not made on the machine. Instead a *cover*
is mounted over that folder: a read-only tmpfs that has all the same entries, and the target too.

Root works here in a tree that the job's owner can change, so it uses descriptors instead of paths, and imports nothing.
"""

from __future__ import annotations

import os
import signal
import socket
import stat
from contextlib import ExitStack, suppress
from typing import Iterable, NoReturn, Sequence

from rota.node import descriptors
from rota.node.isolation import kernel
from rota.node.isolation.kernel import BIND, NO_DEVICES, NO_SUID, READ_ONLY, RECURSIVE, REMOUNT, mount
from rota.node.isolation.mount_sources import CannotMount, OpenedSource, as_owner, open_folder_sources, open_sources
from rota.node.spool import Bind, Identity, Spec

_LOCKED = 2 | 4 | 8  # nosuid, nodev and noexec, which a remount must repeat
_TEMPLATE_PARTS = ("/proc/self/ns/mnt", "/")
_TEMPLATE_TIMEOUT = 0.5  # covering / looks at all that is in it, where a mount may hang


def enter(binds: Sequence[Bind], owner: Identity | None, shared_memory: int | None = None) -> None:
    """Make the namespace and its mounts, and leave this process in /. Call it before dropping to the owner.

    `shared_memory` is the size of a /dev/shm of its own, which comes with its own IPC namespace.
    """
    try:
        _unshare()
    except OSError as error:
        restricted = kernel.apparmor_restricts() and isinstance(error, PermissionError)
        cause = f"{kernel.APPARMOR_CAUSE}. {kernel.APPARMOR_FIX}" if restricted else f"{error.strerror}."
        raise CannotMount(f"Its mounts need a namespace, and this machine gives none: {cause}") from None
    forbid_setuid_if_needed(binds)
    standard = all(bind.standard for bind in binds)
    ordered = sorted(binds, key=lambda bind: bind.target.count("/"))
    sources = open_folder_sources(ordered, owner) if standard else None
    if sources is None:
        sources = open_sources(ordered, owner)
    if shared_memory:  # after the sources are open, since one may be in the machine's /dev/shm
        own_shared_memory(shared_memory)
    os.umask(0o022)
    with _View(owner) as view:
        for bind, source in zip(ordered, sources):
            try:
                view.add(bind, source)
            except OSError as error:
                raise CannotMount(f"{bind.source!r} cannot be mounted at {bind.target}: {error.strerror}.") from None
        view.seal()
    os.chdir("/")


def forbid_setuid_if_needed(binds: Sequence[Bind]) -> None:
    """Disable setuid programs if the user chose any target.

    With an /etc of their own, anyone could trick one into anything.
    """
    if not all(bind.standard for bind in binds):
        kernel.no_new_privileges()


def own_shared_memory(size: int) -> None:
    """Give this mount namespace an empty /dev/shm, and this process its own System V objects and message queues."""
    kernel.own_ipc()
    mount("shm", "/dev/shm", NO_SUID | NO_DEVICES, b"tmpfs", b"mode=1777,size=%d" % size)
    if os.path.ismount("/dev/mqueue"):
        mount("mqueue", "/dev/mqueue", NO_SUID | NO_DEVICES, b"mqueue")


def make_targets(folders: Iterable[str]) -> None:
    """Enter a new mount namespace and make those folders in it as `enter` would, with nothing mounted on them."""
    _unshare()
    os.umask(0o022)
    with _View(None) as view:
        for folder in folders:
            view.make(folder, True)
        view.seal()


def _unshare() -> None:
    if os.geteuid():
        kernel.own_users((os.geteuid(), os.getegid()))
    kernel.own_mounts()


class _View(ExitStack):
    """Builds the process's view of the filesystem, making mount targets and covers as needed.

    Its working folder is /proc/self/fd, so a descriptor's number is a path that no mount can redirect.
    """

    def __init__(self, owner: Identity | None) -> None:
        super().__init__()
        self._owner = owner
        self._covers: dict[int, int] = {}  # by device
        self._root_uid = os.stat("/").st_uid
        os.chdir("/proc/self/fd")

    def add(self, bind: Bind, source: OpenedSource) -> None:
        self.callback(os.close, source.fd)
        self.make(bind.target, source.is_folder)
        mount(source.fd, bind.target, BIND | RECURSIVE)
        if bind.read_only:
            _make_read_only(self._open(bind.target))

    def seal(self) -> None:
        """Make the covers read-only, since what was written in one would be lost silently."""
        for cover in self._covers.values():
            mount("none", cover, REMOUNT | BIND | READ_ONLY | NO_SUID | NO_DEVICES)

    def make(self, path: str, is_folder: bool) -> None:
        if os.path.lexists(path):
            return None
        above, name = os.path.split(path)
        self.make(above, True)
        folder = self._open(above)
        about = os.fstat(folder)
        if about.st_dev in self._covers:
            return _create(folder, name, is_folder)
        coverable = about.st_uid == self._root_uid and about.st_mode & 0o7 == 0o5
        if above != "/":
            try:
                with as_owner(self._owner):
                    return _create(folder, name, is_folder)
            except OSError:
                if not coverable:
                    raise
        return _create(self._cover(folder, above), name, is_folder)

    def _open(self, path: str, flags: int = 0, within: int | None = None) -> int:
        fd = os.open(path, os.O_PATH | flags, dir_fd=within)
        self.callback(os.close, fd)
        return fd

    def _cover(self, folder: int, path: str) -> int:
        """Mount a tmpfs over a folder, bind all of the folder's entries into it, and return its descriptor."""
        entries = {}
        for name in os.listdir(str(folder)):
            with suppress(OSError):  # it has just gone, or is a mount that is dead
                fd = self._open(name, os.O_NOFOLLOW, folder)
                entries[name] = fd, os.fstat(fd).st_mode
        own_name, parent = os.path.basename(os.readlink(str(folder))), self._open("..", within=folder)
        mount("rota", folder, NO_SUID | NO_DEVICES, b"tmpfs", b"mode=755,size=1m")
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
                mount(fd, f"{cover}/{name}", BIND | RECURSIVE)
        if not own_name:
            os.chroot(str(cover))
        return cover


def _create(folder: int, name: str, is_folder: bool) -> None:
    with suppress(FileExistsError):  # another of its processes came first
        if is_folder:
            os.mkdir(name, 0o755, dir_fd=folder)
        else:
            os.close(os.open(name, os.O_CREAT | os.O_EXCL, 0o644, dir_fd=folder))


def _make_read_only(mounted: int) -> None:
    """Make a mount read-only. From Linux 5.12, that includes all that is mounted below it."""
    if kernel.seal(mounted):
        mount("none", mounted, REMOUNT | BIND | READ_ONLY | os.fstatvfs(mounted).f_flag & _LOCKED)


class Template:
    """A mount namespace in which / is covered already. A spare supervisor keeps one, so that each start only copies it.

    No job runs in it, and it has only empty targets. So every start still opens its own sources, as its owner.
    """

    def __init__(self) -> None:
        self.descriptors: list[int] = []  # one for each of _TEMPLATE_PARTS, or none
        self._made_for: object = None

    def fit(self, spec: Spec) -> None:
        """Rebuild the template unless it matches what `spec` needs now. If that fails, there is no template."""
        targets = {bind.target for bind in spec.binds}
        usual = all(bind.standard and os.path.dirname(bind.target) == "/" for bind in spec.binds)
        wanted = None
        with suppress(OSError):
            if spec.command and targets and usual and not (spec.container or os.geteuid()):
                wanted = targets, _root_state()
        if wanted != self._made_for:
            self._close()
            self._made_for = wanted
            try:
                if wanted:
                    self._make(targets)
            except OSError:
                self._close()

    def enter(self) -> None:
        """Join the template's namespace, if there is one. The caller must copy it before mounting anything."""
        if self.descriptors:
            kernel.join_mounts(*self.descriptors)
        self._close()

    def _make(self, targets: set[str]) -> None:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with ours:
            with theirs:
                if not (pid := os.fork()):
                    _build(targets, theirs)
            try:
                ours.settimeout(_TEMPLATE_TIMEOUT)
                for _ in _TEMPLATE_PARTS:
                    if (fd := descriptors.receive(ours, 1)[1]) is None:
                        raise OSError("it could not be made")
                    self.descriptors.append(fd)
            except OSError:
                os.kill(pid, signal.SIGKILL)  # it is reaped along with the job's processes
                raise
        os.waitpid(pid, 0)

    def _close(self) -> None:
        while self.descriptors:
            os.close(self.descriptors.pop())


def _build(targets: set[str], connection: socket.socket) -> NoReturn:
    try:
        make_targets(targets)
        parts = [os.open(part, os.O_RDONLY) for part in _TEMPLATE_PARTS]
        kernel.join_mounts(*parts)  # that takes a capability which making it may not have
        for fd in parts:
            descriptors.send(connection, b".", fd)
    finally:
        os._exit(0)


def _root_state() -> object:
    """Return everything that a cover of / is made from, to tell when a template is out of date."""
    with open("/proc/self/mountinfo", "rb", buffering=0) as mounts, os.scandir("/") as entries:
        return mounts.read(), os.stat("/").st_mtime_ns, {entry.name: entry.inode() for entry in entries}
