"""Receives the archives of shipped folders, serves their runs' outputs, and removes both when they are old."""

import asyncio
import hashlib
import os
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, BinaryIO, NamedTuple

from rota.engines.protocol import Launch, Postponed, Rejected
from rota.engines.uploads import UploadStore
from rota.model.errors import BadInput, NeedsFolder, NotFound, Refused, Unavailable, quoted
from rota.model.people import Person, Principal
from rota.model.requests import Grant, Request
from rota.model.runs import Run
from rota.model.states import State
from rota.model.words import format_size
from rota.node.folders import sync_to_disk
from rota.server.core.live import LiveRuns
from rota.server.pools.registry import Pools
from rota.storage.removals import remove
from rota.storage.space import room

KEPT_DAYS = 14  # after the last run that used them ended

_SWEEP_EVERY = 3600
_SUBMIT_GRACE = 600  # seconds for which a new upload is kept although no run names it yet


class _Upload(NamedTuple):
    used_at: float
    size: int
    path: Path


class Uploads:
    def __init__(self, home: Path, live: LiveRuns, pools: Pools) -> None:
        self._home, self._live, self._pools, self._upload_store = home, live, pools, UploadStore(home)
        self._trash = home / "trash"  # what is moved here is gone at once, however long removing it takes
        self._trash_filled = asyncio.Event()
        self._arriving = Counter[int]()  # the bytes of each person's uploads that are under way
        live.observe(self._on_change)

    def validate_batch(self, person: Person, batch: Mapping[int, tuple[Request, Grant]]) -> None:
        """Ask the client to ship the folder of each job whose pool cannot see it."""
        if wanted := [at for at, job in batch.items() if self._lacks_folder(person.id, *job)]:
            raise NeedsFolder(
                "The folder must be shipped. Send it as a parcel, and name that in `shipment`.", jobs=wanted
            )

    def _lacks_folder(self, owner: int, request: Request, granted: Grant) -> bool:
        if request.shipment:
            return not self.has(owner, request.shipment.parcel)
        names = (granted.pool, *([request.spill.pool] if request.spill else []))
        if not (remote := next((pool for pool in names if not self._pools[pool].reaches(request.folder)), None)):
            return False
        if request.folder != request.submitted_in:
            raise Refused(
                f"Pool {remote} cannot see {quoted(request.folder)}, and only the folder that a job is "
                "submitted from is shipped. Leave out --chdir, and submit from there."
            )
        return True

    def extend_launch(self, run: Run, launch: Launch) -> Launch:
        """Return the launch with its shipped folder, and make a place for its outputs."""
        if not ((upload := run.request.shipment) and upload.parcel):
            return launch
        if not (archive := self._upload_store.archive(run.owner, upload.parcel)).exists():
            raise Rejected("The server no longer has the folder that was shipped for it. Submit it anew.")
        try:
            if not run.request.build:  # which has no outputs
                self._upload_store.expect(launch.attempt, launch.account, run.request.folder)
        except OSError as error:
            raise Postponed(f"no place could be made for its outputs: {error.strerror}") from error
        return replace(launch, upload=archive)

    def has(self, owner: int, digest: str | None) -> bool:
        """Return whether the server has a person's archive with that SHA-256."""
        return digest is not None and self._upload_store.archive(owner, digest).exists()

    async def receive(self, principal: Principal, digest: str, size: int, pieces: AsyncIterator[bytes]) -> None:
        """Save an archive under its SHA-256. When this returns, the archive is on disk."""
        owner = principal.person.id
        path, found = self._upload_store.archive(owner, digest), hashlib.sha256()
        self._arriving[owner] += size
        try:
            await self._free_space_for(owner, path.parent)
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=path.parent) as draft:
                async for piece in pieces:
                    if draft.tell() + len(piece) > size:
                        raise BadInput("The archive is longer than its Content-Length. Send it with that header.")
                    found.update(piece)
                    await asyncio.to_thread(draft.write, piece)
                if found.hexdigest() != digest:
                    raise BadInput("The archive's SHA-256 is not the one in its address. Send it again.")
                await asyncio.to_thread(_link_durably, draft.file, draft.name, path)
        except OSError as error:
            raise Unavailable(f"The server could not save the folder: {error.strerror}.") from None
        finally:
            self._arriving[owner] -= size

    async def _free_space_for(self, owner: int, folder: Path) -> None:
        """Keep a person's uploads to half of the free disk space, by removing their oldest that no run needs."""
        uploads = await asyncio.to_thread(_uploads_in, folder)
        free, held = room(self._home) - self._arriving.total(), sum(each.size for each in uploads)
        excess = (held + self._arriving[owner] - free) / 2
        if free < 0:
            raise Unavailable(
                f"The server's disk has {format_size(room(self._home))} left, too little for this folder."
            )
        if excess <= 0:
            return
        needed = {self._archive_of(run) for run in self._live if run.owner == owner and run.request.shipment}
        unused = [each for each in uploads if each.path not in needed and each.used_at < time.time() - _SUBMIT_GRACE]
        if sum(each.size for each in unused) < excess:
            raise Refused(
                f"Your shipped folders would take {format_size(held + self._arriving[owner])}, which is more than half "
                "of the room on the server's disk.\n"
                "Leave large files out with .rotaignore, or wait for your runs to end."
            )
        for upload in unused:
            if excess > 0:
                self._discard(upload.path)
                excess -= upload.size

    def validate_requeue(self, run: Run) -> None:
        """Refuse to requeue a run whose archive has been removed."""
        if run.request.shipment and not self.has(run.owner, run.request.shipment.parcel):
            raise Refused(
                f"The folder that was shipped for run {run.label} is gone: one is kept for {KEPT_DAYS} days. "
                "Submit it anew."
            )

    def keeps_outputs(self, run: Run) -> bool:
        return bool(run.attempts) and self._upload_store.kept(run.id).exists()

    def outputs(self, run: Run) -> BinaryIO:
        """Open the archive of a shipped run's outputs, or raise NotFound with the reason that there is none."""
        if not run.request.shipment:
            raise NotFound(f"Run {run.label} was not shipped, so it wrote straight to its folder.")
        if self.keeps_outputs(run):
            return self._upload_store.kept(run.id).open("rb")
        if not run.state.ended:
            raise NotFound(f"Run {run.label} is {run.state}. Its outputs come when it ends.")
        if not run.attempts:
            raise NotFound(f"Run {run.label} never started, so it has no outputs.")
        if not self._upload_store.address(run.id).exists():
            raise NotFound(f"The outputs of run {run.label} are gone: they are kept for {KEPT_DAYS} days.")
        if (outcome := run.attempts[-1].outcome) and outcome.outputs_safe:
            raise NotFound(f"The outputs of run {run.label} were put in {run.request.shipment.folder!r} when it ended.")
        raise NotFound(f"The server has no outputs of run {run.label}. {run.reason}")

    async def keep_sweeping(self) -> None:
        """Remove old archives and outputs each hour, and empty the trash whenever something is put in it."""
        due = 0.0
        while True:
            if time.monotonic() >= due:
                due = time.monotonic() + _SWEEP_EVERY
                await self._sweep(time.time() - KEPT_DAYS * 86400)
            self._trash_filled.clear()
            await _empty(self._trash)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._trash_filled.wait(), due - time.monotonic())

    async def _sweep(self, too_old: float) -> None:
        store = self._upload_store
        needed = {self._archive_of(run) for run in self._live if run.request.shipment}
        for path in list(store.archives.glob("*/*")):
            with suppress(OSError):
                if path not in needed and path.stat().st_mtime < too_old:
                    self._discard(path)
        for path in (*store.outputs.glob("[0-9]*"), *store.shipped.glob("[0-9]*")):
            run = self._live.find(int(path.name)) if path.name.isdecimal() else None
            # A folder with no recorded attempt belongs to a run that a restore forgot. An admin must remove it.
            if run and run.attempts and run.ended_at and run.ended_at < too_old:
                self._discard(path)
            await asyncio.sleep(0)

    def _archive_of(self, run: Run) -> Path:
        assert run.request.shipment
        return self._upload_store.archive(run.owner, str(run.request.shipment.parcel))

    def _on_change(self, before: Run | None, run: Run) -> None:
        if not (run.request.shipment and run.state.ended):
            return
        with suppress(OSError):
            os.utime(self._archive_of(run))
        # Any other run may be requeued to go on from its checkpoints.
        delivered = run.latest and run.latest.outcome and run.latest.outcome.outputs_safe
        if run.request.build or (run.state is State.COMPLETED and delivered):
            self._discard(self._upload_store.shipped / str(run.id))

    def _discard(self, path: Path) -> None:
        with suppress(OSError):
            self._trash.mkdir(exist_ok=True)
            path.rename(self._trash / os.urandom(8).hex())
            self._trash_filled.set()


def _link_durably(draft: IO[bytes], name: str, path: Path) -> None:
    draft.flush()
    os.fsync(draft.fileno())
    with suppress(FileExistsError):
        os.link(name, path)
    sync_to_disk(path.parent)


def _uploads_in(folder: Path) -> list[_Upload]:
    """Return the complete uploads in a folder, oldest first."""
    uploads = []
    for path in folder.glob("[0-9a-f]*"):
        with suppress(FileNotFoundError):
            found = path.stat()
            uploads.append(_Upload(found.st_mtime, found.st_size, path))
    return sorted(uploads)


async def _empty(trash: Path) -> None:
    for path in await asyncio.to_thread(lambda: list(trash.glob("*"))):
        with suppress(OSError):
            if path.is_dir():
                await remove(path)
            else:
                await asyncio.to_thread(path.unlink)
