"""A bucket that is copied in before the job, and whose changes are copied out as the job goes and after it.

Only what the job changed is sent or deleted, so what others write to the bucket meanwhile stays. Root fills the folder
before its owner can reach it, and from then on reads it only as them.
"""

from __future__ import annotations

import json
import os
import shutil
import time
from contextlib import suppress
from typing import Collection, Dict, Iterable

from rota.model.words import format_size
from rota.node import processes
from rota.node.buckets import open_files, plans
from rota.node.buckets.plans import BucketPlan
from rota.node.buckets.sources import Failed, Source
from rota.node.folders import remove_tree
from rota.node.processes import libc

LISTING = ".before"  # what the store has of the folder, from when the copy is whole until all changes have been sent

Listing = Dict[bytes, bytes]  # each name's version, which is "CTIME,MTIME;SIZE"

_MAYBE_SENT = b"0,;0"  # the version of a new file, while its first upload is under way
_LINK, _PARTIAL = ".rclonelink", ".partial"
_MANY = ("--transfers=8", "--retries=1", "--low-level-retries=4")
_CHOSEN = ("--files-from-raw=-", "--no-traverse", *_MANY)
_LEAST_PAUSE, _LONGEST_PAUSE, _PAUSE_PER_SECOND = 1, 60, 5  # between passes, by how long the last one took
_QUIET_ON_OTHER_NODES = 10
_SAMPLE = 20  # of the files that differ from their ETag, all of which must be encrypted


class Copied(Source):
    """A bucket as a local copy. Each *pass* lists the copy, and uploads how it differs from the saved listing."""

    def __init__(self, plan: BucketPlan, number: int) -> None:
        super().__init__(plan, number)
        self._remote, self._staged = plans.remote(f"{self.bucket.path}/"), f"{self.place}.staged"
        self._sender: int | None = None  # the process that makes a pass while the job runs
        self._began = self._next_pass = 0.0

    @property
    def unsent_folder(self) -> str:
        return self.place

    def open(self) -> None:
        os.makedirs(self.place, 0o700, exist_ok=True)
        remote = plans.remote(f"{self.bucket.path}/", marked=False)
        size = json.loads(self._run("size", "--json", *plans.QUICK, remote))["bytes"]
        if size > (free := self._room()):
            raise Failed(
                f"a copy of it needs {format_size(size)}, and the node has {format_size(free)} to give. "
                f"Ask for a part of it, as in --bucket {self.bucket.name}/FOLDER:PATH"
            )
        if size or self._run("lsf", remote):
            self._run("copy", *_MANY, "--create-empty-src-dirs", "--use-server-modtime", remote, self.place)
            self._verify(remote)
        self._hand_over()
        if not self.bucket.read_only:
            self._save(self._listing())
            open_files.record_open(self._plan)

    def monitor(self) -> None:
        """Note the open files, and start a pass if one is due.

        A child process makes the pass, so that open files are noted every second however long it takes.
        """
        if self.bucket.read_only:
            return
        with suppress(OSError):
            open_files.record_open(self._plan)
            if not self._is_sending() and time.monotonic() > self._next_pass:
                self._start_pass()

    def stage_out(self) -> bool:
        if self._is_sending():
            return False
        if not os.path.exists(self._private(LISTING)):
            return True
        try:
            now = self._listing()  # first, since another node may stage out the folder meanwhile and begin to empty it
            self._send_rest(self._saved(), now)
            os.unlink(self._private(LISTING))
        except (Failed, FileNotFoundError) as error:
            self.error = str(error)
            return False
        self._sync()  # if the listing came back after a power loss, the removed files would count as deletions
        return True

    def remove(self) -> None:
        for folder in (self._private(".folders"), self._staged, self.place):
            remove_tree(folder)

    def _room(self) -> int:
        return max(shutil.disk_usage(self.place).free - self._plan.keep_free, 0)

    def _verify(self, remote: str) -> None:
        """Compare each file with the store's MD5. One that differs is fetched again, since it may have just changed."""
        if not (differing := self._differing(remote)):
            return
        sample = differing[:_SAMPLE]
        headers = self._try("lsf", "--dump=headers", *_CHOSEN, remote, given=b"\n".join(sample)).stderr
        if plans.count_encrypted(headers) >= len(sample):
            return
        self._run("copy", "--ignore-times", *_CHOSEN, remote, self.place, given=b"\n".join(differing))
        if wrong := sorted(set(self._differing(remote)) & set(differing)):
            raise Failed(f"{os.fsdecode(wrong[0])!r} was fetched twice, and does not have the store's checksum")

    def _differing(self, remote: str) -> list[bytes]:
        ran = self._try("check", "--one-way", "--combined=-", "--use-server-modtime", *_MANY, remote, self.place)
        lines = ran.stdout.split(b"\n")
        if ran.returncode and (not ran.stdout or any(line.startswith(b"! ") for line in lines)):
            raise Failed(plans.complaint(ran.stderr))
        return [line[2:] for line in lines if line.startswith(b"* ")]

    def _hand_over(self) -> None:
        """Give the copy to the job's owner, and restore its links.

        Links are made last and from the bottom up, so that nothing is ever written through one.
        """
        owner = self._plan.owner
        for folder, _, names in os.walk(self.place, topdown=False):
            for path in (os.path.join(folder, name) for name in names):
                os.chmod(path, 0o700)
                made = _as_link(path) if path.endswith(_LINK) else path
                if owner:
                    os.lchown(made, owner.uid, owner.gid)
            if owner:
                os.chown(folder, owner.uid, owner.gid)

    def _saved(self) -> Listing:
        with open(self._private(LISTING), "rb") as file:
            return _parsed(file.read())

    def _save(self, listing: Listing, *, of_new_copy: bool = True) -> None:
        with open(self._private(".draft"), "wb") as file:
            file.writelines(b"%s;%s\n" % (version, name) for name, version in listing.items())
            file.flush()
            os.fsync(file.fileno())
        if of_new_copy:
            self._sync()  # or a power loss could leave files that seem to have been emptied
        os.rename(file.name, self._private(LISTING))

    def _sync(self) -> None:
        if self._plan.kept:
            folder = os.open(self._plan.private, os.O_RDONLY)
            libc.syncfs(folder)
            os.close(folder)

    def _listing(self) -> Listing:
        """List the copy as it is now.

        A store's times are in seconds, so a file that is renamed over another is detected by its ctime.
        """
        options = ("--recursive", "--links", "--format=tsp", "--time-format=max")
        listed = _parsed(self._run("lsf", *options, self.place, user=self._plan.owner))
        return {name: b"%d,%s" % (self._changed_at(name), version) for name, version in listed.items()}

    def _stat(self, name: bytes) -> os.stat_result | None:
        """Return a file's status, or None if it has gone, is a link, or has a name that rclone encodes."""
        with suppress(OSError):
            return os.lstat(os.path.join(os.fsencode(self.place), name))
        return None

    def _changed_at(self, name: bytes) -> int:
        return file.st_ctime_ns if (file := self._stat(name)) else 0

    def _start_pass(self) -> None:
        parent, self._began = os.getpid(), time.monotonic()
        if pid := os.fork():
            self._sender = pid
            return
        failure = "Rota's own program failed"
        try:
            processes.die_with(parent)
            self._send_closed()
            failure = ""
        except (Failed, OSError) as error:
            failure = str(error)
        finally:
            with suppress(OSError), open(self._private(".trouble"), "wb") as file:
                file.write(os.fsencode(failure))
            os._exit(0)

    def _is_sending(self) -> bool:
        if self._sender and os.waitpid(self._sender, os.WNOHANG)[0]:
            self._sender, now = None, time.monotonic()
            self._next_pass = now + min(max((now - self._began - 1) * _PAUSE_PER_SECOND, _LEAST_PAUSE), _LONGEST_PAUSE)
            with suppress(OSError), open(self._private(".trouble"), "rb") as file:
                self.error = os.fsdecode(file.read())
        return bool(self._sender)

    def _send_closed(self) -> None:
        """Make one pass while the job runs. Files are sent from snapshots, which the job cannot change meanwhile."""
        before, now = self._saved(), self._listing()
        changed, gone = _changed(before, now), before.keys() - now.keys()
        if now == before:
            return
        self._probe_store()
        whole = self._whole(changed, before, now)
        fitting = self._fitting(whole, now)
        if sent := self._stage(fitting, before, now):
            self._save({**dict.fromkeys(sent, _MAYBE_SENT), **before}, of_new_copy=False)
            self._upload(self._staged, sent)
        remove_tree(self._staged)
        after = {**before, **{name: now[name] for name in sent}}
        if len(sent) == len(changed):  # so a file that was renamed is never missing under both names
            self._add_folders(before, now)
            self._delete(gone)
            after = now
        self._save(after, of_new_copy=False)
        if too_large := set(whole) - set(fitting):
            raise Failed(f"the node has no room for a snapshot of {os.fsdecode(min(too_large))!r}, so that must wait")

    def _whole(self, names: Collection[bytes], before: Listing, now: Listing) -> list[bytes]:
        """Return the files that are safe to upload: those that are closed and still as listed, and logs, which only
        grow.
        """
        writing = open_files.open_for_writing(self._plan, mapped=True)

        def is_whole(name: bytes) -> bool:
            if not (file := self._stat(name)):
                return name.endswith(os.fsencode(_LINK))
            if self._plan.spread and (_is_stored(before, name) or file.st_ctime > time.time() - _QUIET_ON_OTHER_NODES):
                return False
            if file.st_ino in writing:
                return writing[file.st_ino] and file.st_size >= _size(before.get(name, _MAYBE_SENT))
            return now[name].startswith(b"%d," % file.st_ctime_ns)

        return list(filter(is_whole, names))

    def _fitting(self, names: Iterable[bytes], now: Listing) -> list[bytes]:
        """Return as many of the files as fit in half of the free space, smallest first."""
        left, chosen = self._room() // 2, []
        for name in sorted(names, key=lambda name: _size(now[name])):
            if (left := left - _size(now[name])) >= 0:
                chosen.append(name)
        return chosen

    def _stage(self, names: list[bytes], before: Listing, now: Listing) -> list[bytes]:
        """Take snapshots, and return the files that stayed whole throughout. The rest wait for another pass."""
        if not names:
            return []
        remove_tree(self._staged)
        os.mkdir(self._staged, 0o700)
        if owner := self._plan.owner:
            os.chown(self._staged, owner.uid, owner.gid)
        options = ("--links", "--local-no-check-updated", "--ignore-checksum", *_CHOSEN)
        self._try("copy", *options, self.place, self._staged, given=b"\n".join(names), user=owner)
        staged = self._run("lsf", "--recursive", "--links", self._staged, user=owner).split(b"\n")
        return self._whole(set(names) & set(staged), before, now)

    def _send_rest(self, before: Listing, now: Listing) -> None:
        """Upload the last changes, after the job.

        Deletions come last, so that a file that was renamed is never missing under both names.
        """
        changed, gone = _changed(before, now), before.keys() - now.keys()
        self.unsent = len(changed)
        if now != before:
            self._probe_store()
            self.error = ""
        is_unfinished = open_files.may_be_unfinished(self._plan)
        replacing = (name for name in changed if _is_stored(before, name))
        doubtful = {name for name in replacing if (file := self._stat(name)) and is_unfinished(file)}
        self._upload(self.place, [name for name in changed if name not in doubtful])
        self.remarks = [self._send_aside(os.fsdecode(name)) for name in sorted(doubtful)]
        self._add_folders(before, now)
        self._delete(gone)

    def _send_aside(self, name: str) -> str:
        """Send a file that may be half-written under another name, and return a sentence that says so."""
        ends = f"{self.place}/{name}", f"{self._remote}{name}{_PARTIAL}"
        self._run("copyto", "--no-check-dest", *_MANY, *ends, user=self._plan.owner)
        return (
            f"The job may have been writing {name!r} when it was interrupted. Bucket {self.bucket.name} keeps the "
            f"version before, and has this one as {name + _PARTIAL!r}."
        )

    def _upload(self, folder: str, names: list[bytes]) -> None:
        if names:
            words = ("copy", "--links", "--no-check-dest", *_CHOSEN, folder, self._remote)
            self._run(*words, given=b"\n".join(names), user=self._plan.owner)

    def _add_folders(self, before: Listing, now: Listing) -> None:
        """Mark the folders that have become empty, which the store would otherwise not know."""
        if not (folders := _empty_folders(now) - _empty_folders(before)):
            return
        remove_tree(outline := self._private(".folders"))
        try:
            for name in folders:
                os.makedirs(os.path.join(outline, os.fsdecode(name)))
            self._run("copy", "--create-empty-src-dirs", "--no-traverse", *_MANY, outline, self._remote)
        except OSError as error:
            raise Failed(f"its empty folders cannot be sent: {error.strerror}") from None
        finally:
            remove_tree(outline)

    def _delete(self, gone: set[bytes]) -> None:
        folders = {name for name in gone if name.endswith(b"/")}
        if gone - folders:
            self._run("delete", *_CHOSEN, self._remote, given=b"\n".join(gone - folders))
        for name in folders:
            if name[:-1].rpartition(b"/")[0] + b"/" not in folders:
                with suppress(Failed):  # it had no marker
                    self._run(*plans.removal("rmdirs", f"{self.bucket.path}/{os.fsdecode(name)}"))


def _parsed(listing: bytes) -> Listing:
    """Parse the output of `rclone lsf`. Splitting at newlines is safe, since rclone encodes those in names."""
    fields = (line.split(b";", 2) for line in listing.split(b"\n") if line)
    return {name: b"%s;%s" % (moment, size) for moment, size, name in fields}


def _changed(before: Listing, now: Listing) -> list[bytes]:
    return [name for name, version in now.items() if before.get(name) != version and not name.endswith(b"/")]


def _empty_folders(listing: Listing) -> set[bytes]:
    parents = {name.rstrip(b"/").rpartition(b"/")[0] + b"/" for name in listing}
    return {name for name in listing if name.endswith(b"/")} - parents


def _is_stored(before: Listing, name: bytes) -> bool:
    return before.get(name, _MAYBE_SENT) != _MAYBE_SENT


def _size(version: bytes) -> int:
    return int(version.rpartition(b";")[2])


def _as_link(path: str) -> str:
    """Turn a .rclonelink file into the link that it describes, and return its path. It stays a file if that fails."""
    try:
        with open(path, "rb") as file:
            os.symlink(file.read(4096), path[: -len(_LINK)])
    except (OSError, ValueError):
        return path
    os.unlink(path)
    return path[: -len(_LINK)]
