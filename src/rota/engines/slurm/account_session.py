"""All of one account's business with a cluster.

Slurm is asked about its jobs in one call, at a rate that their number does not change. Starts and
ends are heard sooner, and without Slurm, from one folder in which supervisors leave word.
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

_Step = Callable[[], Awaitable[None]]


class SlurmContext(Protocol):
    """What all of a pool's clerks share."""

    home: Path
    settings: Settings
    own_folder: str
    zipapp: Path

    def publish(self, report: Report) -> None: ...

    def place(self, nodes: Sequence[str], shape: Shape) -> tuple[Share, ...]: ...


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
    def __init__(self, office: SlurmContext, login: Login) -> None:
        self._office, self.login, self.home, self.settings = office, login, office.home, office.settings
        self.publish, self.place = office.publish, office.place
        self._lines: defaultdict[tuple[str, ...], asyncio.Lock] = defaultdict(asyncio.Lock)
        self._jobs: dict[str, TrackedJob] = {}  # by the name of their spool
        self._cluster: SlurmCommands | None = None
        self._setting_up, self._surveying = asyncio.Lock(), asyncio.Lock()
        self._wake: dict[_Step, asyncio.Event] = {
            step: asyncio.Event() for step in (self._hear_news, self._survey_when_due)
        }
        self._troubles: dict[_Step, str] = {}
        self._surveyed_at, self._due = -self.settings.poll, 0.0
        self._litter = False  # there may be spools or parcels that no attempt owns
        self._strangers: set[int] = set()
        self._tasks = [asyncio.create_task(self._repeat(step)) for step in self._wake]

    @property
    def trouble(self) -> str:
        return next(filter(None, self._troubles.values()), "")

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
        """Its spool is removed once Slurm has done with it."""
        del self._jobs[str(job.attempt)]
        self._litter = True

    def line_for(self, options: Sequence[str]) -> asyncio.Lock:
        """Jobs that a site's limits count together are offered one at a time, in order of arrival."""
        return self._lines[tuple(word for word in options if word.startswith(("--partition=", "--account=", "--qos=")))]

    def hurry(self, after: float = 0) -> None:
        self._due = min(self._due, max(self._surveyed_at + self.settings.hurried, time.monotonic() + after))
        self._wake[self._survey_when_due].set()

    async def cluster(self, attended: bool = False) -> SlurmCommands:
        link, office = await self.login.link(attended), self._office
        async with self._setting_up:
            if not (self._cluster and self._cluster.link is link):
                self._cluster = await SlurmCommands.set_up(link, self.settings, office.own_folder, office.zipapp)
                self._litter = True
                self.hurry()  # word may have been lost with the last connection
            return self._cluster

    async def survey(self) -> None:
        async with self._surveying:
            cluster = await self.cluster()
            self._surveyed_at, self._due = time.monotonic(), time.monotonic() + self.settings.poll
            # Only a job that Slurm had before it was asked can be called forgotten.
            expected = {job.record.job for job in self._jobs.values()}
            listings = {listing.job: listing for listing in await cluster.queue()}
            await self._cancel(cluster, listings)
            for job in list(self._jobs.values()):
                if job.record.job in listings or (job.record.job and job.record.job in expected):
                    job.listed(listings.get(job.record.job or 0))
            if self._litter:
                await self._clear_litter(cluster, {each.spool for each in listings.values() if not each.ended})

    async def _cancel(self, cluster: SlurmCommands, listings: dict[int, Listing]) -> None:
        """Those of stopped attempts, and those that no attempt owns. One that is only just over gets time to go."""
        for listing in listings.values():
            if (job := self._jobs.get(listing.spool)) and job.record.offered and not job.record.job:
                job.adopt(listing.job)
        live = {listing.job for listing in listings.values() if not listing.ended and listing.state != "COMPLETING"}
        strangers = live - {job.record.job for job in self._jobs.values()}
        unwanted = live & {job.record.job for job in self._jobs.values() if job.unwanted}
        await cluster.cancel(sorted(unwanted | (strangers & self._strangers)))
        self._strangers = strangers
        for number in unwanted:
            if listings[number].state == "PENDING":
                listings[number] = Listing(number, "CANCELLED")

    async def _clear_litter(self, cluster: SlurmCommands, in_use: set[str]) -> None:
        self._litter = False
        left = {name for name in await cluster.spools() if name not in self._jobs}
        await cluster.remove(cluster.spool(name).path for name in left - in_use)
        cleared = await cluster.clear_parcels(but={job.record.parcel for job in self._jobs.values()})
        if left & in_use or not cleared:
            self._litter = True

    async def _repeat(self, step: _Step) -> None:
        while True:
            trouble = ""
            try:
                await step()
            except (Unreachable, Rejected) as error:
                trouble = str(error).rstrip(".")
            if trouble != self._troubles.get(step, ""):
                self._troubles[step] = trouble
                for job in self._jobs.values():
                    job.report()
            await asyncio.sleep(1 if trouble else 0)

    async def _sleep(self, step: _Step, seconds: float | None) -> None:
        self._wake[step].clear()
        await wait_for_event(self._wake[step], seconds)

    async def _hear_news(self) -> None:
        while not self._jobs:
            await self._sleep(self._hear_news, None)
        cluster = await self.cluster()
        if self._troubles.get(self._hear_news):
            return  # its jobs should hear at once that the trouble is over
        for name in await cluster.news():
            if job := self._jobs.get(name):
                job.wake()

    async def _survey_when_due(self) -> None:
        while not (self._jobs or self._litter):
            await self._sleep(self._survey_when_due, None)
        while (left := self._due - time.monotonic()) > 0:
            await self._sleep(self._survey_when_due, left)
        await self.survey()
