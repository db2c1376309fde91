"""The volumes on the server's own disk: their space, their attachments, and whether their writes arrived."""

import asyncio
import errno
import logging
import shutil
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Protocol, TypeVar, runtime_checkable

from rota.engines.protocol import Launch, Rejected, Unreachable
from rota.model.checks import Check, Health
from rota.model.runs import AttemptId
from rota.model.storage.mounts import MountKind, of_kind
from rota.model.storage.volumes import Backing, Volume
from rota.model.words import format_size
from rota.storage import loop_devices, removals
from rota.storage.space import room
from rota.storage.volume_images import Disk

log = logging.getLogger(__name__)

T = TypeVar("T")


class LocalVolumes:
    def __init__(self, home: Path) -> None:
        self._home = home
        self._locks: defaultdict[Path, asyncio.Lock] = defaultdict(asyncio.Lock)  # one for each disk
        self._names: dict[str, str] = {}  # by id

    def learn_names(self, volumes: Iterable[Volume]) -> None:
        """Take the names by which errors are to call the volumes. Their folders have only ids."""
        self._names.update((volume.id, volume.name) for volume in volumes)

    async def open(self, attempts: Collection[AttemptId]) -> None:
        """Detach the attempts that are gone, and make the volumes of the others safe to write in."""
        for attempt in self._attached.keys() - map(str, attempts):
            with suppress(Unreachable):
                await self.detach(attempt)
        for disk in {disk.top: disk for disks in self._attached.values() for disk in disks}.values():
            if not self._locks[disk.top].locked():  # or it is being flushed, for an attempt that has ended
                await self._try(disk, Disk.adopt)
                await self._try(disk, Disk.reserve)

    async def reserve_missing(self) -> None:
        """Allocate sparse images. One that is not attached waits for its next writer, unless space is ample."""
        for disk in await asyncio.to_thread(self._worth_reserving):
            if disk.attempts() or 2 * disk.missing <= room(disk.top):
                await self._try(disk, Disk.reserve)

    async def make(self, volume: Volume) -> Backing:
        return await self._on_disk("It could not be made", self._disk(volume), Disk.make, volume.size)

    async def resize(self, volume: Volume) -> Backing | None:
        return await self._on_disk("It could not be resized", self._disk(volume), Disk.grow, volume.size)

    async def remove(self, volume: Volume) -> None:
        disk = self._disk(volume)
        await self._on_disk("It could not be unmounted", disk, Disk.close)
        await removals.remove(disk.top)

    async def attach(self, launch: Launch) -> None:
        attempt, uid = str(launch.attempt), launch.account.uid
        written = {mount.source for mount in of_kind(MountKind.VOLUME, launch.mounts) if not mount.read_only}
        self.learn_names(launch.volumes.values())
        for name, volume in launch.volumes.items():
            disk = self._disk(volume)
            self._attached.setdefault(attempt, []).append(disk)
            failure = f"Volume {name} could not be attached"
            members = {uid, *launch.sharing.members.get(volume.team, ())} if volume.team else ()
            try:
                await self._on_disk(failure, disk, Disk.attach, attempt, uid, name in written, members)
            except Rejected as error:
                if getattr(error.__cause__, "errno", None) == errno.ENOSPC and not disk.missing:
                    # The volume has all its space, so the run only has to wait until the disk has room for a marker.
                    raise Unreachable(f"the server's disk is too full to attach volume {name}") from error
                raise

    def has(self, attempt: AttemptId) -> bool:
        """Return whether any volume is attached to the attempt."""
        return str(attempt) in self._attached

    async def flush(self, attempt: AttemptId) -> str:
        """Write out the attempt's volumes. Return why its run must fail, or nothing if every write arrived."""
        failures = []
        for disk in self._attached.get(str(attempt), ()):
            title = f"Volume {self._names.get(disk.top.name, disk.top.name)}"
            try:
                if not await self._on_disk(f"{title} could not be flushed", disk, Disk.flush, str(attempt)):
                    failures.append(
                        f"{title} did not keep all its writes: the server's disk was full or gave an I/O error. "
                        "Files that this run wrote there may be wrong. `rota doctor` says more."
                    )
            except Rejected as error:
                failures.append(str(error))
        return " ".join(dict.fromkeys(failures))

    async def detach(self, attempt: str) -> None:
        for disk in self._attached.get(attempt, ()):
            try:
                await self._on_disk("its volume could not be detached", disk, Disk.detach, attempt)
            except Rejected as error:
                raise Unreachable(str(error).rstrip(".")) from error
        self._attached.pop(attempt, None)

    def free(self) -> int:
        """Return the free bytes of the disk that holds the volumes."""
        folder = self._home / "volumes"
        return shutil.disk_usage(folder if folder.exists() else self._home).free

    def allocated(self, volume: Volume) -> int:
        return self._disk(volume).allocated

    def why_unwritable(self, volume: Volume) -> str:
        """Say why the volume cannot be written in for want of space. Empty if it can."""
        disk = self._disk(volume)
        return loop_devices.shortage(disk.top, disk.missing)

    def check(self, volume: Volume) -> Check | None:
        """Return what `rota doctor` says of the volume, if anything is wrong with it."""
        name, disk = f"Volume {volume.name}", self._disk(volume)
        if disk.is_lost:
            hint = f"Put back {disk.top} from a copy, or run `rota volume remove {volume.name}`."
            return Check(name, Health.ERROR, f"It is {volume.user}'s, and its files are gone from the disk.", hint)
        if why := self.why_unwritable(volume):
            hint = "Free that much, or mount it with :ro and copy its files to a smaller volume."
            return Check(name, Health.ERROR, f"It is {volume.user}'s, and no new run can write in it: {why}.", hint)
        if disk.damaged:
            hint = "Look for disk errors in `dmesg`. Its filesystem is repaired before the next run writes in it."
            return Check(name, Health.WARNING, "A write to it has failed, so its latest files may be wrong.", hint)
        if missing := disk.missing:
            detail = f"{format_size(missing)} of it has no space reserved yet. That is tried before a run writes in it."
            return Check(name, Health.WARNING, detail)
        return None

    @cached_property
    def _attached(self) -> dict[str, list[Disk]]:
        """The disks of each attempt, beginning with those that an earlier server attached."""
        attached: dict[str, list[Disk]] = {}
        for disk in Disk.all(self._home):
            for attempt in disk.attempts():
                attached.setdefault(attempt, []).append(disk)
        return attached

    def _worth_reserving(self) -> list[Disk]:
        """Return the sparse disks that there is space for: those in use first, and then those that lack the least."""
        found = []
        for disk in Disk.all(self._home):
            with suppress(OSError):  # it is being removed
                if 0 < (missing := disk.missing) <= room(disk.top):
                    found.append((not disk.attempts(), missing, disk.top.name))
        return [Disk(self._home, volume_id) for *_, volume_id in sorted(found)]

    def _disk(self, volume: Volume) -> Disk:
        return Disk(self._home, volume.id)

    async def _try(self, disk: Disk, work: Callable[[Disk], None]) -> None:
        try:
            await self._on_disk(f"The space of {disk.top} could not be secured", disk, work)
        except Rejected as error:
            log.warning("%s", error)

    async def _on_disk(self, failure: str, disk: Disk, work: Callable[..., T], *arguments: object) -> T:
        """Run `work` in a thread under the disk's own lock, and turn an OSError into Rejected.

        Checking a large disk takes minutes, which runs that have other volumes must not wait for.
        """

        async def locked() -> T:
            async with self._locks[disk.top]:
                return await asyncio.to_thread(work, disk, *arguments)

        try:
            return await asyncio.shield(locked())  # a thread cannot be cancelled, so it must keep the lock
        except OSError as error:
            raise Rejected(f"{failure}: {error.strerror}.") from error


@runtime_checkable
class HasLocalVolumes(Protocol):
    """An engine whose volumes take their space from the server's own disk."""

    @property
    def volumes(self) -> LocalVolumes: ...


def local_volumes(engine: object) -> LocalVolumes | None:
    return engine.volumes if isinstance(engine, HasLocalVolumes) else None
