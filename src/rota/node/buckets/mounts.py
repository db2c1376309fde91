"""A bucket that is mounted through FUSE, with a write cache.

Neither fsync nor unmounting makes rclone upload, and its queue leaves out the files that are open. So a mount is staged
out only when rclone has gone and nothing in its cache is marked dirty. A new rclone sends what an old one left.
"""

from __future__ import annotations

import hashlib
import json
import os
import socket
import subprocess
import time
from base64 import b64encode
from contextlib import suppress
from typing import Any, Callable

from rota.node.buckets import plans
from rota.node.buckets.plans import BucketPlan
from rota.node.buckets.sources import Failed, Source
from rota.node.folders import remove_tree
from rota.node.isolation import kernel
from rota.node.processes import libc

_TIMEOUT = 30
_DETACH, _NO_FOLLOW = 2, 8  # for umount2
_HURRY_EVERY = 5  # rclone by itself would wait up to five minutes between tries
_TO_CLOSE = 10  # for a process outside the job to let go of a file
_LEAST_FREE = 5 << 30  # beyond the plan's own, for what is read between two polls
_OPTIONS = (
    "--vfs-cache-mode=full",
    "--vfs-write-back=1s",
    "--vfs-cache-max-size=50G",  # this and the least free space drop only what the store has
    "--vfs-cache-poll-interval=2s",
    "--vfs-links",
    "--dir-cache-time=1m",
    "--transfers=8",
    "--low-level-retries=4",
    "--use-server-modtime",  # or each file that is listed would cost a request
    "--file-perms=0777",  # a store keeps no modes, and scripts must run
    "--umask=077",
)


class RemoteControl:
    """Asks a running rclone about its write cache, through a socket in the working folder that takes a password."""

    def __init__(self, name: str) -> None:
        self._socket, self._passwords = f"{name}.socket", f"{name}.password"
        self._password = os.urandom(16).hex().encode()

    def prepare(self) -> list[str]:
        """Write the password file, and return the options that make rclone listen."""
        if os.path.lexists(self._socket):
            os.unlink(self._socket)
        with open(self._passwords, "wb") as file:
            file.write(b"rota:{SHA}" + b64encode(hashlib.sha1(self._password).digest()))
        return ["--rc", f"--rc-addr=unix://{self._socket}", f"--rc-htpasswd={self._passwords}"]

    def call(self, method: str, **parameters: object) -> Any:
        """Call one of rclone's methods and return its answer, or None if that fails."""
        body, login = json.dumps(parameters), b64encode(b"rota:" + self._password).decode()
        head = f"Authorization: Basic {login}\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
        try:
            with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as answer:
                connection.settimeout(_TIMEOUT)
                connection.connect(self._socket)
                connection.sendall(f"POST /{method} HTTP/1.0\r\n{head}\r\n\r\n{body}".encode())
                status, _, data = answer.read().partition(b"\r\n\r\n")
            return json.loads(data) if status.split()[1:2] == [b"200"] else None
        except (OSError, ValueError):
            return None


class NoFuse(Failed):
    """This node cannot mount with FUSE, so the bucket must be copied."""


class Mounted(Source):
    def __init__(self, plan: BucketPlan, number: int) -> None:
        super().__init__(plan, number)
        self._process: subprocess.Popen[bytes] | None = None
        self._control = RemoteControl(str(number))
        self._log = os.open(self._private(".log"), os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
        self._hurried_at, self._busy_at = -float(_HURRY_EVERY), 0.0

    @property
    def unsent_folder(self) -> str:
        return self._private("/vfs")

    def open(self) -> None:
        if not os.access("/dev/fuse", os.R_OK | os.W_OK):
            raise NoFuse("/dev/fuse cannot be opened")
        self._mount()
        self._probe_store()  # a mount comes up whether or not its store is there

    def monitor(self) -> None:
        if self._alive:
            self._poll()
        elif os.geteuid():
            raise Failed("its mount crashed, and only root can repair one in place")
        else:
            self._restart(self._mount)

    def stage_out(self) -> bool:
        if self.bucket.read_only:
            return True
        if self._alive:
            self._poll()
            if self.unsent or not self._busy_at:
                self._busy_at = time.monotonic()
                self._hurry()
            if self.unsent or (time.monotonic() < self._busy_at + _TO_CLOSE and self._is_dirty()):
                return False
        self._kill()
        if not self._is_dirty():
            return True
        self._restart(self._serve)
        self._busy_at = 0
        return False

    def remove(self) -> None:
        self._kill()
        os.close(self._log)  # NFS would keep it, under another name
        self._unmount(self.place)
        self._unmount(self._private(".mount"))
        remove_tree(self._private(""))
        for path in (self.place, self._private(".mount")):
            with suppress(OSError):
                os.rmdir(path)

    @property
    def _alive(self) -> bool:
        return bool(self._process and self._process.poll() is None)

    def _kill(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()

    def _restart(self, start: Callable[[], None]) -> None:
        """Start rclone again, once the store answers.

        A file that is cached in part must be completed from there before it is sent.
        """
        try:
            self._probe_store()
            start()
        except Failed as error:
            self.error = str(error)

    def _serve(self) -> None:
        """Upload the cache without FUSE, which a login node may lack, by running a WebDAV server that nobody calls."""
        address = f"{self._number}.dav"
        with suppress(FileNotFoundError):
            os.unlink(address)
        with plans.configuration(self.bucket.configuration) as config:
            words = ["serve", "webdav", plans.remote(f"{self.bucket.path}/"), f"--addr=unix://{address}"]
            words += [*self._cache_options(), *self._control.prepare()]
            self._process = self._start(config, words, stdin=subprocess.DEVNULL, stderr=self._log)
            while not os.path.exists(address):
                if not self._alive:
                    raise Failed(plans.complaint(self._read_log()))
                time.sleep(0.005)

    def _mount(self) -> None:
        """Mount the bucket.

        Root mounts it elsewhere and binds that over its place, which reaches the job even over a mount that is dead.
        """
        point = self.place if os.geteuid() else self._private(".mount")
        self._unmount(point)
        for path in (point, self.place):
            with suppress(FileExistsError):
                os.mkdir(path, 0o700)
        with plans.configuration(self.bucket.configuration) as config:
            words = ["mount", plans.remote(f"{self.bucket.path}/"), point, *self._options(), *self._control.prepare()]
            self._process = self._start(config, words, stdin=subprocess.DEVNULL, stderr=self._log)
            while not os.path.ismount(point):
                if not self._alive:
                    log = self._read_log()
                    raise (NoFuse if b"FUSE" in log else Failed)(plans.complaint(log))
                time.sleep(0.005)
            config.truncate(0)  # a job of the same user's could open it through /proc
        if point != self.place:
            _mount(point, self.place, kernel.BIND)
            self._unmount(point)
            _mount("none", self.place, kernel.SHARED)

    def _cache_options(self) -> list[str]:
        least_free = f"--vfs-cache-min-free-space={self._plan.keep_free + _LEAST_FREE}B"
        return [*_OPTIONS, f"--cache-dir={self._private('')}", least_free]

    def _options(self) -> list[str]:
        options = [*self._cache_options(), "--devname=rota"]
        if self.bucket.read_only:
            options.append("--read-only")
        if owner := self._plan.owner:
            options += ["--allow-other", "--default-permissions", f"--uid={owner.uid}", f"--gid={owner.gid}"]
        return options

    def _unmount(self, path: str) -> None:
        if not os.geteuid():
            while not libc.umount2(os.fsencode(path), _DETACH | _NO_FOLLOW):
                pass
            return
        with suppress(OSError, Failed):
            environment = plans.environment(self._program)
            subprocess.run(["fusermount3", "-uqz", path], env=environment, stderr=subprocess.DEVNULL, check=False)

    def _poll(self) -> None:
        """Update the count of unsent files and the last error.

        While rclone does not answer, one file counts as unsent.
        """
        cache = (self._control.call("vfs/stats") or {}).get("diskCache", {"uploadsQueued": 1})
        self.unsent = cache["uploadsQueued"] + cache.get("uploadsInProgress", 0)
        failures = [line for line in self._read_log().splitlines() if b"failed to upload" in line]
        if failures:
            self.error = plans.complaint(failures[-1].partition(b"will retry")[2].partition(b": ")[2])
        if not self.unsent:
            self.error = ""

    def _hurry(self) -> None:
        """Make rclone start its queued uploads now."""
        if self.unsent and time.monotonic() > self._hurried_at + _HURRY_EVERY:
            self._hurried_at = time.monotonic()
            for item in (self._control.call("vfs/queue") or {}).get("queue", ()):
                if item["expiry"] > 0 and not item["uploading"]:
                    self._control.call("vfs/queue-set-expiry", id=item["id"], expiry=0, relative=False)

    def _is_dirty(self) -> bool:
        for folder, _, names in os.walk(self._private("/vfsMeta")):
            for name in names:
                try:
                    with open(os.path.join(folder, name)) as file:
                        if json.load(file)["Dirty"]:
                            return True
                except FileNotFoundError:
                    pass
                except ValueError:  # rclone was writing it
                    if self._alive:
                        return True
        return False

    def _read_log(self) -> bytes:
        """Return the end of what rclone has logged since the last call."""
        size = os.fstat(self._log).st_size
        text = os.pread(self._log, size, max(size - (1 << 16), 0))
        os.ftruncate(self._log, 0)
        return text


def _mount(source: str, target: str, flags: int) -> None:
    try:
        kernel.mount(source, target, flags)
    except OSError as error:
        raise Failed(f"it cannot be bound at {target}: {error.strerror}") from None
