"""Stores volumes on the server's machine, as ext4 images or plain folders.

volumes/ID/image           an ext4 filesystem in a fully allocated file, where this server can mount one
volumes/ID/data            where that is mounted while it is attached; with no image, the volume itself
volumes/ID/attached/       a file for each attempt that has it, which holds that one's uid, and "ro" for a reader
volumes/ID/failed.ATTEMPT  says that a write failed while that attempt could write
volumes/ID/damaged         says that a write failed, and that e2fsck has not run since

Only those attempts' owners can pass volumes/ID. Every method waits for the disk, and raises OSError.
The last two are hard links to the image, since a full disk may have no inode or block for a new file.
"""

import errno
import os
import re
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile

from rota.model.storage.volumes import Backing
from rota.model.words import format_size
from rota.storage import loop_devices, shared_folders
from rota.storage.loop_devices import run

# The defaults for a small filesystem would serve it badly once it has grown. A new image reads as zeros already.
_FORMAT = ("mkfs.ext4", "-q", "-m0", "-b4096", "-i8192", "-Enodiscard,lazy_itable_init=1,lazy_journal_init=1")
_RELEASE_TIMEOUT = 10
_READER = " ro"
_ATTEMPT = re.compile(r"[0-9]+\.[0-9]+")


class Disk:
    """The files of one volume."""

    def __init__(self, home: Path, volume_id: str) -> None:
        self.top = home / "volumes" / volume_id
        self._image, self._data, self._attached = (self.top / name for name in ("image", "data", "attached"))
        self._damaged = self.top / "damaged"

    @classmethod
    def all(cls, home: Path) -> list["Disk"]:
        return [cls(home, path.name) for path in (home / "volumes").glob("*")]

    @property
    def allocated(self) -> int:
        """How many bytes its image takes on the server's disk."""
        return loop_devices.allocated(self._image) if self._image.exists() else 0

    @property
    def missing(self) -> int:
        """How many bytes of its image are not allocated. Earlier releases made sparse images."""
        return loop_devices.missing(self._image) if self._image.exists() else 0

    @property
    def is_lost(self) -> bool:
        """Whether it has neither an image nor a folder of data."""
        return not (self._image.exists() or self._data.exists())

    @property
    def damaged(self) -> bool:
        return self._damaged.exists()

    def make(self, size: int) -> Backing:
        """Create the volume as an ext4 image, or as a plain folder where this server cannot mount one."""
        shared_folders.make_traversable(self.top.parent)
        for folder in (self.top, self._attached):
            folder.mkdir(0o700)
        if os.geteuid() != 0:
            return self._make_folder("only a server that is root can mount a filesystem")
        self._require_possible(size)
        loop_devices.create(self._image)
        self._reserve_all(size)
        try:
            run(*_FORMAT, self._image, f"{size >> 10}k")
            self._mount()
        except OSError as error:
            self.close()
            if error.errno == errno.ENOSPC:
                raise
            return self._make_folder(f"this machine could not make a filesystem ({error.strerror})")
        try:
            self._open_up()
        finally:
            self._unmount()
        if self.damaged:
            raise OSError(errno.EIO, "the server's disk failed a write to it")
        self._reserve_all(size)  # on some filesystems mkfs zeroes a range by punching it out
        return Backing(str(self._data), True)

    def grow(self, size: int) -> Backing | None:
        """Enlarge the image and its filesystem. Return None for a plain folder, which has no size to change."""
        if not self._image.exists():
            return None
        self._require_possible(size)
        self._release_image()
        before = self._image.stat().st_size
        try:
            self._reserve_all(max(size, before))
            self._repair()
        except OSError:
            os.truncate(self._image, before)
            raise
        run("resize2fs", self._image, f"{size >> 10}K")
        self.reserve()  # resize2fs may zero a range by punching it out
        return Backing(str(self._data), True)

    def reserve(self) -> None:
        """Allocate what its image lacks. It may be mounted and in use."""
        if self.missing:
            loop_devices.reserve(self._image, self._image.stat().st_size)

    def adopt(self) -> None:
        """Keep a mount that an earlier server made from giving space back."""
        if self._image.exists():
            self._mount()
            loop_devices.remount(self._data)

    def close(self) -> None:
        """Unmount and delete the image, so that the volume's folder can be removed like any other."""
        self._unmount()
        self._image.unlink(missing_ok=True)

    def attach(self, attempt: str, uid: int, writes: bool, members: Collection[int]) -> None:
        """Mount it for an attempt. `members` are the uids that share a team's volume, and none for a personal one.

        A reader changes nothing in an image that is not allocated or is damaged, so its data can still be read.
        """
        if self.is_lost:
            raise OSError(errno.ENOENT, "its files are gone from the server's disk. `rota doctor` says more")
        if writes:
            self.reserve()
        self._attached.mkdir(0o700, exist_ok=True)
        (self._attached / attempt).write_text(f"{uid}{'' if writes else _READER}")
        if self._image.exists():
            self._mount()
            if writes and (self.damaged or loop_devices.has_errors(self._data)):
                self._repair_for(attempt)
        if members and os.geteuid() == 0 and (writes or not (self.missing or self.damaged)):
            self._share(members)
        self._admit()

    def attempts(self) -> list[str]:
        """Return the attempts that have it. Stray entries among their markers are ignored."""
        return [path.name for path in self._attached.glob("*") if _ATTEMPT.fullmatch(path.name) and path.is_file()]

    def flush(self, attempt: str) -> bool:
        """Write out what is cached, and return whether all that the attempt wrote has arrived."""
        if self._image.exists() and attempt in self._writers():
            self._mount()  # after a reboot, its errors are in the image
            self._flush()
        return not self._failure(attempt).exists()

    def detach(self, attempt: str) -> None:
        if (marker := self._attached / attempt).exists():
            if self.attempts() == [attempt]:
                self._unmount()
            self._failure(attempt).unlink(missing_ok=True)
            marker.unlink()
            self._admit()

    def _writers(self) -> list[str]:
        """Return the attempts that may write.

        One whose marker is damaged counts, so that its writes are still flushed and checked.
        """
        return [attempt for attempt in self.attempts() if not self._marker(attempt).endswith(_READER)]

    def _marker(self, attempt: str) -> str:
        return (self._attached / attempt).read_text("ascii", "replace")

    def _failure(self, attempt: str) -> Path:
        return self.top / f"failed.{attempt}"

    def _flush(self) -> None:
        """Flush the mount.

        The kernel reports a write error only once, so one is recorded for every attempt that may have lost data by it.
        """
        if self._is_mounted() and not loop_devices.flush(self._data):
            for mark in (*map(self._failure, self._writers()), self._damaged):
                with suppress(FileExistsError):
                    mark.hardlink_to(self._image)

    def _reserve_all(self, size: int) -> None:
        if why := loop_devices.shortage(self.top, size - self.allocated):
            raise OSError(errno.ENOSPC, f"{why}. Ask for less, or ask an admin to free some")
        if not loop_devices.reserve(self._image, size):
            raise OSError(
                errno.EOPNOTSUPP,
                f"the filesystem of {self.top.parent} cannot reserve space, so a full disk would lose a volume's "
                "writes. An admin can mount an ext4 or XFS filesystem there",
            )

    def _require_possible(self, size: int) -> None:
        with TemporaryFile(dir=self.top) as trial:
            try:
                trial.truncate(size)
            except OSError as error:
                if error.errno not in (errno.EFBIG, errno.EINVAL):
                    raise
                cause = f"the server's disk cannot hold a file of {format_size(size)}. Ask for less"
                raise OSError(errno.EFBIG, cause) from None

    def _repair_for(self, attempt: str) -> None:
        if others := sorted(set(self.attempts()) - {attempt}):
            raise OSError(
                errno.EBUSY,
                f"a write to it has failed, and it can be repaired only once run {others[0].partition('.')[0]} "
                "has ended. Until then it can be read, with :ro",
            )
        self._release_image()
        self._repair()
        self._failure(attempt).unlink(missing_ok=True)  # it has written nothing yet
        self.reserve()
        self._mount()

    def _repair(self) -> None:
        try:
            run("e2fsck", "-fp", "-Enodiscard", self._image, fine=(0, 1))
        except OSError as error:
            advice = f"An admin can run `e2fsck -f {self._image}`"
            raise OSError(error.errno, f"its filesystem could not be repaired ({error.strerror}). {advice}") from None
        self._damaged.unlink(missing_ok=True)

    def _make_folder(self, why: str) -> Backing:
        self._data.mkdir()
        self._open_up()
        return Backing(str(self._data), False, f"It is a plain folder, and its size is not enforced: {why}.")

    def _open_up(self) -> None:
        if os.geteuid() == 0:
            self._data.chmod(0o777)

    def _share(self, members: Collection[int]) -> None:
        try:
            shared_folders.share(self._data, members)
        except OSError as error:
            if not shared_folders.lacks_acls(error):
                raise

    def _admit(self) -> None:
        """Let only the owners of the attached attempts into the volume's folder."""
        if os.geteuid() != 0:
            return
        written = (self._marker(attempt).removesuffix(_READER) for attempt in self.attempts())
        uids = {int(uid) for uid in written if uid.isdecimal()}
        try:
            shared_folders.admit(self.top, uids)
        except OSError as error:
            if not shared_folders.lacks_acls(error):
                raise
            # They can pass but change nothing, and the name is one that nobody else was told.
            self.top.chmod(0o711 if uids else 0o700)

    def _is_mounted(self) -> bool:
        return self._image.exists() and self._data.is_mount()

    def _mount(self) -> None:
        if self._is_mounted():
            return
        self._data.mkdir(0o700, exist_ok=True)
        loop_devices.mount(self._image, self._data)
        with suppress(OSError):  # a database refuses a folder that is not empty
            (self._data / "lost+found").rmdir()

    def _unmount(self) -> None:
        if self._is_mounted():
            self._flush()
            loop_devices.unmount(self._data)
        elif self._image.exists():
            with suppress(FileNotFoundError):
                self._data.rmdir()

    def _release_image(self) -> None:
        """Unmount the image, and wait until no loop device has it open."""
        self._unmount()
        deadline = time.monotonic() + _RELEASE_TIMEOUT
        while run("losetup", "--associated", self._image):
            if time.monotonic() > deadline:
                raise OSError(errno.EBUSY, "a process outside Rota has a file open in it")
            time.sleep(0.05)
