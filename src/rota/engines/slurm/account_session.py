"""One account's session with a cluster: its login, and the polling of all its jobs.

Slurm is asked about all the jobs in one call, at a rate that their number does not change. Starts and ends are seen
sooner, and without Slurm, in one folder in which supervisors leave a file when their status changes.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Protocol

from rota.engines.base import cancel_all, wait_for_event
from rota.engines.protocol import Rejected, Report, Unreachable
from rota.engines.remote.logins import Login
from rota.engines.slurm.cluster import Listing, SlurmCommands
from rota.engines.slurm.records import Record
from rota.engines.slurm.settings import Settings
from rota.model.nodes import Shape, Share
from rota.model.runs import AttemptId
from rota.node.remote.slurm import Allocation

_Step = Callable[[], Awaitable[None]]


class SlurmContext(Protocol):
    """What all of a pool's sessions share. The engine provides it."""

    home: Path
    settings: Settings
    own_folder: str
    zipapp: Path

    def publish(self, report: Report) -> None: ...

    def place(self, nodes: Sequence[str], shape: Shape, given: Allocation) -> tuple[Share, ...]: ...


class TrackedJob(Protocol):
    """What a session needs of each of its jobs. job.py has the details."""

    attempt: AttemptId
    record: Record
    task: asyncio.Task[None]
    unwanted: bool

    def wake(self) -> None: ...

    def listed(self, listing: Listing | None) -> None: ...

    def adopt(self, job: int) -> None: ...

    def report(self) -> None: ...


class AccountSession:
    def __init__(self, context: SlurmContext, login: Login) -> None:
        self._context, self.login, self.home, self.settings = context, login, context.home, context.settings
        self.publish, self.place = context.publish, context.place
        self._submit_locks: defaultdict[tuple[str, ...], asyncio.Lock] = defaultdict(asyncio.Lock)
        self._jobs: dict[str, TrackedJob] = {}  # by the name of their spool
        self._cluster: SlurmCommands | None = None
        self._setting_up, self._polling = asyncio.Lock(), asyncio.Lock()
        self._wake: dict[_Step, asyncio.Event] = {
            step: asyncio.Event() for step in (self._hear_news, self._poll_when_due)
        }
        self._errors: dict[_Step, str] = {}
        self._polled_at, self._due = -self.settings.poll, 0.0
        self._may_have_orphans = False  # there may be spools or uploads that no attempt owns
        self._unowned: set[int] = set()
        self._tasks = [asyncio.create_task(self._repeat(step)) for step in self._wake]

    @property
    def error(self) -> str:
        return next(filter(None, self._errors.values()), "")

    async def close(self) -> None:
        await cancel_all([*self._tasks, *(job.task for job in self._jobs.values())])
        await self.login.close()

    def add(self, job: TrackedJob) -> None:
        if not self._jobs and self._cluster:
            self._due = time.monotonic() + self.settings.poll
        self._jobs[str(job.attempt)] = job
        for wake in self._wake.values():
            wake.set()

    def drop(self, job: TrackedJob) -> None:
        """Forget a job. Its spool is removed once Slurm has done with it."""
        del self._jobs[str(job.attempt)]
        self._may_have_orphans = True

    def submit_lock(self, options: Sequence[str]) -> asyncio.Lock:
        """Return the lock under which jobs that a site's limits count together are submitted, in order of arrival."""
        return self._submit_locks[
            tuple(word for word in options if word.startswith(("--partition=", "--account=", "--qos=")))
        ]

    def poll_soon(self, after: float = 0) -> None:
        """Bring the next poll forward to `after` seconds from now, as far as the least gap between polls allows."""
        self._due = min(self._due, max(self._polled_at + self.settings.least_gap, time.monotonic() + after))
        self._wake[self._poll_when_due].set()

    async def cluster(self, attended: bool = False) -> SlurmCommands:
        """Return the cluster's commands over a live connection, and set the cluster up for each new connection."""
        connection, context = await self.login.connect(attended), self._context
        async with self._setting_up:
            if not (self._cluster and self._cluster.connection is connection):
                self._cluster = await SlurmCommands.set_up(
                    connection, self.settings, context.own_folder, context.zipapp
                )
                self._may_have_orphans = True
                self.poll_soon()  # news may have been lost with the last connection
            return self._cluster

    async def poll(self) -> None:
        """Ask squeue about the account's jobs, update each, and cancel and remove what is no longer wanted."""
        async with self._polling:
            cluster = await self.cluster()
            self._polled_at, self._due = time.monotonic(), time.monotonic() + self.settings.poll
            # Only a job that Slurm had before it was asked can be called forgotten.
            expected = {job.record.job for job in self._jobs.values()}
            listings = {listing.job: listing for listing in await cluster.queue()}
            await self._cancel(cluster, listings)
            for job in list(self._jobs.values()):
                if job.record.job in listings or (job.record.job and job.record.job in expected):
                    job.listed(listings.get(job.record.job or 0))
            if self._may_have_orphans:
                await self._clear_orphans(cluster, {each.spool for each in listings.values() if not each.ended})

    async def _cancel(self, cluster: SlurmCommands, listings: dict[int, Listing]) -> None:
        """Cancel the jobs of stopped attempts, and those that no attempt owns.

        An unowned job gets until the next poll to go, since its attempt may have only just ended.
        """
        for listing in listings.values():
            if (job := self._jobs.get(listing.spool)) and job.record.offered and not job.record.job:
                job.adopt(listing.job)
        live = {listing.job for listing in listings.values() if not listing.ended and listing.state != "COMPLETING"}
        unowned = live - {job.record.job for job in self._jobs.values()}
        unwanted = live & {job.record.job for job in self._jobs.values() if job.unwanted}
        await cluster.cancel(sorted(unwanted | (unowned & self._unowned)))
        self._unowned = unowned
        for number in unwanted:
            if listings[number].state == "PENDING":
                listings[number] = Listing(number, "CANCELLED")

    async def _clear_orphans(self, cluster: SlurmCommands, in_use: set[str]) -> None:
        self._may_have_orphans = False
        left = {name for name in await cluster.spools() if name not in self._jobs}
        await cluster.remove(cluster.spool(name).path for name in left - in_use)
        cleared = await cluster.clear_uploads(but={job.record.parcel for job in self._jobs.values()})
        if left & in_use or not cleared:
            self._may_have_orphans = True

    async def _repeat(self, step: _Step) -> None:
        while True:
            error = ""
            try:
                await step()
            except (Unreachable, Rejected) as failure:
                error = str(failure).rstrip(".")
            if error != self._errors.get(step, ""):
                self._errors[step] = error
                for job in self._jobs.values():
                    job.report()
            await asyncio.sleep(1 if error else 0)

    async def _sleep(self, step: _Step, seconds: float | None) -> None:
        self._wake[step].clear()
        await wait_for_event(self._wake[step], seconds)

    async def _hear_news(self) -> None:
        while not self._jobs:
            await self._sleep(self._hear_news, None)
        cluster = await self.cluster()
        if self._errors.get(self._hear_news):
            return  # its jobs should hear at once that the error is over
        for name in await cluster.news():
            if job := self._jobs.get(name):
                job.wake()

    async def _poll_when_due(self) -> None:
        while not (self._jobs or self._may_have_orphans):
            await self._sleep(self._poll_when_due, None)
        while (left := self._due - time.monotonic()) > 0:
            await self._sleep(self._poll_when_due, left)
        await self.poll()
