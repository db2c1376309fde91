"""Volumes on the server's machine.

volumes/ID/image      an ext4 filesystem in a sparse file, where this server can mount one
volumes/ID/data       where that is mounted while it is attached; with no image, the volume itself
volumes/ID/attached/  a file for each attempt that has it, which holds that one's uid

Only those attempts' owners can pass volumes/ID. Every method waits for the disk, and raises OSError.
"""

import errno
import os
import shutil
import subprocess
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile

from rota.model.volumes import Backing
from rota.model.words import format_size
from rota.storage import gates

_PATH = "/usr/sbin:/sbin:/usr/bin:/bin"
# The defaults for a small filesystem would serve it badly once it has grown.
_FORMAT = ("mkfs.ext4", "-q", "-m0", "-b4096", "-i8192")
_TO_BE_LET_GO = 10


class Disk:
    def __init__(self, home: Path, volume_id: str) -> None:
        self.top = home / "volumes" / volume_id
        self._image, self._data, self._attached = (self.top / name for name in ("image", "data", "attached"))

    @classmethod
    def all(cls, home: Path) -> list["Disk"]:
        return [cls(home, path.name) for path in (home / "volumes").glob("*")]

    def make(self, size: int, shared: bool) -> Backing:
        gates.make_passage(self.top.parent)
        for folder in (self.top, self._attached):
            folder.mkdir(0o700)
        if os.geteuid() != 0:
            return self._make_folder(shared, "only a server that is root can mount a filesystem")
        self._require_possible(size)
        try:
            self._image.touch(0o600)
            _run(*_FORMAT, self._image, f"{size >> 10}k")
            self._mount()
        except OSError as error:
            self._unmount()
            self._image.unlink(missing_ok=True)
            if error.errno == errno.ENOSPC:
                raise
            return self._make_folder(shared, f"this machine could not make a filesystem ({error.strerror})")
        try:
            self._open_up(shared)
        finally:
            self._unmount()
        return self._backing(size)

    def grow(self, size: int) -> Backing | None:
        """None for a plain folder, which has no size to change."""
        if not self._image.exists():
            return None
        self._require_possible(size)
        self._let_go()
        _run("e2fsck", "-fp", self._image, fine=(0, 1))
        _run("resize2fs", self._image, f"{size >> 10}K")
        return self._backing(size)

    def close(self) -> None:
        """After this, its folder can be removed like any other."""
        self._unmount()
        self._image.unlink(missing_ok=True)

    def attach(self, attempt: str, uid: int) -> None:
        (self._attached / attempt).write_text(str(uid))
        if self._image.exists() and not self._data.is_mount():
            self._mount()
        self._admit()

    def attempts(self) -> list[str]:
        return [path.name for path in self._attached.glob("*")]

    def detach(self, attempt: str) -> None:
        if (marker := self._attached / attempt).exists():
            if self.attempts() == [attempt]:
                self._unmount()
            marker.unlink()
            self._admit()

    def _require_possible(self, size: int) -> None:
        with TemporaryFile(dir=self.top) as trial:
            try:
                trial.truncate(size)
            except OSError as error:
                if error.errno not in (errno.EFBIG, errno.EINVAL):
                    raise
                cause = f"the server's disk cannot hold a file of {format_size(size)}. Ask for less"
                raise OSError(errno.EFBIG, cause) from None

    def _backing(self, size: int) -> Backing:
        free = shutil.disk_usage(self.top).free
        note = f"It takes room as it fills, and the server's disk has only {format_size(free)}." if free < size else ""
        return Backing(str(self._data), True, note)

    def _make_folder(self, shared: bool, why: str) -> Backing:
        self._data.mkdir()
        self._open_up(shared)
        return Backing(str(self._data), False, f"It is a plain folder, and its size is not enforced: {why}.")

    def _open_up(self, shared: bool) -> None:
        if os.geteuid() == 0:
            self._data.chmod(0o777)
            if shared:
                with suppress(OSError):
                    gates.open_within(self._data)

    def _admit(self) -> None:
        if os.geteuid() != 0:
            return
        uids = {int(path.read_text() or 0) for path in self._attached.iterdir()}
        try:
            gates.admit(self.top, uids)
        except OSError as error:
            if not gates.lacks_acls(error):
                raise
            # They can pass but change nothing, and the name is one that nobody else was told.
            self.top.chmod(0o711 if uids else 0o700)

    def _mount(self) -> None:
        self._data.mkdir(0o700, exist_ok=True)
        _run("mount", "-t", "ext4", "-o", "loop,discard,nosuid,nodev", self._image, self._data)
        with suppress(OSError):  # a database refuses a folder that is not empty
            (self._data / "lost+found").rmdir()

    def _unmount(self) -> None:
        """Other jobs' namespaces have copies of the mount, which go when its folder does."""
        if self._image.exists():
            if self._data.is_mount():
                _run("umount", "--lazy", self._data)
            with suppress(FileNotFoundError):
                self._data.rmdir()

    def _let_go(self) -> None:
        self._unmount()
        deadline = time.monotonic() + _TO_BE_LET_GO
        while _run("losetup", "--associated", self._image):
            if time.monotonic() > deadline:
                raise OSError(errno.EBUSY, "a process outside Rota has a file open in it")
            time.sleep(0.05)


def _run(*command: str | Path, fine: Collection[int] = (0,)) -> str:
    if not shutil.which(command[0], path=_PATH):
        raise OSError(errno.ENOENT, f"{command[0]} is not installed")
    ran = subprocess.run(command, input="", capture_output=True, text=True, env={"PATH": _PATH}, check=False)
    if ran.returncode not in fine:
        said = " ".join((ran.stderr or ran.stdout).split()).rstrip(".")[-300:]
        raise OSError(errno.ENOSPC if os.strerror(errno.ENOSPC) in said else errno.EIO, said)
    return ran.stdout
