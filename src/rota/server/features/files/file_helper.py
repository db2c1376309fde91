"""Does one thing in a folder, as a user. Its request is a line on stdin, and a file's bytes follow that."""

import errno
import json
import os
import shutil
import signal
import sys
from collections.abc import Iterator
from contextlib import suppress

from rota.model.errors import BadInput, NotAllowed, NotFound, RotaError, Unavailable, quoted
from rota.node.folders import remove_tree

_CHUNK = 1 << 20
_KINDS = {errno.ENOENT: NotFound, errno.EACCES: NotAllowed, errno.EPERM: NotAllowed, errno.EROFS: NotAllowed}
_MISNAMED = (errno.EISDIR, errno.ENOTDIR, errno.EEXIST, errno.ENAMETOOLONG, errno.ELOOP)


class FileHelper:
    def __init__(self, top: str) -> None:
        os.makedirs(top, exist_ok=True)
        self._top = os.path.realpath(top)

    def stat(self, path: str) -> None:
        _print("", self._place(path))

    def entries(self, path: str, recursive: bool) -> None:
        if not os.path.isdir(place := self._place(path)):
            return self.stat(path)
        for name in self._names(place, recursive):
            if self._can_be_fetched(name):
                with suppress(FileNotFoundError):
                    _print(os.path.relpath(name, place), name)
            elif os.path.lexists(name):
                print(json.dumps([os.path.relpath(name, place), None, None, "a link or a special file"]))
        return None

    def read(self, path: str) -> None:
        if not os.path.isfile(place := self._place(path)):
            raise NotFound(f"There is no file {quoted(path)}.")
        with open(place, "rb") as file:
            shutil.copyfileobj(file, sys.stdout.buffer, _CHUNK)

    def write(self, path: str, size: int) -> None:
        if os.path.isdir(place := self._place(path)):
            raise BadInput(f"{quoted(path or '/')} is a folder.")
        os.makedirs(folder := os.path.dirname(place), exist_ok=True)
        draft = f"{folder}/.rota-{os.urandom(8).hex()}"
        try:
            with open(draft, "xb") as file:
                shutil.copyfileobj(sys.stdin.buffer, file, _CHUNK)
                if file.tell() != size:
                    raise BadInput("The file was cut short.")
                file.flush()
                os.fsync(file.fileno())
            with suppress(OSError):
                shutil.copymode(place, draft)
            os.rename(draft, place)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(draft)

    def make_folder(self, path: str) -> None:
        os.makedirs(self._place(path), exist_ok=True)

    def remove(self, path: str, recursive: bool) -> None:
        folder, name = os.path.split(path)
        if not name:
            raise BadInput("That is the top of the store. Name something in it.")
        place = os.path.join(self._place(folder), name)
        if os.path.islink(place) or not os.path.isdir(place):
            os.unlink(place)
        elif recursive:
            remove_tree(place)
            if os.path.lexists(place):
                os.rmdir(place)  # which says why it stays
        else:
            raise BadInput(f"{quoted(path)} is a folder. Add --recursive to remove it with all that is in it.")

    def _place(self, path: str) -> str:
        """A race here would reach only what this user could open anyway."""
        if not self._holds(place := os.path.realpath(os.path.join(self._top, path))):
            raise NotAllowed(f"{quoted(path)} leads out of its store, by a symbolic link.")
        return place

    def _holds(self, place: str) -> bool:
        return os.path.commonpath([self._top, place]) == self._top

    def _names(self, folder: str, recursive: bool) -> Iterator[str]:
        for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
            yield entry.path
            if recursive and entry.is_dir(follow_symlinks=False):
                yield from self._names(entry.path, recursive)

    def _can_be_fetched(self, path: str) -> bool:
        """Of links, only those to files in the store."""
        if os.path.islink(path):
            return os.path.isfile(path) and self._holds(os.path.realpath(path))
        return os.path.isfile(path) or os.path.isdir(path)


def _print(name: str, place: str) -> None:
    about = os.stat(place)
    print(json.dumps([name, None if os.path.isdir(place) else about.st_size, about.st_mtime]))


def main() -> None:
    ids, top, op, arguments = json.loads(sys.stdin.buffer.readline())
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    if ids:
        os.setgroups(ids[2])
        os.setgid(ids[1])
        os.setuid(ids[0])
    os.umask(0o022)
    try:
        getattr(FileHelper(top), op)(**arguments)
    except OSError as error:
        kind = BadInput if error.errno in _MISNAMED else _KINDS.get(error.errno or 0, Unavailable)
        sys.exit(f"{kind.code} {quoted(arguments['path'] or '/')}: {error.strerror}.")
    except RotaError as error:
        sys.exit(f"{error.code} {error}")


if __name__ == "__main__":
    main()
