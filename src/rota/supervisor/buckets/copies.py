"""A bucket that is copied in before the job, and whose changes are copied out after it.

Only what the job changed is sent or deleted, so what others write to the bucket meanwhile stays. Root fills the folder
before its owner can reach it, and from then on reads it only as them.
"""

from __future__ import annotations

import json
import os
import shutil
from contextlib import suppress

from rota.model.words import format_size
from rota.supervisor.buckets import rclone
from rota.supervisor.buckets.plans import Plan
from rota.supervisor.buckets.sources import Failed, Source
from rota.supervisor.tree import libc

LISTING = ".before"  # there from when the copy is whole until its changes have been sent

_LINK = ".rclonelink"
_MANY = ("--transfers=8", "--retries=1", "--low-level-retries=4")


class Copied(Source):
    def __init__(self, plan: Plan, number: int) -> None:
        super().__init__(plan, number)
        self._remote = rclone.remote(f"{self.order.path}/")

    @property
    def keeps_in(self) -> str:
        return self.place

    def open(self) -> None:
        os.makedirs(self.place, 0o700, exist_ok=True)
        remote = rclone.remote(f"{self.order.path}/", marked=False)
        size = json.loads(self._run("size", "--json", *rclone.QUICK, remote))["bytes"]
        if size > (free := shutil.disk_usage(self.place).free):
            raise Failed(
                f"a copy of it needs {format_size(size)}, and the node has {format_size(free)}. "
                f"Ask for a part of it, as in --bucket {self.order.name}/FOLDER:PATH"
            )
        if size or self._run("lsf", remote):
            self._run("copy", *_MANY, "--create-empty-src-dirs", "--use-server-modtime", remote, self.place)
        self._hand_over()
        if not self.order.read_only:
            self._note_listing()

    def drain(self) -> bool:
        try:
            with open(self._private(LISTING), "rb") as file:
                before = _parsed(file.read())
        except FileNotFoundError:
            return True
        try:
            self._send(before, _parsed(self._listing()))
        except Failed as error:
            self.trouble = str(error)
            return False
        os.unlink(self._private(LISTING))
        self._sync()  # with its listing, a folder that was removed would stand for so many deletions
        return True

    def remove(self) -> None:
        shutil.rmtree(self.place, ignore_errors=True)

    def _hand_over(self) -> None:
        """Links are made last and from the bottom up, so that nothing was ever written through one."""
        owner = self._plan.owner
        for folder, _, names in os.walk(self.place, topdown=False):
            for path in (os.path.join(folder, name) for name in names):
                os.chmod(path, 0o700)
                made = _as_link(path) if path.endswith(_LINK) else path
                if owner:
                    os.lchown(made, owner.uid, owner.gid)
            if owner:
                os.chown(folder, owner.uid, owner.gid)

    def _note_listing(self) -> None:
        with open(self._private(".draft"), "wb") as file:
            file.write(self._listing())
        self._sync()  # or a power loss could leave files that seem to have been emptied
        os.rename(file.name, self._private(LISTING))

    def _sync(self) -> None:
        if self._plan.kept:
            folder = os.open(self._plan.private, os.O_RDONLY)
            libc.syncfs(folder)
            os.close(folder)

    def _listing(self) -> bytes:
        options = ("--recursive", "--links", "--format=tsp", "--time-format=max")
        lines = self._run("lsf", *options, self.place, user=self._plan.owner).split(b"\n")
        return b"".join(b"%d,%s\n" % (self._changed_at(line.split(b";", 2)[2]), line) for line in lines if line)

    def _changed_at(self, name: bytes) -> int:
        """A store's times are in seconds, so a file that is renamed over another may have its time and size too."""
        try:
            return os.lstat(os.path.join(os.fsencode(self.place), name)).st_ctime_ns
        except OSError:  # it is a link, or rclone spells it otherwise
            return 0

    def _send(self, before: dict[bytes, bytes], now: dict[bytes, bytes]) -> None:
        """Deletions come last, so that a file that was renamed is never missing under both names."""
        changed = [name for name, version in now.items() if before.get(name) != version and not name.endswith(b"/")]
        gone = before.keys() - now.keys()
        folders = {name for name in gone if name.endswith(b"/")}
        self.unsent, chosen = len(changed), ("--files-from-raw=-", "--no-traverse", *_MANY)
        if changed or gone:
            self._prove()
            self.trouble = ""
        if changed:
            words = ("copy", "--links", "--no-check-dest", *chosen, self.place, self._remote)
            self._run(*words, given=b"\n".join(changed), user=self._plan.owner)
        if gone - folders:
            self._run("delete", *chosen, self._remote, given=b"\n".join(gone - folders))
        for name in folders:
            if name[:-1].rpartition(b"/")[0] + b"/" not in folders:
                with suppress(Failed):  # it had no marker
                    self._run(*rclone.removal("rmdirs", f"{self.order.path}/{os.fsdecode(name)}"))


def _parsed(listing: bytes) -> dict[bytes, bytes]:
    """Each name's times and size. rclone spells a newline in a name otherwise."""
    fields = (line.split(b";", 2) for line in listing.split(b"\n") if line)
    return {name: moment + size for moment, size, name in fields}


def _as_link(path: str) -> str:
    """It stays a file if it cannot be one."""
    try:
        with open(path, "rb") as file:
            os.symlink(file.read(4096), path[: -len(_LINK)])
    except (OSError, ValueError):
        return path
    os.unlink(path)
    return path[: -len(_LINK)]
