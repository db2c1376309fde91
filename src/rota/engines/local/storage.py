"""What attempts on this machine are given to write in: volumes, outputs, scratch space, and paths for workspaces."""

import asyncio
import os
import re
import sys
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from rota.engines.artifacts import CopiedArtifacts
from rota.engines.local.settings import Settings
from rota.engines.protocol import Launch, Rejected, Unreachable
from rota.engines.spools import archived
from rota.engines.volumes import LocalVolumes
from rota.model.checks import Check, Health
from rota.model.people import Account
from rota.model.requests import Request
from rota.model.runs import AttemptId
from rota.model.storage.mounts import TEAM, WORKSPACE, Mount, MountKind
from rota.model.storage.volumes import Backing, Volume
from rota.model.storage.workspaces import OUTPUTS, SCRATCH, VARIABLES
from rota.node.isolation import kernel
from rota.node.spool import Spool
from rota.storage import shared_folders
from rota.storage.guard.client import DiskGuard
from rota.storage.guard.messages import Started
from rota.storage.removals import RemovalQueue, change_owner
from rota.storage.volume_images import Disk


def update_owners(home: Path, launch: Launch) -> None:
    """Change the owner of those files in a run's attached volumes, once for each change of uid. Call it in a thread."""
    account, sharing = launch.account, launch.sharing
    for name, volume in launch.volumes.items():
        disk = Disk(home, volume.id)
        done = disk.top / f"uid.{account.uid}.{len(sharing.former_uids)}"
        former_uids = set(sharing.former_uids) - {account.uid} - (sharing.reused_uids if volume.team else set())
        try:
            if former_uids and not (done.exists() or disk.missing or disk.damaged):
                change_owner(disk.top / "data", former_uids, account)
                done.touch()
        except OSError as error:
            raise Rejected(f"Your files in volume {name} could not be given your new uid: {error.strerror}.") from None


_NAMES_A_WORKSPACE = re.compile(rf"(?<![\w./~)}}\]])(?:{WORKSPACE}|{TEAM})(?![\w.-])")
_TRIAL = """
import sys
sys.path.insert(0, sys.argv[1])
from rota.node.isolation import binds
try:
    binds.enter([binds.Bind(sys.argv[1], "/rota-trial")], None)
except OSError as error:
    sys.exit(str(error))
"""


class LocalStorage(CopiedArtifacts):
    def __init__(self, home: Path, settings: Settings) -> None:
        super().__init__(home)
        self._home, self._settings = home, settings
        self._scratch = Path(settings.scratch or home / "scratch")
        self.volumes = LocalVolumes(home)
        self.guard = DiskGuard(home, self._scratch)
        self._removals = RemovalQueue()
        # By run: the attempt that has its folders, and its owner's uid.
        self._folder_holders: dict[int, tuple[AttemptId, int | None]] = {}

    async def open(self, zipapp: Path, attempts: Collection[AttemptId]) -> None:
        """Start the disk guard, and clean up after attempts that an earlier server did not see to their end."""
        self._folder_holders = {attempt.run: (attempt, None) for attempt in sorted(attempts)}
        self._trial = asyncio.create_task(_try_namespace(zipapp))
        await self.volumes.open(attempts)
        for folder in self._scratch.glob(".gone-*"):
            self._discard(folder)
        await self.guard.open([started for each in attempts if (started := self._adopted(each))])

    async def close(self) -> None:
        await asyncio.wait([self._trial])
        await self.guard.close()

    async def stage(self, launch: Launch, build_cache: str | None = None) -> Launch:
        """Make the attempt's folders and attach its volumes.

        Return the launch with variables that name them as the job will see them.
        """
        run, account = launch.attempt.run, launch.account
        await self.volumes.attach(launch)
        if launch.volumes and launch.sharing.former_uids:
            await asyncio.to_thread(update_owners, self._home, launch)
        self._folder_holders[run] = launch.attempt, account.uid
        try:
            own = {OUTPUTS: str(self._artifacts.make(run, account)), SCRATCH: str(self._make_scratch(run, account))}
        except OSError as error:
            raise Unreachable(f"its folder {error.filename} could not be made: {error.strerror}") from error
        writable = [launch.source_of(mount) for mount in launch.mounts if not mount.read_only]
        shared = [launch.request.folder, *writable, account.home]
        await self.guard.add(
            self._started(launch.attempt, account.uid, time.time(), [own[OUTPUTS]], shared, build_cache)
        )
        if launch.grant.image:
            taken = {mount.target for mount in launch.mounts}
            places = {at: path if at in taken else at for at, path in own.items()}
            mounts = [*launch.mounts, *(Mount(MountKind.PATH, own[at], places[at], standard=True) for at in own)]
            names = {at: at for at in (WORKSPACE, TEAM) if at in taken} | places
        else:
            bare = (self._only_on_demand and not _wants_paths(launch)) or bool(await self._why_no_standard_mounts())
            mounts, names = [each for each in launch.mounts if not _is_left_out(each, launch, bare)], own
        environment = {**launch.environment, **{VARIABLES[at]: path for at, path in names.items()}}
        return replace(launch, mounts=tuple(mounts), environment=environment)

    async def release(self, attempt: AttemptId) -> None:
        """Detach the attempt's volumes and remove its folders, unless a later attempt has taken them over."""
        await self.volumes.detach(str(attempt))
        self.guard.remove(str(attempt))
        holder, uid = self._folder_holders.get(attempt.run, (None, None))
        if holder == attempt:
            del self._folder_holders[attempt.run]
            self._discard(self._scratch / str(attempt.run))
            if uid is not None:
                self._artifacts.drop_if_empty(attempt.run, uid)

    async def checks(self) -> list[Check]:
        return list(self._checks(await self._why_no_standard_mounts()))

    def validate(self, request: Request, image: str | None) -> None:
        """Accept any request: whether a folder is there, and its owner's to read, is known only as it is opened."""

    async def make_volume(self, volume: Volume, account: Account) -> Backing:
        return await self.volumes.make(volume)

    async def resize_volume(self, volume: Volume, account: Account) -> Backing | None:
        return await self.volumes.resize(volume)

    async def remove_volume(self, volume: Volume, account: Account) -> None:
        await self.volumes.remove(volume)

    def _outputs_folder(self, run: int, account: Account) -> Path:
        return self._artifacts.make(run, account)

    def _started(
        self, attempt: AttemptId, uid: int, at: float, outputs: list[str], shared: list[str], build_cache: str | None
    ) -> Started:
        """Return the message that tells the disk guard where an attempt writes."""
        own = [
            ("its log and metrics", f"{self._home}/spool/{attempt}"),
            ("its log and metrics", archived(self._home, attempt).path),
            *(("its outputs", folder) for folder in outputs),
            ("its scratch space", f"{self._scratch}/{attempt.run}"),
            ("its buckets' cache", f"{self._home}/buckets/{attempt}"),
            ("its shipped folder", f"{self._home}/shipped/{attempt.run}"),
            *([("its build cache", build_cache)] if build_cache else []),
        ]
        return Started(str(attempt), uid, at, own, [folder for folder in shared if folder.startswith("/")])

    def _adopted(self, attempt: AttemptId) -> Started | None:
        """Describe an attempt that an earlier server started, unless its spool is too damaged."""
        with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            spec = Spool(f"{self._home}/spool/{attempt}").spec()
            uid = spec.identity.uid if spec.identity else os.geteuid()
            outputs = [str(folder) for folder in self._artifacts.folders(attempt.run, uid)]
            shared = [spec.folder, *(bind.source for bind in spec.binds if not bind.read_only)]
            return self._started(attempt, uid, 0, outputs, shared, spec.build.cache if spec.build else None)
        return None

    def _make_scratch(self, run: int, account: Account) -> Path:
        """Make an empty scratch folder.

        It is named for the run, since a container keeps its mounts from one attempt to the next.
        """
        folder = shared_folders.make_traversable(self._scratch) / str(run)
        self._discard(folder)
        folder.mkdir(0o700)
        if os.geteuid() == 0:
            os.chown(folder, account.uid, account.gid)
        return folder

    def _discard(self, folder: Path) -> None:
        """Move a folder out of the way at once, and remove it in the background."""
        with suppress(OSError):
            folder.rmdir()
        with suppress(OSError):  # it was empty, and has gone already
            gone = folder.rename(self._scratch / f".gone-{os.urandom(8).hex()}")
            self._removals.add(gone)

    @property
    def _only_on_demand(self) -> bool:
        """Whether a job gets the standard mounts only if it seems to need them.

        Without root they take a user namespace, in which sudo and much else fails.
        """
        return self._settings.workspace_paths is None and os.geteuid() != 0

    async def _why_no_standard_mounts(self) -> str:
        """Return why a job with no image cannot be given the standard mounts, or nothing if it can."""
        if self._settings.workspace_paths is False:
            return "workspace_paths is false"
        return await asyncio.shield(self._trial)

    def _checks(self, lack: str) -> Iterator[Check]:
        name, instead = "Workspace", "ROTA_WORKSPACE names its workspace"
        if lack:
            detail = f"A job with no image has no {WORKSPACE}, and {instead}: {lack}."
            yield Check(name, Health.WARNING, detail, None if self._settings.workspace_paths is False else _hint())
        elif used := [path for path in (WORKSPACE, TEAM) if _is_in_use(path)]:
            detail = (
                f"This machine has a {' and a '.join(used)} of its own. A job with no image sees that, and {instead}."
            )
            yield Check(name, Health.WARNING, detail, f"Move what is in {used[0]}.")
        elif self._only_on_demand:
            detail = (
                f"A job with no image has {WORKSPACE} only if its command or script names that, or it has a mount, "
                f"since sudo then fails in it. Otherwise {instead}. With workspace_paths = true, all have it."
            )
            yield Check(name, Health.OK, detail)
        else:
            cost = " Setuid programs such as sudo work in none, since workspace_paths is true."
            yield Check(name, Health.OK, f"Each job has it at {WORKSPACE}.{cost if os.geteuid() else ''}")


def _hint() -> str | None:
    """Return how to get the namespace that mounts, volumes and buckets need."""
    if kernel.apparmor_restricts():
        return f"{kernel.APPARMOR_FIX} Then run `rota server restart`. A shared server needs none of this."
    return "Allow user namespaces, or run the server as root." if os.geteuid() else None


def _wants_paths(launch: Launch) -> bool:
    """Return whether the job names a workspace's path, or asks for mounts and so needs a namespace anyway."""
    texts = launch.request.folder, *launch.request.command, launch.script.text if launch.script else ""
    return bool(launch.request.mounts) or any(map(_NAMES_A_WORKSPACE.search, texts))


def _is_left_out(mount: Mount, launch: Launch, no_namespace: bool) -> bool:
    """Return whether a standard mount must be left out of a job with no image.

    It must hide nothing of the machine's. It also makes / read-only, so a job that runs in / has none.
    """
    usual = mount.standard and mount.kind is MountKind.PATH
    return usual and (no_namespace or launch.request.folder == "/" or _is_in_use(mount.target))


def _is_in_use(path: str) -> bool:
    try:
        with os.scandir(path) as entries:
            return any(entries)
    except OSError:
        return os.path.lexists(path)


async def _try_namespace(zipapp: Path) -> str:
    """Return why this machine gives no mount namespace, or nothing if it does.

    A new process tries it, since one that has tried and failed cannot go back.
    """
    pipes = asyncio.subprocess
    try:
        trial = await asyncio.create_subprocess_exec(sys.executable, "-ISc", _TRIAL, zipapp, stderr=pipes.PIPE)
    except OSError as error:
        return f"no namespace could be tried ({error.strerror})"
    _, said = await trial.communicate()
    cause = said.decode(errors="replace").rpartition(": ")[2].replace(kernel.APPARMOR_FIX, "").strip().rstrip(".")
    return f"this machine gives no mount namespace ({cause})" if trial.returncode else ""
