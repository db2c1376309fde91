"""Makes a run of each job that someone gave to Slurm themselves, so that it shows, counts and is charged.

Slurm has the say over such a run. Its record follows Slurm's accounts, and Rota can only ask for it to be cancelled.
"""

import time
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction

from rota.clusters.accounting import Stint
from rota.clusters.members import STAND_IN_ID
from rota.control.directory import Directory
from rota.control.ledger import Ledger
from rota.control.live import LiveRuns
from rota.control.pools import Pools
from rota.dialect.accounts import account_for
from rota.model.gpus import GpuRequest
from rota.model.nodes import Shape, Share
from rota.model.own_clusters import OwnCluster
from rota.model.people import Person
from rota.model.requests import Grant, Request
from rota.model.runs import Attempt, AttemptId, Cause, Outcome, Run
from rota.model.states import State
from rota.model.units import CORE
from rota.policy.credits import rate_of
from rota.policy.endings import conclude
from rota.store.store import Store

_CLOCKS_DIFFER = 300  # at most, or munge would refuse
_KEY_LENGTH = 200  # more than a submission's may have, or someone could have their job taken for a cheaper run


class NativeJobs:
    def __init__(self, store: Store, live: LiveRuns, directory: Directory, pools: Pools, ledger: Ledger) -> None:
        self._store, self._live, self._directory, self._pools, self._ledger = store, live, directory, pools, ledger
        self._settled: dict[str, set[Stint]] = {}  # by cluster: those of the last reading, which need no second look

    def running(self, pool: str) -> list[Run]:
        return [run for run in self._live if run.slurm_job and run.grant.pool == pool]

    async def follow(self, cluster: OwnCluster, stints: Sequence[Stint]) -> None:
        """`stints` must reach back to the start of every run that is live."""
        await self._store.journal.commit()  # runs that have ended are looked up on disk
        runs = {run.slurm_job: run.id for run in self.running(cluster.name)}
        for stint in stints:
            person = self._directory.with_uid(0 if stint.uid == STAND_IN_ID else stint.uid)
            if stint in self._settled.get(cluster.name, ()) or not person or self._is_rotas(stint, person, cluster):
                continue
            key = f"{cluster.identity}/{stint.job}/".ljust(_KEY_LENGTH, "-")
            run = self._live[runs[stint.job]] if stint.job in runs else self._store.run_with_key(person.id, key)
            runs[stint.job] = self._apply(run or self._new_run(cluster, stint, person, key), stint).id
        self._settled[cluster.name] = set(stints)
        listed = {stint.job for stint in stints}
        for run in self.running(cluster.name):
            if run.slurm_job not in listed:
                self._end(run, Outcome(Cause.LOST, time.time(), detail="Slurm's accounts no longer have it."))

    def _is_rotas(self, stint: Stint, person: Person, cluster: OwnCluster) -> bool:
        """Anyone can name a folder like a spool, so it must be that of an attempt of theirs at the time."""
        run = stint.spool and self._live.find(stint.spool.run)
        if not run or run.slurm_job or (run.owner, run.grant.pool) != (person.id, cluster.name):
            return False
        attempt = next((each for each in run.attempts if each.id == stint.spool), None)
        until = attempt.outcome.at if attempt and attempt.outcome else time.time()
        return bool(attempt and attempt.admitted_at - _CLOCKS_DIFFER <= stint.submitted_at <= until + _CLOCKS_DIFFER)

    def _new_run(self, cluster: OwnCluster, stint: Stint, person: Person, key: str) -> Run:
        team = next((each for each in self._directory.teams if account_for(each) == stint.account), None)
        nodes = len(stint.nodes)
        gpus = GpuRequest(-(-stint.gpus // nodes), stint.gpu_model)
        shape = Shape(stint.cpus * CORE // nodes, stint.memory // nodes, gpus, nodes)
        name = "".join(char if char.isprintable() else "?" for char in stint.name)[:64]
        # It states no time, since nothing was held before it began. So it is stopped if the credits end.
        request = Request(name, (), stint.folder, pool=cluster.name, gpus=gpus, nodes=nodes, requeue=False)
        payer = self._ledger.payer(person, team, None, time.time())
        grant = Grant(cluster.name, shape, stint.time, Fraction(stint.gpus), team, payer=payer)
        new = Run(self._live.new_id(), person.id, person.name, request, grant, stint.submitted_at, "", key=key)
        return replace(new, slurm_job=stint.job)

    def _apply(self, run: Run, stint: Stint) -> Run:
        if not run.attempts or stint.started_at > (run.attempts[-1].started_at or 0):
            if run.attempt:
                run = self._end(run, Outcome(Cause.LOST, stint.started_at, detail="Slurm has started it again."))
            run = self._begin(run, stint)
        if not run.attempt or run.attempt.started_at != stint.started_at:
            return run
        if run.grant.time != stint.time:
            run = self._live.update(replace(run, grant=replace(run.grant, time=stint.time)))
        return self._end(run, stint.outcome) if stint.outcome else run

    def _begin(self, run: Run, stint: Stint) -> Run:
        state, shares = self._pools[run.grant.pool], self._shares(run, stint)
        rate = rate_of(state.pool.prices, shares, state.inventory.nodes)
        attempt = Attempt(AttemptId(run.id, len(run.attempts) + 1), stint.started_at, shares, rate=rate, accepted=True)
        attempts = (*run.attempts, replace(attempt, started_at=stint.started_at))
        begun = replace(run, state=State.RUNNING, reason="", ended_at=None, cancelled_by=None, attempts=attempts)
        return self._live.update(begun) if run.attempts else self._live.add(begun)

    def _end(self, run: Run, outcome: Outcome) -> Run:
        attempt = run.attempts[-1]
        if attempt.stop and not attempt.stop.state.ended:  # Rota has no script to start it again with
            attempt = replace(attempt, stop=replace(attempt.stop, state=State.CANCELLED))
        if outcome.cause is Cause.LOST:
            outcome = replace(outcome, remark="It goes on under this id if Slurm starts it again.")
        return self._live.update(conclude(run, attempt, outcome))

    def _shares(self, run: Run, stint: Stint) -> tuple[Share, ...]:
        """Slurm's accounts do not say which GPUs, nor how many on which node."""
        nodes = {node.name: node for node in self._pools[run.grant.pool].inventory.nodes}
        attempts = (each.attempt for each in self._live if each.attempt and each.grant.pool == run.grant.pool)
        taken = {uuid for attempt in attempts for share in attempt.shares for uuid in share.slots}
        shares, shape, left = [], run.grant.shape, stint.gpus
        names = sorted(stint.nodes, key=lambda name: len(nodes[name].slots) if name in nodes else 0)
        for at, name in enumerate(names):
            slots = sorted(nodes[name].slots[::-1] if name in nodes else (), key=lambda slot: slot.uuid in taken)
            uuids = tuple(slot.uuid for slot in slots[: left // (len(names) - at)])
            left -= len(uuids)
            shares.append(Share(name, shape.millicpus, shape.memory, uuids, Fraction(len(uuids))))
        return tuple(sorted(shares, key=lambda share: stint.nodes.index(share.node)))
