"""Builds snapshots, and plays plans forward."""

from dataclasses import replace
from fractions import Fraction
from itertools import count

from rota.model.gpus import GpuRequest, Slot, SlotKind
from rota.model.limits import Scope
from rota.model.nodes import Node, Shape
from rota.model.pools import Backfill, Pool, QueueOrder
from rota.model.units import CORE, GIB
from rota.planner.plan import plan
from rota.planner.snapshot import Ask, Cap, Entry, FairShareInputs, Group, Holder, PoolSnapshot, Snapshot

A100, H100, SLICE = SlotKind("A100"), SlotKind("H100"), SlotKind.mig("A100", "1g.10gb")


def node(kinds=(A100,) * 4, name="a", cpus=16, memory=64):
    slots = tuple(Slot(f"{name}-{index}", kind, index) for index, kind in enumerate(kinds))
    return Node(name, cpus * CORE, memory * GIB, slots)


def ask(gpus=1, time=None, cpus=1, memory=1, nodes=1, user="ann", team=None, **more):
    request = GpuRequest.parse(str(gpus))
    gpueq = (SLICE.gpueq if request.accepts(SLICE) else Fraction(1)) * request.count * nodes
    shape = Shape(cpus * CORE, memory * GIB, request, nodes)
    scopes = (Scope("user", user), Scope("team", team)) if team else (Scope("user", user),)
    return Ask("local", shape, time, user, gpueq, scopes, team, **more)


class Scene:
    """One pool, with its running and waiting work."""

    def __init__(self, *nodes, order="fifo", backfill="conservative", depth=100, **fair_share):
        self.nodes = list(nodes or [node()])
        self.pool = Pool("local", QueueOrder(order), Backfill(backfill), depth)
        self.fair_share = FairShareInputs(**fair_share)
        self.now, self.holders, self.waiting, self.caps = 0, {}, {}, {}
        self._ids = count(1)

    def cap(self, name="ann", kind="user", **limits):
        scope = Scope(kind, name)
        self.caps[scope] = [Cap(scope, key, limit) for key, limit in limits.items()]
        return self

    def add(self, wanted, copies=1):
        run_id = next(self._ids)
        self.waiting[run_id] = wanted, Entry((run_id, 0), run_id, self.now, copies)
        return run_id

    def submit(self, *arguments, copies=1, **options):
        return self.add(ask(*arguments, **options), copies)

    def run(self, *arguments, **options):
        """Start a run, and let a second pass."""
        run_id = self.submit(*arguments, **options)
        assert run_id in self.step()
        self.now += 1
        return run_id

    def plan(self, **options):
        groups = {}
        for wanted, entry in self.waiting.values():
            groups.setdefault(wanted, []).append(entry)
        queue = [Group(*group) for group in groups.items()]
        pools = [PoolSnapshot(self.pool, self.nodes)]
        return plan(
            Snapshot(pools, list(self.holders.values()), queue, self.caps, self.fair_share), self.now, **options
        )

    def starts(self):
        return [start.run_id for start in self.plan().starts]

    def victims(self):
        return {preemption.run_id for preemption in self.plan().preemptions}

    def wait(self, run_id):
        planned = self.plan()
        return planned.waits.get(run_id) or dict(planned.rest)[self.waiting[run_id][0]]

    def step(self):
        """Carry out a plan, which is kept as `latest`, and say who started."""
        self.latest = self.plan()
        for run_id, wanted, shares in self.latest.starts:
            del self.waiting[run_id]
            self.holders[run_id] = Holder(run_id, wanted, shares, self.now, wanted.time and self.now + wanted.time)
        for run_id, _ in self.latest.preemptions:
            self.stop(run_id)
        return [start.run_id for start in self.latest.starts]

    def stop(self, run_id):
        self.holders[run_id] = replace(self.holders[run_id], leaving=True)

    def end(self, *run_ids):
        for run_id in run_ids:
            del self.holders[run_id]

    def advance(self, most=float("inf")):
        """To the next time limit, or by `most` seconds if that is sooner."""
        self.now = min([self.now + most, *(holder.until for holder in self.holders.values() if holder.until)])
        self.end(*[run_id for run_id, holder in self.holders.items() if holder.until == self.now])
