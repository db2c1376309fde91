"""A program that does one file operation in a folder, as a given user.

Its request is a line of JSON on stdin. For a write, the file's bytes follow that line.
"""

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
    """The operations of a FileStore, on the folder `top`. Results go to stdout."""

    def __init__(self, top: str) -> None:
        os.makedirs(top, exist_ok=True)
        self._top = os.path.realpath(top)

    def stat(self, path: str) -> None:
        _print("", self._resolve(path))

    def entries(self, path: str, recursive: bool) -> None:
        if not os.path.isdir(resolved := self._resolve(path)):
            return self.stat(path)
        for name in self._names(resolved, recursive):
            if self._can_be_fetched(name):
                with suppress(FileNotFoundError):
                    _print(os.path.relpath(name, resolved), name)
            elif os.path.lexists(name):
                print(json.dumps([os.path.relpath(name, resolved), None, None, "a link or a special file"]))
        return None

    def read(self, path: str) -> None:
        if not os.path.isfile(resolved := self._resolve(path)):
            raise NotFound(f"There is no file {quoted(path)}.")
        with open(resolved, "rb") as file:
            shutil.copyfileobj(file, sys.stdout.buffer, _CHUNK)

    def write(self, path: str, size: int) -> None:
        if os.path.isdir(resolved := self._resolve(path)):
            raise BadInput(f"{quoted(path or '/')} is a folder.")
        os.makedirs(folder := os.path.dirname(resolved), exist_ok=True)
        draft = f"{folder}/.rota-{os.urandom(8).hex()}"
        try:
            with open(draft, "xb") as file:
                shutil.copyfileobj(sys.stdin.buffer, file, _CHUNK)
                if file.tell() != size:
                    raise BadInput("The file was cut short.")
                file.flush()
                os.fsync(file.fileno())
            with suppress(OSError):
                shutil.copymode(resolved, draft)
            os.rename(draft, resolved)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(draft)

    def make_folder(self, path: str) -> None:
        os.makedirs(self._resolve(path), exist_ok=True)

    def remove(self, path: str, recursive: bool) -> None:
        folder, name = os.path.split(path)
        if not name:
            raise BadInput("That is the top of the store. Name something in it.")
        resolved = os.path.join(self._resolve(folder), name)
        if os.path.islink(resolved) or not os.path.isdir(resolved):
            os.unlink(resolved)
        elif recursive:
            remove_tree(resolved)
            if os.path.lexists(resolved):
                os.rmdir(resolved)  # its error says why the folder could not be removed
        else:
            raise BadInput(f"{quoted(path)} is a folder. Add --recursive to remove it with all that is in it.")

    def _resolve(self, path: str) -> str:
        """Return a path's real location, and refuse one outside the store.

        A race here would reach only what this user could open anyway.
        """
        if not self._contains(resolved := os.path.realpath(os.path.join(self._top, path))):
            raise NotAllowed(f"{quoted(path)} leads out of its store, by a symbolic link.")
        return resolved

    def _contains(self, resolved: str) -> bool:
        return os.path.commonpath([self._top, resolved]) == self._top

    def _names(self, folder: str, recursive: bool) -> Iterator[str]:
        for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
            yield entry.path
            if recursive and entry.is_dir(follow_symlinks=False):
                yield from self._names(entry.path, recursive)

    def _can_be_fetched(self, path: str) -> bool:
        """Return whether a path is a file, a folder, or a link to a file in the store."""
        if os.path.islink(path):
            return os.path.isfile(path) and self._contains(os.path.realpath(path))
        return os.path.isfile(path) or os.path.isdir(path)


def _print(name: str, resolved: str) -> None:
    about = os.stat(resolved)
    print(json.dumps([name, None if os.path.isdir(resolved) else about.st_size, about.st_mtime]))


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
