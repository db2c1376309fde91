"""Serves version 3 of SFTP on its standard streams. A supervisor can also run it in a fork; see exec/session.py."""

from __future__ import annotations

import errno
import itertools
import os
import stat
import struct
import time
from typing import Callable, Iterator

_INIT, _VERSION = 1, 2
_STATUS, _HANDLE, _DATA, _NAME, _ATTRS, _EXTENDED_REPLY = 101, 102, 103, 104, 105, 201
_OK, _EOF, _NO_SUCH_FILE, _DENIED, _FAILURE, _BAD_MESSAGE, _UNSUPPORTED = 0, 1, 2, 3, 4, 5, 8
_BY_ERRNO = {errno.ENOENT: _NO_SUCH_FILE, errno.ENOTDIR: _NO_SUCH_FILE, errno.EACCES: _DENIED, errno.EPERM: _DENIED}
_SIZE, _OWNER, _MODE, _TIMES = 1, 2, 4, 8
_ACCESS = {2: os.O_WRONLY, 3: os.O_RDWR}
_OPEN_FLAGS = {4: os.O_APPEND, 8: os.O_CREAT, 16: os.O_TRUNC, 32: os.O_EXCL}
_LONGEST_PACKET = 1 << 18
_LONGEST_DATA = _LONGEST_PACKET - 1024
_NAMES_AT_ONCE = 100


class Packet:
    """Reads the fields of one request, in order."""

    def __init__(self, data: bytes) -> None:
        self._data, self._at = data, 0

    def number(self, layout: str = "I") -> int:
        value: int = struct.unpack_from(f"!{layout}", self._data, self._at)[0]
        self._at += struct.calcsize(f"!{layout}")
        return value

    def text(self) -> bytes:
        size = self.number()
        self._at += size
        return self._data[self._at - size : self._at]

    def mode(self, default: int) -> int:
        """Read the attributes that come next, and return their permission bits."""
        return self.attributes().get(_MODE, [default])[0] & 0o7777

    def attributes(self) -> dict[int, list[int]]:
        flags, layouts = self.number(), {_SIZE: "Q", _OWNER: "II", _MODE: "I", _TIMES: "II"}
        return {flag: [*map(self.number, layout)] for flag, layout in layouts.items() if flags & flag}


def _text(data: bytes) -> bytes:
    return struct.pack("!I", len(data)) + data


def _status(code: int, words: str = "") -> tuple[int, bytes]:
    return _STATUS, struct.pack("!I", code) + _text(words.encode()) + _text(b"")


def _attributes(found: os.stat_result) -> bytes:
    times = (min(max(int(moment), 0), (1 << 32) - 1) for moment in (found.st_atime, found.st_mtime))
    flags = _SIZE | _OWNER | _MODE | _TIMES
    return struct.pack("!IQIIIII", flags, found.st_size, found.st_uid, found.st_gid, found.st_mode, *times)


def _one_name(name: bytes) -> tuple[int, bytes]:
    return _NAME, struct.pack("!I", 1) + _text(name) * 2 + bytes(4)


def _entries(folder: bytes, names: list[bytes]) -> Iterator[bytes]:
    for name in names:
        try:
            found = os.lstat(os.path.join(folder, name))
        except OSError:
            continue
        changed = time.strftime("%b %e %H:%M", time.localtime(found.st_mtime))
        line = f"{stat.filemode(found.st_mode)} {found.st_nlink:4} {found.st_uid:<8} {found.st_gid:<8} "
        yield _text(name) + _text(f"{line}{found.st_size:8} {changed} ".encode() + name) + _attributes(found)


def _change(target: bytes | int, wanted: dict[int, list[int]]) -> None:
    if _SIZE in wanted:
        os.truncate(target, wanted[_SIZE][0])
    if _OWNER in wanted:
        os.chown(target, wanted[_OWNER][0], wanted[_OWNER][1])
    if _MODE in wanted:
        os.chmod(target, wanted[_MODE][0] & 0o7777)
    if _TIMES in wanted:
        os.utime(target, (wanted[_TIMES][0], wanted[_TIMES][1]))


def _rename(old: bytes, new: bytes) -> None:
    if os.path.lexists(new):
        raise OSError(errno.EEXIST, os.strerror(errno.EEXIST))
    os.rename(old, new)


def _statvfs(path: bytes) -> tuple[int, bytes]:
    found = os.statvfs(path)
    return _EXTENDED_REPLY, struct.pack("!11Q", *found[:8], found.f_fsid, found.f_flag & 3, found.f_namemax)


class Server:
    """Answers SFTP requests. Each handler returns the kind and body of its answer, or None for plain success."""

    def __init__(self) -> None:
        self._files: dict[bytes, int] = {}
        self._folders: dict[bytes, Iterator[bytes]] = {}
        self._handles = (b"%d" % number for number in itertools.count())
        self._requests: dict[int | bytes, Callable[[Packet], tuple[int, bytes] | None]] = {
            3: self._open,
            4: self._close,
            5: self._read,
            6: self._write,
            7: lambda packet: (_ATTRS, _attributes(os.lstat(packet.text()))),
            8: lambda packet: (_ATTRS, _attributes(os.fstat(self._files[packet.text()]))),
            9: lambda packet: _change(packet.text(), packet.attributes()),
            10: lambda packet: _change(self._files[packet.text()], packet.attributes()),
            11: self._open_folder,
            12: self._read_folder,
            13: lambda packet: os.unlink(packet.text()),
            14: lambda packet: os.mkdir(packet.text(), packet.mode(0o777)),
            15: lambda packet: os.rmdir(packet.text()),
            16: lambda packet: _one_name(os.path.realpath(packet.text())),
            17: lambda packet: (_ATTRS, _attributes(os.stat(packet.text()))),
            18: lambda packet: _rename(packet.text(), packet.text()),
            19: lambda packet: _one_name(os.readlink(packet.text())),
            20: lambda packet: os.symlink(packet.text(), packet.text()),  # in OpenSSH's order, which clients follow
            b"posix-rename@openssh.com": lambda packet: os.rename(packet.text(), packet.text()),
            b"hardlink@openssh.com": lambda packet: os.link(packet.text(), packet.text()),
            b"fsync@openssh.com": lambda packet: os.fsync(self._files[packet.text()]),
            b"statvfs@openssh.com": lambda packet: _statvfs(packet.text()),
        }

    def answer(self, packet: Packet) -> bytes:
        kind, number = packet.number("B"), packet.number()
        if kind == _INIT:
            names = (name for name in self._requests if isinstance(name, bytes))
            offers = (_text(name) + _text(b"2" if name.startswith(b"statvfs") else b"1") for name in names)
            return struct.pack("!BI", _VERSION, 3) + b"".join(offers)
        try:
            handle = self._requests.get(packet.text() if kind == 200 else kind)
            kind, body = (handle(packet) or _status(_OK)) if handle else _status(_UNSUPPORTED)
        except OSError as error:
            kind, body = _status(_BY_ERRNO.get(error.errno or 0, _FAILURE), error.strerror or "")
        except (KeyError, ValueError, OverflowError, struct.error):
            kind, body = _status(_BAD_MESSAGE)
        return struct.pack("!BI", kind, number) + body

    def _open(self, packet: Packet) -> tuple[int, bytes]:
        path, wanted, handle = packet.text(), packet.number(), next(self._handles)
        flags = _ACCESS.get(wanted & 3, os.O_RDONLY) | sum(flag for bit, flag in _OPEN_FLAGS.items() if wanted & bit)
        self._files[handle] = os.open(path, flags, packet.mode(0o666))
        return _HANDLE, _text(handle)

    def _close(self, packet: Packet) -> None:
        if self._folders.pop(handle := packet.text(), None) is None:
            os.close(self._files.pop(handle))

    def _read(self, packet: Packet) -> tuple[int, bytes]:
        fd, offset, size = self._files[packet.text()], packet.number("Q"), packet.number()
        data = os.pread(fd, min(size, _LONGEST_DATA), offset)
        return (_DATA, _text(data)) if data else _status(_EOF)

    def _write(self, packet: Packet) -> None:
        fd, offset, data = self._files[packet.text()], packet.number("Q"), packet.text()
        while data:
            written = os.pwrite(fd, data, offset)
            data, offset = data[written:], offset + written

    def _open_folder(self, packet: Packet) -> tuple[int, bytes]:
        path, handle = packet.text() or b".", next(self._handles)
        self._folders[handle] = _entries(path, [b".", b"..", *os.listdir(path)])
        return _HANDLE, _text(handle)

    def _read_folder(self, packet: Packet) -> tuple[int, bytes]:
        entries = list(itertools.islice(self._folders[packet.text()], _NAMES_AT_ONCE))
        return (_NAME, struct.pack("!I", len(entries)) + b"".join(entries)) if entries else _status(_EOF)


def main() -> None:
    server = Server()
    with open(0, "rb") as requests, open(1, "wb") as answers:
        while 0 < (size := int.from_bytes(requests.read(4), "big")) <= 4 * _LONGEST_PACKET:
            if len(data := requests.read(size)) < size:
                return
            answers.write(_text(server.answer(Packet(data))))
            answers.flush()


if __name__ == "__main__":
    main()
