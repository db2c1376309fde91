"""Looks after one cluster: carries out what admins ask, one thing at a time, and in between keeps it in step."""

import asyncio
import logging
import os
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from rota.clusters import accounting
from rota.clusters.works import Works
from rota.control.attempts import Spawn
from rota.control.faults import keep_running
from rota.control.own_clusters.native_jobs import NativeJobs
from rota.control.own_clusters.rosters import Rosters
from rota.control.pools import Pools
from rota.engines.protocol import Rejected, Unreachable
from rota.model.errors import Refused, RotaError
from rota.model.own_clusters import OwnCluster
from rota.model.people import Account
from rota.model.pools import Pool
from rota.model.units import parse_span
from rota.store.collection import Collection

log = logging.getLogger(__name__)

POLL = "10s"
_LATE_RECORDS = 3600  # slurmctld keeps them while slurmdbd is down
_RETRY = 120  # more often, failed logins would get the server banned


@dataclass
class Operation:
    title: str
    lines: list[str] = field(default_factory=list)
    done: bool = False
    error: str | None = None
    draining: bool = False  # it only waits for jobs, and another may take its place


@dataclass(frozen=True)
class Means:
    records: Collection[str, OwnCluster]
    pools: Pools
    rosters: Rosters
    native: NativeJobs
    half_life: float
    has_work: Callable[[int, str], bool]  # of a uid, in a pool
    spawn: Spawn


class Keeper:
    def __init__(self, name: str, works: Works, means: Means) -> None:
        self.name, self.works, self._means = name, works, means
        self.operation: Operation | None = None
        self.trouble: str | None = None
        self.turn = asyncio.Lock()  # to change anything on the hosts
        self._woken = asyncio.Event()
        self._operating: asyncio.Task[None] | None = None
        self._retry_at = 0.0
        self._readable_since: float | None = None  # Slurm's accounts, without a break
        self._unwanted: set[int | None] = set()
        self._enrolled: Sequence[Account] = ()  # as the hosts were last told
        self._let: set[Account] = set()
        self._keeping = means.spawn(keep_running(self._keep))

    @property
    def cluster(self) -> OwnCluster:
        return self._means.records[self.name]

    @property
    def pool(self) -> Pool:
        return self._means.pools[self.name].pool if self.name in self._means.pools else Pool(self.name)

    @property
    def poll(self) -> int:
        return parse_span(self.pool.options.get("poll", POLL))

    @property
    def _busy(self) -> bool:
        return bool(self.operation and not (self.operation.done or self.operation.draining))

    def wake(self) -> None:
        self._woken.set()

    def cancel(self, job: int) -> None:
        """Even if an admin ends its run by force first."""
        self._unwanted.add(job)
        self.wake()

    def dismiss(self) -> None:
        self._keeping.cancel()

    def require_free(self) -> None:
        if self.operation and self._busy:
            raise Refused(f"Cluster {self.name} is busy: {self.operation.title}. `rota cluster status` follows that.")

    def begin(self, title: str, work: Callable[[Operation], Awaitable[None]]) -> None:
        """It goes on when its caller has left."""
        self.require_free()
        if self._operating:
            self._operating.cancel()
        self.operation = Operation(title)
        self._operating = self._means.spawn(self._operate(self.operation, work))

    async def converge(self, needed: Sequence[str] = ()) -> None:
        roster = await self._means.rosters.of(self.pool, self.cluster.accounts)
        if (accounts := tuple((each.local, each.group) for each in roster.members)) != self.cluster.accounts:
            self._means.records.put(replace(self.cluster, accounts=accounts))
        await self.works.converge(self.cluster, roster, self.pool, self._means.half_life, needed)
        self._enrolled = [member.local for member in roster.members]

    async def read_accounts(self) -> None:
        """A job that still runs is listed however old it is, so only one that has gone missing needs a longer look."""
        cluster, now = self.cluster, time.time()
        since, self._readable_since = self._readable_since or now, None
        stints = await self._stints(now - cluster.read_until)
        listed, running = {stint.job for stint in stints}, self._means.native.running(self.name)
        if missing := [run.started_at or now for run in running if run.slurm_job not in listed]:
            stints = await self._stints(now - min(cluster.read_until, *missing))
        self._readable_since = since
        await self._means.native.follow(cluster, stints)
        # When slurmdbd comes back, it answers before it has been told what ran without it.
        if now - max(cluster.read_until, since) > _LATE_RECORDS / 4:
            self._means.records.put(replace(self.cluster, read_until=now))

    async def _stints(self, seconds: float) -> list[accounting.Stint]:
        delimiter = _delimiter()
        question = accounting.question(seconds + _LATE_RECORDS, delimiter)
        return accounting.read_stints(await self.works.shells.run(self.cluster.scheduler.target, question), delimiter)

    async def _read_queue(self) -> None:
        delimiter = _delimiter()
        answer = await self.works.shells.run(self.cluster.scheduler.target, accounting.queue_question(delimiter))
        await self._means.native.follow_queue(self.cluster, accounting.read_queue(answer, delimiter), self._unwanted)

    async def _operate(self, operation: Operation, work: Callable[[Operation], Awaitable[None]]) -> None:
        try:
            async with self.turn:
                self.works.forget()
                self._let.clear()
            self.works.say = operation.lines.append
            await work(operation)
        except (RotaError, OSError) as error:
            operation.error = str(error)
        finally:
            operation.done = True
            if self.operation is operation:
                self.works.say, self.trouble, self._retry_at = lambda _: None, None, time.monotonic() + _RETRY
                self.wake()

    async def _keep(self) -> None:
        try:
            while True:
                self._woken.clear()
                async with self.turn:
                    if not self._busy and self.name in self._means.pools and self.cluster.whole:
                        await self._keep_in_step()
                with suppress(TimeoutError):
                    async with asyncio.timeout(_RETRY if self.trouble else self.poll):
                        await self._woken.wait()
        finally:
            await self.works.shells.close()

    async def _keep_in_step(self) -> None:
        if time.monotonic() >= self._retry_at:
            self.works.faults.clear()
            self._retry_at = time.monotonic() + _RETRY
        troubles = []
        for step in (self._cancel_unwanted, self.read_accounts, self._read_queue, self.converge, self._let_in):
            try:
                await step()
            except (RotaError, OSError) as error:
                troubles.append(str(error))
        if troubles and troubles[0] != self.trouble:
            log.warning("Cluster %s is out of step: %s", self.name, troubles[0])
        self.trouble = next(iter(troubles), None)

    async def _cancel_unwanted(self) -> None:
        runs = self._means.native.running(self.name)
        if jobs := self._unwanted | {run.slurm_job for run in runs if run.attempt and run.attempt.stop}:
            await self.works.shells.script(self.cluster.scheduler.target, "cancel", jobs=list(map(str, jobs)))
            self._unwanted -= jobs

    async def _let_in(self) -> None:
        """Someone who submitted before their account was made has had a failed login, which no server repeats."""
        if self.cluster.login.target not in self.works.faults:
            for account in self._enrolled:
                if account not in self._let and self._means.has_work(account.uid, self.name):
                    with suppress(Unreachable, Rejected):
                        await self._means.pools[self.name].engine.login(account)
                        self._let.add(account)


def _delimiter() -> str:
    return f"|{os.urandom(8).hex()}|"
