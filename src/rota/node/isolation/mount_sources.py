"""Opens the sources of bind mounts as the job's owner.

What is mounted is then that very folder, whatever becomes of its name.
"""

from __future__ import annotations

import errno
import os
import socket
import stat
import struct
from contextlib import contextmanager, suppress
from typing import Iterator, NamedTuple, Sequence

from rota.node import descriptors
from rota.node.spool import Bind, Identity

_ANSWER = struct.Struct("i?")  # an errno, and whether it is a folder


class CannotMount(OSError):
    """A mount failed. The message is a whole sentence for the user."""


class OpenedSource(NamedTuple):
    fd: int
    is_folder: bool


def open_sources(binds: Sequence[Bind], owner: Identity | None) -> list[OpenedSource]:
    """Open each bind's source as the owner.

    Call it in the mount namespace where they will be mounted, since no other can use them.
    """
    if not owner or owner.uid == os.geteuid():
        return [_checked(bind, *_open(bind)) for bind in binds]
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with ours:
        with theirs:
            # A process of its own, since FUSE turns away one that could become root again.
            if not (pid := os.fork()):
                try:
                    _send(theirs, binds, owner)
                finally:
                    os._exit(0)
        try:
            return [_checked(bind, *_receive(ours)) for bind in binds]
        finally:
            ours.close()
            os.waitpid(pid, 0)


def open_folder_sources(binds: Sequence[Bind], owner: Identity | None) -> list[OpenedSource] | None:
    """Do as `open_sources` for folders that exist, or return None if that fails.

    This is the usual case. It saves a fork, which is half of what a workspace adds to a start.
    """
    sources = []
    try:
        with as_owner(owner):
            for bind in binds:
                sources.append(OpenedSource(os.open(f"{bind.source}/.", os.O_RDONLY), True))
    except OSError:
        for opened in sources:
            os.close(opened.fd)
        return None
    return sources


@contextmanager
def as_owner(owner: Identity | None) -> Iterator[None]:
    """Use the owner's ids inside the block.

    Root's files are closed meanwhile, and the owner's are open, even those that root cannot read.
    """
    if not owner:
        yield
        return
    os.setgroups(owner.groups)
    os.setegid(owner.gid)
    os.seteuid(owner.uid)
    try:
        yield
    finally:
        os.seteuid(os.getuid())
        os.setegid(os.getgid())


def make_for_project(path: str) -> None:
    """Make a project's workspace inside its team's, if this is the project's first run. Call it as the job's owner.

    It gets the mode of the team's folder, so the same people may write in it.
    """
    projects = os.path.dirname(path)
    if os.path.basename(projects) == "projects" and not os.path.exists(path):
        umask = os.umask(0)
        for folder in (projects, path):
            with suppress(OSError):
                os.mkdir(folder, os.stat(os.path.dirname(folder)).st_mode & 0o777)
        os.umask(umask)


def _open(bind: Bind) -> tuple[int, OpenedSource]:
    try:
        if bind.standard:
            make_for_project(bind.source)
            os.makedirs(bind.source, exist_ok=True)
        fd = os.open(bind.source, os.O_PATH)
        is_folder = stat.S_ISDIR(os.fstat(fd).st_mode)
    except OSError as error:
        return error.errno or errno.EIO, OpenedSource(-1, False)
    readable = os.access(f"/proc/self/fd/{fd}", os.R_OK | (os.X_OK if is_folder else 0))
    return 0 if readable else errno.EACCES, OpenedSource(fd, is_folder)


def _checked(bind: Bind, number: int, opened: OpenedSource) -> OpenedSource:
    if number:
        raise CannotMount(f"{bind.source!r} cannot be opened, to mount it at {bind.target}: {os.strerror(number)}.")
    return opened


def _send(connection: socket.socket, binds: Sequence[Bind], owner: Identity) -> None:
    descriptors.close_all_but(connection.fileno())  # or a source in /proc/self/fd would be something that root opened
    os.setgroups(owner.groups)
    os.setgid(owner.gid)
    os.setuid(owner.uid)
    for number, opened in map(_open, binds):
        if number:
            connection.send(_ANSWER.pack(number, False))
        else:
            descriptors.send(connection, _ANSWER.pack(0, opened.is_folder), opened.fd)


def _receive(connection: socket.socket) -> tuple[int, OpenedSource]:
    answer, fd = descriptors.receive(connection, _ANSWER.size)
    number, is_folder = _ANSWER.unpack(answer) if answer else (errno.EPERM, False)
    return (number or errno.EMFILE, OpenedSource(-1, False)) if fd is None else (number, OpenedSource(fd, is_folder))
