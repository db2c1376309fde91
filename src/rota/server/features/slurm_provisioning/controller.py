"""The controller of one cluster. It runs admins' operations one at a time, and in between keeps the cluster in step."""

import asyncio
import grp
import logging
import os
import re
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from rota.engines.protocol import Rejected, Unreachable
from rota.model.errors import Refused, RotaError
from rota.model.limits import HELD_KEYS, Scope
from rota.model.people import Account, Person, Principal
from rota.model.pools import Pool
from rota.model.units import parse_span
from rota.server.attempts.service import Spawn
from rota.server.core.store.collection import Collection
from rota.server.core.tasks import keep_running
from rota.server.features.slurm_provisioning.hosts import accounting
from rota.server.features.slurm_provisioning.hosts.members import ClusterMembers, Group, Member
from rota.server.features.slurm_provisioning.hosts.provisioner import Provisioner
from rota.server.features.slurm_provisioning.model import Outage, OwnCluster
from rota.server.features.slurm_provisioning.native_jobs import NativeJobs
from rota.server.features.ssh_gateway.service import Keys
from rota.server.people.accounts import look_up, own_account
from rota.server.people.directory import Directory
from rota.server.pools.ownership import GpuOwnership
from rota.server.pools.registry import Pools
from rota.server.quotas.ledger import Ledger
from rota.server.quotas.limits import Limits

log = logging.getLogger(__name__)
POLL = "10s"
_LATE_RECORDS = 3600  # seconds by which job records may be late: slurmctld keeps them while slurmdbd is down
_NOTE_SEEN_EVERY = 60
_RETRY = 120  # seconds; more often, failed logins would get the server banned


class MemberLists:
    """Works out who is to have an account on a cluster, and under which limits."""

    def __init__(self, directory: Directory, keys: Keys, limits: Limits, ledger: Ledger) -> None:
        self._directory, self._keys, self._limits, self._ledger = directory, keys, limits, ledger
        self._seen: dict[Person, tuple[Account, str]] = {}  # with the name of its group

    async def of(self, pool: Pool, earlier: Sequence[tuple[Account, str]] = ()) -> ClusterMembers:
        """Return the members and teams for a cluster's pool.

        A user directory that is down must shut nobody out, so an account that cannot be found is taken from `earlier`.
        """
        people = [person for person in self._directory.people.values() if person.active]
        for person in people:
            if person not in self._seen and (found := await _account_of(person, earlier)):
                self._seen[person] = found
        now = time.time()
        rules = self._limits.rules(now)
        reusing = [person for person in people if person.suffix and self._has_earlier_users_account(person)]
        everyone = [self._member(each, pool, now) for each in people if each in self._seen and each not in reusing]
        teams = (
            Group(name, team.weight, {key: rules.shared(Scope("team", name), key).value for key in HELD_KEYS})
            for name, team in self._directory.teams.items()
        )
        left_out = [f"{each.name}, since {each.ineligible}" for each in everyone if each.ineligible]
        left_out += (f"{each.name}, since an earlier user had that account's name and uid" for each in reusing)
        return ClusterMembers(tuple(each for each in everyone if not each.ineligible), tuple(teams), tuple(left_out))

    def _has_earlier_users_account(self, person: Person) -> bool:
        """Return whether an earlier user had this name and uid. On the hosts it would be their account and home."""
        others = (each for each in self._directory.people.values() if each.id < person.id)
        return any((each.account or each.name, each.uid) == (person.account, person.uid) for each in others)

    def _member(self, person: Person, pool: Pool, now: float) -> Member:
        rules, keys = self._limits.rules(now), self._keys.listed(Principal(person), None)
        teams: tuple[str | None, ...] = person.teams or (None,)
        return Member(
            *self._seen[person],
            admin=person.admin,
            keys=tuple(f"{key.algorithm} {key.content}" for key in keys),
            teams=person.teams,
            barred=frozenset(team for team in teams if self._is_barred(person, team, pool, now)),
            weight=person.weight,
            caps={key: rules.personal(person, key).value for key in (*HELD_KEYS, "slots_per_run", "max_runtime")},
        )

    def _is_barred(self, person: Person, team: str | None, pool: Pool, now: float) -> bool:
        """Return whether a person may start nothing for a team: the pool is closed to it, or credits are spent.

        Held credits are not yet spent, and may be held by the very run that Slurm is to start.
        """
        if pool.teams and team not in pool.teams:
            return True
        payers = (self._ledger.payer(person, team, None, now), Scope("pool", pool.name)) if pool.prices else ()
        balances = (self._ledger.balance(payer, now) for payer in payers)
        return any(available is not None and available + held <= 0 for available, held, _ in balances)


async def _account_of(person: Person, earlier: Sequence[tuple[Account, str]]) -> tuple[Account, str] | None:
    if account := await own_account(person):
        return account, await asyncio.to_thread(_group_of, account)
    known = next((each for each in earlier if (each[0].name, each[0].uid) == (person.account, person.uid)), None)
    return known if known and not await look_up(known[0].uid) else None  # unless the uid is now someone else's


def _group_of(account: Account) -> str:
    with suppress(KeyError):
        return grp.getgrgid(account.gid).gr_name
    return account.name


@dataclass
class Operation:
    """An admin's action on a cluster, with its progress so far."""

    title: str
    lines: list[str] = field(default_factory=list)
    done: bool = False
    error: str | None = None
    draining: bool = False  # it only waits for jobs, and another may take its place


@dataclass(frozen=True)
class ControllerContext:
    """The parts of the server that every controller uses."""

    records: Collection[str, OwnCluster]
    pools: Pools
    member_lists: MemberLists
    native: NativeJobs
    half_life: float
    has_work: Callable[[int, str], bool]  # whether a uid has live runs in a pool
    spawn: Spawn
    ownership: GpuOwnership


class ClusterController:
    def __init__(self, name: str, provisioner: Provisioner, context: ControllerContext) -> None:
        self.name, self.provisioner, self._context = name, provisioner, context
        self.operation: Operation | None = None
        self.error: str | None = None
        self.lock = asyncio.Lock()  # held while anything on the hosts is changed
        self._woken = asyncio.Event()
        self._operating: asyncio.Task[None] | None = None
        self._retry_at = 0.0
        self._readable_since: float | None = None  # since when sacct has answered without a break
        self._to_cancel: set[int | None] = set()
        self._enrolled: Sequence[Account] = ()  # as the hosts were last told
        self._logged_in: set[Account] = set()
        self._loop = context.spawn(keep_running(self._run))

    @property
    def cluster(self) -> OwnCluster:
        return self._context.records[self.name]

    @property
    def pool(self) -> Pool:
        return self._context.pools[self.name].pool if self.name in self._context.pools else Pool(self.name)

    @property
    def poll(self) -> int:
        return parse_span(self.pool.options.get("poll", POLL))

    @property
    def _busy(self) -> bool:
        return bool(self.operation and not (self.operation.done or self.operation.draining))

    def wake(self) -> None:
        self._woken.set()

    def cancel(self, job: int) -> None:
        """Have Slurm cancel a job, even if an admin ends its run by force first."""
        self._to_cancel.add(job)
        self.wake()

    def dismiss(self) -> None:
        """Stop this controller's loop."""
        self._loop.cancel()

    def require_free(self) -> None:
        if self.operation and self._busy:
            raise Refused(f"Cluster {self.name} is busy: {self.operation.title}. `rota cluster status` follows that.")

    def begin(self, title: str, work: Callable[[Operation], Awaitable[None]]) -> None:
        """Start an operation in the background. It goes on when its caller has left."""
        self.require_free()
        if self._operating:
            self._operating.cancel()
        self.operation = Operation(title)
        self._operating = self._context.spawn(self._operate(self.operation, work))

    async def converge(self, needed: Sequence[str] = ()) -> None:
        """Bring the hosts up to date. Raise HostFault if the scheduler or a `needed` host fails."""
        wanted = await self._context.member_lists.of(self.pool, self.cluster.accounts)
        if (accounts := tuple((each.local, each.group) for each in wanted.members)) != self.cluster.accounts:
            self._context.records.put(replace(self.cluster, accounts=accounts))
        self.provisioner.gpus_in_use = bool(self._context.ownership.waiting_for)
        await self.provisioner.converge(self.cluster, wanted, self.pool, self._context.half_life, needed)
        self._enrolled = [member.local for member in wanted.members]

    async def read_accounts(self) -> None:
        """Update native jobs' runs from sacct.

        A job that still runs is listed however old it is, so only one that has gone missing needs a longer look back.
        """
        cluster, now = self.cluster, time.time()
        since, self._readable_since = self._readable_since or now, None
        records = await self._read_job_records(now - cluster.read_until)
        listed, running = {record.job for record in records}, self._context.native.running(self.name)
        if missing := [run.started_at or now for run in running if run.slurm_job not in listed]:
            records = await self._read_job_records(now - min(cluster.read_until, *missing))
        self._readable_since = since
        await self._context.native.follow(cluster, await self._after_outage(records, now))
        # When slurmdbd comes back, it answers before it has been told what ran without it.
        if now - max(cluster.read_until, since) > _LATE_RECORDS / 4:
            self._context.records.put(replace(self.cluster, read_until=now))

    async def _after_outage(self, records: list[accounting.JobRecord], now: float) -> list[accounting.JobRecord]:
        """Return the records, with the jobs that a power cut killed ending when it came.

        Slurm takes a quarter of an hour to notice those, so any that it still lists as running is requeued.
        """
        shells, scheduler = self.provisioner.shells, self.cluster.scheduler.target
        outage = self.cluster.outage
        if not (outage and any(accounting.may_have_died_in(outage, each, now) for each in records)):
            return records
        boot_times = accounting.read_boot_times(await shells.run(scheduler, accounting.BOOT_TIMES))
        native = {run.slurm_job for run in self._context.native.running(self.name)}
        running = (each for each in records if each.job in native and not each.outcome)
        if dead := [str(each.job) for each in running if accounting.has_lost_a_node(each, boot_times)]:
            await shells.script(scheduler, "requeue", jobs=dead)
        return [
            accounting.ended_by(outage, each, boot_times) if accounting.may_have_died_in(outage, each, now) else each
            for each in records
        ]

    async def _note_outage(self) -> None:
        """Record when the scheduler was last seen, and an outage if it has booted since."""
        uptime = await self.provisioner.shells.run(self.cluster.scheduler.target, ["cat", "/proc/uptime"])
        if not (seconds := re.match(r"\d+", uptime)):
            return
        cluster, now = self.cluster, time.time()
        booted = now - int(seconds[0])
        if 0 < cluster.seen_at < booted:
            self._context.records.put(replace(cluster, seen_at=now, outage=Outage(cluster.seen_at, booted)))
        elif now - cluster.seen_at > _NOTE_SEEN_EVERY:
            self._context.records.put(replace(cluster, seen_at=now))

    async def _read_job_records(self, seconds: float) -> list[accounting.JobRecord]:
        delimiter = _delimiter()
        command = accounting.sacct_command(seconds + _LATE_RECORDS, delimiter)
        return accounting.read_job_records(
            await self.provisioner.shells.run(self.cluster.scheduler.target, command), delimiter
        )

    async def _read_queue(self) -> None:
        delimiter = _delimiter()
        answer = await self.provisioner.shells.run(self.cluster.scheduler.target, accounting.squeue_command(delimiter))
        await self._context.native.follow_queue(self.cluster, accounting.read_queue(answer, delimiter), self._to_cancel)

    async def _operate(self, operation: Operation, work: Callable[[Operation], Awaitable[None]]) -> None:
        try:
            async with self.lock:
                self.provisioner.forget()
                self._logged_in.clear()
            self.provisioner.report = operation.lines.append
            await work(operation)
        except (RotaError, OSError) as error:
            operation.error = str(error)
        finally:
            operation.done = True
            if self.operation is operation:
                self.provisioner.report, self.error, self._retry_at = lambda _: None, None, time.monotonic() + _RETRY
                self.wake()

    async def _run(self) -> None:
        try:
            while True:
                self._woken.clear()
                async with self.lock:
                    if not self._busy and self.name in self._context.pools and self.cluster.whole:
                        await self._keep_in_step()
                with suppress(TimeoutError):
                    async with asyncio.timeout(_RETRY if self.error else self.poll):
                        await self._woken.wait()
        finally:
            await self.provisioner.shells.close()

    async def _keep_in_step(self) -> None:
        if time.monotonic() >= self._retry_at:
            self.provisioner.faults.clear()
            self._retry_at = time.monotonic() + _RETRY
        errors = []
        reading = self._note_outage, self.read_accounts, self._read_queue
        for step in (self._cancel_jobs, *reading, self.converge, self._log_in_members):
            try:
                await step()
            except (RotaError, OSError) as error:
                errors.append(str(error))
        if errors and errors[0] != self.error:
            log.warning("Cluster %s is out of step: %s", self.name, errors[0])
        self.error = next(iter(errors), None)

    async def _cancel_jobs(self) -> None:
        runs = self._context.native.running(self.name)
        if jobs := self._to_cancel | {run.slurm_job for run in runs if run.attempt and run.attempt.stop}:
            await self.provisioner.shells.script(self.cluster.scheduler.target, "cancel", jobs=list(map(str, jobs)))
            self._to_cancel -= jobs

    async def _log_in_members(self) -> None:
        """Log in the members who have work in the pool.

        Someone who submitted before their account was made has had a failed login, which no server repeats by itself.
        """
        if self.cluster.login.target not in self.provisioner.faults:
            for account in self._enrolled:
                if account not in self._logged_in and self._context.has_work(account.uid, self.name):
                    with suppress(Unreachable, Rejected):
                        await self._context.pools[self.name].engine.login(account)
                        self._logged_in.add(account)


def _delimiter() -> str:
    return f"|{os.urandom(8).hex()}|"
