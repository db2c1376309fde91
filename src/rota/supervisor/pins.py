"""Opens a bind's source as the job's owner. What is mounted is then that very folder, whatever becomes of its name."""

from __future__ import annotations

import errno
import os
import socket
import stat
import struct
from contextlib import contextmanager
from typing import Iterator, NamedTuple, Sequence

from rota.supervisor.spool import Bind, Identity
from rota.supervisor.workspaces import make_for_project

_FD = struct.Struct("i")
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
    os.setgroups(owner.groups)
    os.setgid(owner.gid)
    os.setuid(owner.uid)
    for number, pinned in map(_open, binds):
        attached = [] if number else [(socket.SOL_SOCKET, socket.SCM_RIGHTS, _FD.pack(pinned.fd))]
        line.sendmsg([_ANSWER.pack(number, pinned.is_folder)], attached)


def _receive(line: socket.socket) -> tuple[int, Pin]:
    answer, attached, _, _ = line.recvmsg(_ANSWER.size, socket.CMSG_SPACE(_FD.size), socket.MSG_CMSG_CLOEXEC)
    number, is_folder = _ANSWER.unpack(answer) if answer else (errno.EPERM, False)
    return (
        (number, Pin(_FD.unpack(attached[0][2])[0], is_folder))
        if attached
        else (number or errno.EMFILE, Pin(-1, False))
    )
