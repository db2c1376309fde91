"""Replays a trace's jobs through the planner, and measures how well they were served.

The planner runs after every arrival and every end. The machine is one node, so jobs never wait because free GPUs are
scattered. A job's true run time only schedules its end: the planner learns it afterwards, from the history, as it does
on a server.
"""

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from heapq import heappop, heappush
from statistics import fmean
from typing import NamedTuple

from rota.model.gpus import GpuRequest, Slot, SlotKind
from rota.model.nodes import Node, Shape
from rota.model.pools import Pool, QueueOrder
from rota.model.units import CORE
from rota.planner.history import History
from rota.planner.plan import plan
from rota.planner.snapshot import Ask, Entry, FairShareInputs, Group, Holder, PoolSnapshot, Snapshot
from rota.simulator.scenarios import Scenario
from rota.simulator.traces.rows import Job

_POOL = "simulated"
_UNLIMITED_MILLICPUS = 1 << 60
_SHORTEST = 10  # seconds; the usual bound, which keeps very short jobs from swamping the mean


class Served(NamedTuple):
    """A job, with the times at which the replay started and ended it."""

    job: Job
    start: float
    end: float


class Entitlements(NamedTuple):
    """The weights and priorities that fair share goes by. A weight that is not given is 1, and a priority 0."""

    team_weights: Mapping[str, float] = {}
    user_weights: Mapping[str, float] = {}
    team_priorities: Mapping[str, int] = {}
    user_priorities: Mapping[str, int] = {}

    def priority(self, job: Job) -> int:
        return self.user_priorities.get(job.user, 0) + self.team_priorities.get(job.team or "", 0)


_EQUAL = Entitlements()


def replay(jobs: Sequence[Job], scenario: Scenario, entitlements: Entitlements = _EQUAL) -> Iterator[Served]:
    """Yield each job as it starts. The jobs must be in arrival order, and each must fit the empty machine."""
    machine = _Machine(jobs, scenario, entitlements)
    for number, job in enumerate(jobs):
        yield from machine.run_until(job.submitted)
        yield from machine.arrive(number)
    yield from machine.run_until(math.inf)


class _Machine:
    def __init__(self, jobs: Sequence[Job], scenario: Scenario, entitlements: Entitlements) -> None:
        kind = SlotKind("GPU")
        slots = tuple(Slot(str(index), kind, index) for index in range(scenario.gpus))
        node = Node(_POOL, scenario.cpus * CORE if scenario.cpus else _UNLIMITED_MILLICPUS, 0, slots)
        self._pools = [PoolSnapshot(Pool(_POOL, scenario.order, scenario.backfill), [node])]
        self._jobs, self._entitlements = jobs, entitlements
        self._history = None if scenario.order is QueueOrder.FIFO else History()
        self._no_history = FairShareInputs()
        self._queue: dict[object, tuple[Group, list[Entry]]] = {}
        self._holders: dict[int, Holder] = {}
        self._ends: list[tuple[float, int]] = []
        self._free_millicpus, self._free_gpus = node.millicpus, scenario.gpus

    def arrive(self, number: int) -> list[Served]:
        job = self._jobs[number]
        if (key := self._group_key(job)) not in self._queue:
            entries: list[Entry] = []
            self._queue[key] = Group(_ask(job, self._entitlements.priority(job)), entries), entries
        self._queue[key][1].append(Entry((number, 0), number, job.submitted))
        return self._plan(job.submitted)

    def run_until(self, time: float) -> Iterator[Served]:
        while self._ends and self._ends[0][0] <= time:
            now, number = heappop(self._ends)
            holder = self._holders.pop(number)
            self._free_millicpus += holder.ask.shape.millicpus
            self._free_gpus += holder.ask.shape.gpus.count
            if self._history:
                self._history.record(holder.ask, holder.since, now)
            yield from self._plan(now)

    def _plan(self, now: float) -> list[Served]:
        groups = [group for group, _ in self._queue.values()]
        if not any(self._is_free(ask.shape) for ask, _ in groups):
            return []  # a pass could start nothing
        weights = self._entitlements.team_weights, self._entitlements.user_weights
        fair_share = self._history.fair_share_inputs(now, *weights) if self._history else self._no_history
        snapshot = Snapshot(self._pools, list(self._holders.values()), groups, {}, fair_share)
        served = []
        for number, ask, shares in plan(snapshot, now, starts_only=True).starts:
            job = self._jobs[number]
            end = now + min(job.duration, job.limit or math.inf)
            self._leave_queue(number)
            self._free_millicpus -= ask.shape.millicpus
            self._free_gpus -= ask.shape.gpus.count
            self._holders[number] = Holder(number, ask, shares, now, ask.time and now + ask.time)
            heappush(self._ends, (end, number))
            served.append(Served(job, now, end))
        return served

    def _leave_queue(self, number: int) -> None:
        _, entries = self._queue[key := self._group_key(self._jobs[number])]
        del entries[bisect_left(entries, number, key=lambda entry: entry.run_id)]
        if not entries:
            del self._queue[key]

    def _is_free(self, shape: Shape) -> bool:
        return shape.millicpus <= self._free_millicpus and shape.gpus.count <= self._free_gpus

    def _group_key(self, job: Job) -> object:
        """Return the key that equal jobs share. Under FIFO, which keeps no history, their owners do not matter."""
        return job.cpus, job.gpus, job.limit, (job.user, job.team) if self._history else None


def _ask(job: Job, priority: int) -> Ask:
    shape = Shape(round(job.cpus * CORE), 0, GpuRequest(job.gpus))
    return Ask(_POOL, shape, job.limit, job.user, Fraction(job.gpus), team=job.team, priority=priority)


class Figures(NamedTuple):
    """The summary statistics of one replay."""

    jobs: int
    mean_bounded_slowdown: float
    mean_wait_seconds: float
    max_wait_seconds: float
    utilization: float  # of the GPUs if any job uses one, else of the CPUs; from the first submit to the last end


def measure(replayed: Iterable[Served], scenario: Scenario) -> Figures:
    served = list(replayed)
    waits = [start - job.submitted for job, start, _ in served]
    slowdowns = (max(1, (end - job.submitted) / max(end - start, _SHORTEST)) for job, start, end in served)
    span = max(end for _, _, end in served) - min(job.submitted for job, _, _ in served)
    if any(job.gpus for job, _, _ in served):
        used, size = sum(job.gpus * (end - start) for job, start, end in served), scenario.gpus
    else:
        used, size = sum(job.cpus * (end - start) for job, start, end in served), scenario.cpus or 0
    return Figures(len(served), fmean(slowdowns), fmean(waits), max(waits), used / (size * span) if size * span else 0)
