"""Runs attempts as processes on this machine, each under a supervisor that outlives the server."""

import asyncio
import json
import logging
import shutil
import socket
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from rota.engines import base, exec_client, spools, zipapp
from rota.engines.base import BaseEngine, retry
from rota.engines.local.containers import network
from rota.engines.local.containers.builder import Builder, require_buildah
from rota.engines.local.containers.containers import Containers
from rota.engines.local.containers.spec import with_mounts
from rota.engines.local.hierarchies import cgroup_name
from rota.engines.local.isolation import Isolation
from rota.engines.local.launcher import Launcher
from rota.engines.local.leases import Lease, Leases
from rota.engines.local.machine import Holder, Machine
from rota.engines.local.settings import Settings
from rota.engines.local.spec import gpus_of, write_spool
from rota.engines.local.storage import LocalStorage
from rota.engines.local.watches import Watch
from rota.engines.protocol import Abilities, Launch, Message, Postponed, Report, Unreachable
from rota.engines.remote.connection import checked
from rota.engines.uploads import UploadStore, link_or_copy
from rota.model.checks import Check
from rota.model.nodes import Inventory
from rota.model.runs import AttemptId
from rota.model.storage.registries import Login
from rota.model.units import whole_cores
from rota.node.isolation.cgroups import Cgroup
from rota.node.supervisor.uploads import ARCHIVE

log = logging.getLogger(__name__)


_POLL_EVERY = 2


class LocalEngine(BaseEngine):
    def __init__(self, home: Path, settings: Settings) -> None:
        super().__init__(home, home / "spool")
        self._settings = settings
        self._machine, self._upload_store = Machine(settings, self._holders), UploadStore(home)
        self._containers = Containers(home, settings.containers)
        self._builder = Builder(home, self._containers.daemon, self._containers.images)
        self._abilities = Abilities(guards_keys=True, images=self._containers.available)
        self.storage = LocalStorage(home, settings)
        self.volumes = self.storage.volumes
        self._tracked: dict[AttemptId, Watch] = {}
        self._leases = Leases()

    @property
    def abilities(self) -> Abilities:
        return self._abilities

    async def open(self) -> None:
        self._spool_folder.mkdir(exist_ok=True)
        self._spool_folder.chmod(0o711)
        (self.home / "logs").mkdir(mode=0o700, exist_ok=True)
        self._isolation = Isolation(cgroup_name(self.home))
        self._abilities = replace(self._abilities, closes_ports=self._isolation.closes_ports)
        self._zipapp = zipapp.build(self.home)
        self._launcher = Launcher(self._zipapp, self._isolation.hierarchies)
        for attempt, folder in base.attempt_folders(self.home, self._spool_folder).items():
            self._track(attempt, _read_lease(folder), adopted=True)
        # A supervisor that is slow to answer is alive all the same.
        with suppress(TimeoutError):
            async with asyncio.timeout(5):
                await asyncio.gather(*(each.has_status.wait() for each in self._tracked.values()))
        await self.storage.open(self._zipapp, list(self._tracked))
        self._background.start(_keep_running(self._poll_gpus))

    async def close(self) -> None:
        await self._background.close()
        self._launcher.close()
        await self.storage.close()
        await self._containers.close()
        await self._machine.close()
        if all(each.status.cause for each in self._tracked.values()):
            await asyncio.sleep(0.02)  # the last supervisor may be on its way out
            self._isolation.close()

    async def validate(self) -> None:
        """Do nothing: this machine is always there, and `checks` says what it lacks."""

    async def inventory(self) -> Inventory:
        if not self._settings.enabled:
            return Inventory(())
        self._abilities = replace(self._abilities, images=self._containers.available)
        await self._machine.refresh()
        return self._machine.inventory()

    def _holders(self) -> list[Holder]:
        return [Holder(attempt.run, each.status.pid, each.lease) for attempt, each in self._tracked.items()]

    async def attempts(self) -> Sequence[Report]:
        return [each.report for each in self._tracked.values()]

    async def start(self, launch: Launch) -> None:
        try:
            if launch.attempt not in self._tracked:
                await self._start(launch)
        except Unreachable as error:
            raise Postponed(str(error)) from error

    async def _start(self, launch: Launch) -> None:
        if launch.grant.image:
            launch = with_mounts(launch, self._settings.containers.mounts)
        (share,) = launch.shares
        if why := await self._machine.why_unusable(share.slots):
            self._events.put_nowait(self._machine.inventory())
            raise Unreachable(why)
        build = None
        if launch.build:
            launch, build = await self._builder.prepare(launch)
        launch = await self.storage.stage(launch, build.cache if build else None)
        sandbox = None
        if launch.grant.image:
            sandbox = await self._containers.start(launch, gpus_of(self._machine, share.slots))
        spool = self._spool(launch.attempt)
        cpus = whole_cores(self._settings.millicpus or 0)
        near = [gpu.near for gpu in gpus_of(self._machine, share.slots)]
        leased = self._leases.choose(self._machine.cores, whole_cores(share.millicpus), share.slots, cpus, near)
        leased = replace(leased, memory=share.memory)
        try:
            shutil.rmtree(spool.path, ignore_errors=True)
            if launch.upload:
                self._upload_store.make_parent_folder(launch.attempt, launch.account)
                launch = launch.moved_to(str(self._upload_store.folder(launch.attempt.run)))
            write_spool(
                spool,
                launch,
                leased,
                self._machine,
                self._isolation,
                self._settings.max_processes,
                self._zipapp,
                sandbox,
                build,
            )
            if launch.upload:
                link_or_copy(launch.upload, Path(spool.file(ARCHIVE)))
            self._launcher.launch(spool, None if sandbox or build else launch.account.uid)
        except OSError as error:
            shutil.rmtree(spool.path, ignore_errors=True)
            if sandbox:  # it has the GPUs, and no supervisor will end it
                await self._containers.stop(launch.attempt.run)
            raise Unreachable(f"its spool could not be made: {error.strerror}") from error
        self._track(launch.attempt, leased)

    async def stop(self, attempt: AttemptId) -> None:
        if attempt in self._tracked:
            await spools.ask(self._spool(attempt), op="stop")
        else:
            self._report_stopped(attempt)

    async def send(self, attempt: AttemptId, message: Message) -> None:
        await spools.send(self._spool(attempt), message)

    async def enter(self, attempt: AttemptId) -> socket.socket:
        return await exec_client.to_spool(self._spool(attempt))

    async def release(self, attempt: AttemptId) -> None:
        if (tracked := self._tracked.get(attempt)) and not tracked.status.cause:
            return
        await self.storage.release(attempt)  # one that failed to start has its folders too
        if attempt not in self._tracked:
            return
        spools.release(self.home, attempt, self._spool(attempt))
        del self._tracked[attempt]

    async def kept(self) -> Sequence[int]:
        return await self._containers.kept()

    async def push_image(self, name: str, repository: str, login: Login | None) -> None:
        await self._containers.images.push(name, repository, login)

    async def discard(self, run: int) -> None:
        await self._containers.discard(run)

    def require_builder(self) -> None:
        require_buildah()

    async def prune(self, busy: Collection[int], cleared: Collection[int]) -> None:
        await self._builder.prune(busy, cleared)

    async def image_size(self, name: str) -> int | None:
        image = await self._containers.images.find(self._containers.images.tagged(name))
        return int(image["Size"]) if image else None

    async def remove_image(self, name: str) -> None:
        await self._containers.images.remove(name)

    async def checks(self) -> Sequence[Check]:
        if not self._settings.enabled:
            return []
        await self._machine.refresh(thorough=True)
        self._events.put_nowait(inventory := self._machine.inventory())
        (node,) = inventory.nodes
        containers = await self._containers.check(any(not slot.simulated for slot in node.slots))
        isolation = map(self._machine.corrected, self._isolation.checks())
        machine = [*self._machine.checks(node), *isolation, *await self.storage.checks()]
        if self._containers.available:
            machine += [network.check(), await self._builder.check()]
        return [*machine, containers]

    def _is_tracked(self, attempt: AttemptId) -> bool:
        return attempt in self._tracked

    def _log_wakeups(self, attempt: AttemptId) -> AsyncGenerator[object, None]:
        return spools.replies(self._logs(attempt), op="follow")

    def _track(self, attempt: AttemptId, leased: Lease, adopted: bool = False) -> None:
        cgroup = Cgroup(self._isolation.hierarchies, str(attempt))
        watch = Watch(self.home, attempt, self._spool(attempt), cgroup, leased, self._on_report, self.volumes)
        watch.connection = spools.call(watch.spool, op="watch")
        self._tracked[attempt] = watch
        self._leases.hold(attempt, leased)
        self._background.start(_keep_running(partial(self._follow, watch, adopted)))

    def _on_report(self, report: Report) -> None:
        if report.outcome or report.finishing:
            self._leases.release(report.attempt)
        self.publish(report)

    async def _follow(self, watch: Watch, adopted: bool) -> None:
        """Follow an attempt to its outcome. An `adopted` one was started by an earlier server."""
        await watch.follow()
        if watch.status.cause:
            return
        status = watch.last_status()
        if status.pid or status.finishing or not adopted:
            await watch.conclude(status)
            return
        # An earlier server died while it made this spool. Nothing ran, so it can be started afresh.
        del self._tracked[watch.attempt]
        self._leases.release(watch.attempt)
        self._discard_unstarted(Path(watch.spool.path))
        watch.has_status.set()

    def _discard_unstarted(self, folder: Path) -> None:
        """Remove a half-made spool. A folder that Rota did not make is set aside."""
        if (folder / "lease").exists() or not any(folder.iterdir()):
            shutil.rmtree(folder, ignore_errors=True)
        else:
            base.set_aside(self.home, folder)

    async def _poll_gpus(self) -> None:
        while self._settings.enabled:
            await asyncio.sleep(_POLL_EVERY)
            self._abilities = replace(self._abilities, images=self._containers.available)
            if await self._machine.poll():
                self._events.put_nowait(self._machine.inventory())


async def _keep_running(work: Callable[[], Awaitable[None]]) -> None:
    """Start `work` again after any error: a passing lack of descriptors must not leave a job unwatched for good."""
    await retry(work, _POLL_EVERY, (Exception,), lambda _: log.exception("The local engine failed, and will try again"))


def _read_lease(folder: Path) -> Lease:
    try:
        return checked(Lease, json.loads((folder / "lease").read_bytes()))
    except (OSError, ValueError):
        return Lease([], 0, [])
