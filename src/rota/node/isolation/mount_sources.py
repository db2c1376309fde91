"""Opens a bind's source as the job's owner. What is mounted is then that very folder, whatever becomes of its name.

A project's workspace is a folder inside its team's, which the first of its runs makes.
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


def make_for_project(path: str) -> None:
    """Call it as the job's owner. It gets the mode of the team's folder, so the same people may write in it."""
    projects = os.path.dirname(path)
    if os.path.basename(projects) == "projects" and not os.path.exists(path):
        umask = os.umask(0)
        for folder in (projects, path):
            with suppress(OSError):
                os.mkdir(folder, os.stat(os.path.dirname(folder)).st_mode & 0o777)
        os.umask(umask)


_ANSWER = struct.Struct("i?")  # an errno, and whether it is a folder


class CannotMount(OSError):
    """Says why in a whole sentence."""


class Pin(NamedTuple):
    fd: int
    is_folder: bool


def pin(binds: Sequence[Bind], owner: Identity | None) -> list[Pin]:
    """In this process's mount namespace, which is the only one that they can be mounted in."""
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


def pin_folders(binds: Sequence[Bind], owner: Identity | None) -> list[Pin] | None:
    """The usual case of `pin`, without the fork that is half of what a workspace costs a start. None if it fails."""
    pins = []
    try:
        with as_owner(owner):
            for bind in binds:
                pins.append(Pin(os.open(f"{bind.source}/.", os.O_RDONLY), True))
    except OSError:
        for pinned in pins:
            os.close(pinned.fd)
        return None
    return pins


@contextmanager
def as_owner(owner: Identity | None) -> Iterator[None]:
    """Root's files are closed meanwhile, and the owner's open, even those that root cannot read."""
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


def _open(bind: Bind) -> tuple[int, Pin]:
    try:
        if bind.standard:
            make_for_project(bind.source)
            os.makedirs(bind.source, exist_ok=True)
        fd = os.open(bind.source, os.O_PATH)
        is_folder = stat.S_ISDIR(os.fstat(fd).st_mode)
    except OSError as error:
        return error.errno or errno.EIO, Pin(-1, False)
    readable = os.access(f"/proc/self/fd/{fd}", os.R_OK | (os.X_OK if is_folder else 0))
    return 0 if readable else errno.EACCES, Pin(fd, is_folder)


def _checked(bind: Bind, number: int, pinned: Pin) -> Pin:
    if number:
        raise CannotMount(f"{bind.source!r} cannot be opened, to mount it at {bind.target}: {os.strerror(number)}.")
    return pinned


def _send(line: socket.socket, binds: Sequence[Bind], owner: Identity) -> None:
    descriptors.close_all_but(line.fileno())  # or a source in /proc/self/fd would be something that root opened
    os.setgroups(owner.groups)
    os.setgid(owner.gid)
    os.setuid(owner.uid)
    for number, pinned in map(_open, binds):
        if number:
            line.send(_ANSWER.pack(number, False))
        else:
            descriptors.send(line, _ANSWER.pack(0, pinned.is_folder), pinned.fd)


def _receive(line: socket.socket) -> tuple[int, Pin]:
    answer, fd = descriptors.receive(line, _ANSWER.size)
    number, is_folder = _ANSWER.unpack(answer) if answer else (errno.EPERM, False)
    return (number or errno.EMFILE, Pin(-1, False)) if fd is None else (number, Pin(fd, is_folder))
