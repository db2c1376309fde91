"""Records a run for each job that someone submitted to Slurm directly, so that it is shown, counted and charged.

Slurm controls such a run. Its record follows Slurm's accounting, and Rota can only ask for it to be cancelled.
"""

import time
from collections.abc import Collection, Sequence
from dataclasses import replace
from fractions import Fraction

from rota.model.gpus import GpuRequest
from rota.model.nodes import Shape, Share
from rota.model.people import Person
from rota.model.requests import Grant, Request
from rota.model.runs import Attempt, AttemptId, Cause, Outcome, Run
from rota.model.states import State
from rota.model.units import CORE
from rota.server.attempts.endings import conclude
from rota.server.core.live import LiveRuns
from rota.server.core.store.store import Store
from rota.server.features.slurm_provisioning.hosts.accounting import JobRecord, Queued, spool_at
from rota.server.features.slurm_provisioning.hosts.members import STAND_IN_ID
from rota.server.features.slurm_provisioning.model import OwnCluster
from rota.server.people.directory import Directory
from rota.server.pools.registry import Pools
from rota.server.quotas.credits import rate_of
from rota.server.quotas.ledger import Ledger
from rota.slurm_syntax.values import account_for

_MAX_CLOCK_SKEW = 300  # at most, or munge would refuse
_KEY_LENGTH = 200  # longer than a submit's key may be, or someone could pass their job off as a cheaper run


class NativeJobs:
    def __init__(self, store: Store, live: LiveRuns, directory: Directory, pools: Pools, ledger: Ledger) -> None:
        self._store, self._live, self._directory, self._pools, self._ledger = store, live, directory, pools, ledger
        self._settled: dict[
            str, set[JobRecord]
        ] = {}  # by cluster: those of the last reading, which need no second look

    def running(self, pool: str) -> list[Run]:
        return [run for run in self._in(pool).values() if run.attempt]

    async def follow(self, cluster: OwnCluster, records: Sequence[JobRecord]) -> None:
        """Update the runs from sacct's records. A run that has started and is not among them is ended as lost."""
        await self._store.journal.commit()  # runs that have ended are looked up on disk
        runs = {job: run.id for job, run in self._in(cluster.name).items()}
        settled, unsure = self._settled.get(cluster.name, ()), set()
        for record in records:
            if record in settled or not (person := self._owner(record)):
                continue
            if (rotas := self._is_rotas(record, person, cluster)) is None:
                unsure.add(record)
            elif not rotas:
                run = self._live[runs[record.job]] if record.job in runs else self._run_for(cluster, record, person)
                runs[record.job] = self._apply(run, record).id
        self._settled[cluster.name] = set(records) - unsure
        listed = {record.job for record in records}
        for run in self.running(cluster.name):
            if run.slurm_job not in listed:
                self._end(run, Outcome(Cause.LOST, time.time(), detail="Slurm's accounts no longer have it."))

    async def follow_queue(self, cluster: OwnCluster, queue: Sequence[Queued], unwanted: Collection[object]) -> None:
        """Update the waiting runs, which hold nothing, from squeue's list.

        `queue` is newer than the last records from sacct. The jobs in `unwanted` are being cancelled.
        """
        await self._store.journal.commit()
        runs = self._in(cluster.name)
        for job in queue:
            person = self._owner(job) if job.state == "PENDING" and job.job not in unwanted else None
            if person and self._is_rotas(job, person, cluster) is False:
                self._keep_waiting(runs.get(job.job) or self._run_for(cluster, job, person), job)
        # One that has left the queue by starting is soon in the accounts.
        not_cancelled = {job.job for job in queue if job.state not in ("CANCELLED", "DEADLINE")}
        for number, run in runs.items():
            if run.unadmitted and number not in not_cancelled:
                reason = "Cancelled in Slurm while it waited."
                self._live.update(replace(run, state=State.CANCELLED, reason=reason, ended_at=time.time()))

    def _in(self, pool: str) -> dict[int, Run]:
        return {run.slurm_job: run for run in self._live if run.slurm_job and run.grant.pool == pool}

    def _owner(self, job: JobRecord | Queued) -> Person | None:
        return self._directory.with_uid(0 if job.uid == STAND_IN_ID else job.uid)

    def _is_rotas(self, job: JobRecord | Queued, person: Person, cluster: OwnCluster) -> bool | None:
        """Return whether Rota itself submitted a job, or None if that is not known yet.

        Anyone can name a folder like a spool, so the spool's attempt must also have the job's number.
        """
        spool = spool_at(job.folder)
        run = spool and self._live.find(spool.run)
        if not run or run.slurm_job or (run.owner, run.grant.pool) != (person.id, cluster.name):
            return False
        if not (attempt := next((each for each in run.attempts if each.id == spool), None)):
            return False
        if attempt.job:
            return attempt.job == job.job
        if not attempt.outcome:
            return None
        # It ended before sbatch had answered, or under a release that kept no number.
        return attempt.admitted_at - _MAX_CLOCK_SKEW <= job.submitted_at <= attempt.outcome.at + _MAX_CLOCK_SKEW

    def _run_for(self, cluster: OwnCluster, job: JobRecord | Queued, person: Person) -> Run:
        """Return the job's earlier run, which has ended, or else add a new one."""
        key = f"{cluster.identity}/{job.job}/".ljust(_KEY_LENGTH, "-")
        if run := self._store.run_with_key(person.id, key):
            return self._live[run.id]
        admission = self._admission(cluster.name, job, person)
        new = Run(
            self._live.new_id(), person.id, person.name, *admission, job.submitted_at, "", key=key, slurm_job=job.job
        )
        return self._live.add(new)

    def _admission(self, pool: str, job: JobRecord | Queued, person: Person) -> tuple[Request, Grant]:
        team = next((each for each in self._directory.teams if account_for(each) == job.account), None)
        nodes = len(job.nodes) if isinstance(job, JobRecord) else job.nodes
        gpus = GpuRequest(-(-job.gpus // nodes), job.gpu_model)
        shape = Shape(job.cpus * CORE // nodes, job.memory // nodes, gpus, nodes)
        name = "".join(char if char.isprintable() else "?" for char in job.name)[:64]
        # It states no time, since nothing was held before it began. So it is stopped if the credits end.
        request = Request(name, (), job.folder, pool=pool, gpus=gpus, nodes=nodes, requeue=False)
        payer = self._ledger.payer(person, team, None, time.time())
        return request, Grant(pool, shape, job.time, Fraction(job.gpus), team, payer=payer)

    def _keep_waiting(self, run: Run, job: Queued) -> None:
        tasks = f"It stands for tasks {job.tasks} of an array. " if job.tasks else ""
        reason = f"{tasks}Slurm's reason is {job.reason}." if job.reason != "None" else f"{tasks}Slurm has it queued."
        if not run.attempt and (run.state, run.reason) != (State.PENDING, reason):
            self._live.update(replace(run, state=State.PENDING, reason=reason, ended_at=None, cancelled_by=None))

    def _apply(self, run: Run, record: JobRecord) -> Run:
        if not run.attempts or record.started_at > (run.attempts[-1].started_at or 0):
            if run.attempt:
                run = self._end(run, Outcome(Cause.LOST, record.started_at, detail="Slurm has started it again."))
            run = self._begin(run, record)
        if not run.attempt or run.attempt.started_at != record.started_at:
            return run
        if run.grant.time != record.time:
            run = self._live.update(replace(run, grant=replace(run.grant, time=record.time)))
        return self._end(run, record.outcome) if record.outcome else run

    def _begin(self, run: Run, record: JobRecord) -> Run:
        """Start a run's next attempt. It is charged for what Slurm gave it, which may be more than it asked for."""
        request, grant = self._admission(run.grant.pool, record, self._directory.people[run.owner])
        run = replace(run, request=request, grant=grant)
        state, shares = self._pools[run.grant.pool], self._shares(run, record)
        rate = rate_of(state.pool.prices, shares, state.inventory.nodes)
        attempt = Attempt(AttemptId(run.id, len(run.attempts) + 1), record.started_at, shares, rate=rate, accepted=True)
        attempts = (*run.attempts, replace(attempt, started_at=record.started_at))
        begun = replace(run, state=State.RUNNING, reason="", ended_at=None, cancelled_by=None, attempts=attempts)
        return self._live.update(begun)

    def _end(self, run: Run, outcome: Outcome) -> Run:
        attempt = run.attempts[-1]
        if attempt.stop and not attempt.stop.state.ended:  # Rota has no script to start it again with
            attempt = replace(attempt, stop=replace(attempt.stop, state=State.CANCELLED))
        if outcome.cause is Cause.LOST:
            outcome = replace(outcome, remark="It goes on under this id if Slurm starts it again.")
        return self._live.update(conclude(run, attempt, outcome))

    def _shares(self, run: Run, record: JobRecord) -> tuple[Share, ...]:
        """Guess which GPUs a job has on each node. Slurm's accounting gives only their total."""
        nodes = {node.name: node for node in self._pools[run.grant.pool].inventory.nodes}
        attempts = (each.attempt for each in self._live if each.attempt and each.grant.pool == run.grant.pool)
        taken = {uuid for attempt in attempts for share in attempt.shares for uuid in share.slots}
        shares, shape, left = [], run.grant.shape, record.gpus
        names = sorted(record.nodes, key=lambda name: len(nodes[name].slots) if name in nodes else 0)
        for at, name in enumerate(names):
            slots = sorted(nodes[name].slots[::-1] if name in nodes else (), key=lambda slot: slot.uuid in taken)
            uuids = tuple(slot.uuid for slot in slots[: left // (len(names) - at)])
            left -= len(uuids)
            shares.append(Share(name, shape.millicpus, shape.memory, uuids, Fraction(len(uuids))))
        return tuple(sorted(shares, key=lambda share: record.nodes.index(share.node)))
