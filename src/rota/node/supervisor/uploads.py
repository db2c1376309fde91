"""Unpacks a job's uploaded folder before its first attempt, and packs the outputs in it after each.

Beside the folder is its manifest, FOLDER.json, which has the fingerprint of each version of each file that was uploaded
or sent back. So the folder's parent must be one that the job's owner can write in.
"""

from __future__ import annotations

import json
import os
import select
import signal
import time
from contextlib import suppress
from typing import IO, Callable

from rota.node.job.spawn import assume_identity
from rota.node.spool import Spec, Spool

ARCHIVE, OUTPUTS = "parcel.tar.gz", "outputs.tar.gz"

_TIMEOUT = 3600  # the attempt holds its slots meanwhile


class UploadedFolder:
    """The folder that a job was uploaded with.

    `unpack` and `pack` do nothing if the spool has no archive, and return an error message or an empty string. They
    block the supervisor, which has no process to watch at those times.
    """

    def __init__(self, spool: Spool, spec: Spec) -> None:
        self._spool, self._spec = spool, spec
        self._manifest = f"{spec.folder.rstrip('/')}.json"
        self._unpacked = False

    def unpack(self) -> str:
        if not os.path.lexists(self._spool.file(ARCHIVE)):
            return ""
        error = self._as_owner(self._unpack, ARCHIVE, "rb")
        self._unpacked = not error
        return error and f"Its folder could not be unpacked: {error}"

    def pack(self) -> str:
        if not self._unpacked:
            return ""
        draft = f"{OUTPUTS}.part"
        error = self._as_owner(self._pack, draft, "wb")
        with suppress(OSError):
            if error:
                os.unlink(self._spool.file(draft))
            else:
                os.rename(self._spool.file(draft), self._spool.file(OUTPUTS))
        return error and f"Its outputs could not be packed: {error}"

    def _unpack(self, archive: IO[bytes]) -> None:
        # Imported here, since few jobs have an upload. It must come first: the owner may be unable to read them.
        from rota.archive.packing import fingerprint
        from rota.archive.unpacking import unpack

        assume_identity(self._spec)
        folder = self._spec.folder
        if not (os.path.isdir(folder) and os.path.exists(self._manifest)):
            os.makedirs(folder, exist_ok=True)
            names = unpack(archive, folder, self._spec.name).files
            self._save({name: [fingerprint(os.path.join(folder, name))] for name in names})

    def _pack(self, archive: IO[bytes]) -> None:
        from rota.archive.packing import fingerprint, pack, walk

        assume_identity(self._spec)
        with open(self._manifest) as file:
            versions = json.load(file)
        entries, outputs = list(walk(self._spec.folder)), set()
        for entry in entries:
            if not entry.is_folder:
                known = versions.setdefault(entry.name, [None])
                if (now := fingerprint(entry.path)) not in known:
                    known.append(now)
                # What an earlier attempt made goes again, since that one's outputs may never have been fetched.
                if known[1:]:
                    outputs.update(_with_parents(entry.name))
        self._save(versions)
        replaces = {name: list(filter(None, versions[name])) for name in outputs if name in versions}
        pack([entry for entry in entries if entry.name in outputs], archive, replaces)
        archive.flush()
        os.fsync(archive.fileno())

    def _save(self, versions: dict[str, list[str | None]]) -> None:
        with open(f"{self._manifest}.part", "w") as file:
            json.dump(versions, file)
        os.replace(file.name, self._manifest)

    def _as_owner(self, work: Callable[[IO[bytes]], None], name: str, mode: str) -> str:
        """Run `work` on a file of the spool in a child process. Return an error message or an empty string.

        `work` must give up root before it touches any other file.
        """
        try:
            errors, tell = os.pipe()
            pid = os.fork()
        except OSError as error:
            return f"{error.strerror}."
        if pid == 0:
            try:
                signal.set_wakeup_fd(-1)
                with open(self._spool.file(name), mode, opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                    work(file)
                os._exit(0)
            except Exception as error:
                os.write(tell, f"{str(error)[:400].rstrip('.')}.".encode(errors="replace"))
            finally:
                os._exit(1)
        os.close(tell)
        with open(errors, errors="replace") as error_pipe:
            complaint = error_pipe.read() if self._ends_in_time(errors) else "It took more than an hour."
        if complaint:
            os.kill(pid, signal.SIGKILL)
        return (complaint or "It was killed.") if os.waitpid(pid, 0)[1] else ""

    def _ends_in_time(self, errors: int) -> bool:
        deadline = time.monotonic() + _TIMEOUT
        while not select.select([errors], [], [], self._spec.heartbeat)[0]:
            with suppress(OSError):
                self._spool.beat()
            if time.monotonic() > deadline:
                return False
        return True


def _with_parents(name: str) -> list[str]:
    parts = name.split("/")
    return ["/".join(parts[:end]) for end in range(1, len(parts) + 1)]
