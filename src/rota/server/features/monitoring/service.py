"""Computes the server's metrics for Prometheus."""

import time
from collections import Counter
from collections.abc import Iterator
from typing import Literal, NamedTuple

from rota.model.credits import CREDIT
from rota.model.runs import Run
from rota.model.units import CORE
from rota.server.core.live import LiveRuns
from rota.server.core.pool_state import PoolState
from rota.server.core.store.journal import Journal
from rota.server.pools.registry import Pools
from rota.server.quotas.ledger import Ledger
from rota.server.scheduler.queue import Queue

Samples = dict[tuple[str, ...], float]


class Measure(NamedTuple):
    """One Prometheus metric, with a sample for each combination of its labels."""

    name: str
    meaning: str
    labels: tuple[str, ...]
    samples: Samples
    kind: Literal["gauge", "counter"] = "gauge"


class Gauges:
    """The source of every metric. Counts are updated as runs change, so a long queue does not slow a scrape."""

    def __init__(self, live: LiveRuns, queue: Queue, pools: Pools, ledger: Ledger, journal: Journal) -> None:
        self._live, self._queue, self._pools, self._ledger, self._journal = live, queue, pools, ledger, journal
        self._runs: Counter[tuple[str, ...]] = Counter()
        self._ended: Counter[tuple[str, ...]] = Counter()
        self._starts: Counter[tuple[str, ...]] = Counter()
        self._waited: Samples = {}
        live.observe(self._on_change)

    def anonymous(self) -> Iterator[Measure]:
        """Yield the metrics that name no run, person or team."""
        pools, pool = list(self._pools), ("pool",)
        yield Measure("database_up", "Whether the database takes writes.", (), {(): not self._journal.error})
        yield Measure("pool_up", "Whether its engine answers.", pool, {(s.pool.name,): not s.error for s in pools})
        yield Measure("runs", "Live runs.", ("pool", "kind", "state"), dict(self._runs))
        yield Measure("runs_ended", "Runs that have ended.", ("pool", "state"), dict(self._ended), "counter")
        yield Measure("runs_started", "Runs that have started.", pool, dict(self._starts), "counter")
        yield Measure("wait_seconds", "What those waited, added up.", pool, dict(self._waited), "counter")
        yield from self._capacity(pools)
        yield from self._readings(pools)

    def named(self) -> Iterator[Measure]:
        """Yield the metrics that say which run and user holds which GPUs."""
        holders = [(holder, self._live[run_id]) for run_id, holder in self._queue.holders.items()]
        held: Samples = {
            (str(run.id), run.request.name, run.user, run.grant.team or "", run.grant.pool): float(holder.ask.gpueq)
            for holder, run in holders
        }
        yield Measure("run_gpueq", "What a run holds.", ("run", "name", "user", "team", "pool"), held)
        slots: Samples = {
            (slot, str(run.id), run.user): 1.0 for each, run in holders for share in each.shares for slot in share.slots
        }
        yield Measure("slot_holder", "Who holds a slot.", ("slot", "run", "user"), slots)

    def money(self) -> Iterator[Measure]:
        """Yield each payer's spent and available credits."""
        now = time.time()
        balances = {tuple(scope): self._ledger.balance(scope, now) for scope in self._ledger.scopes()}
        spent = {scope: each.spent / CREDIT for scope, each in balances.items()}
        left = {scope: each.available / CREDIT for scope, each in balances.items() if each.available is not None}
        yield Measure("credits_spent", "Credits spent this month.", ("kind", "name"), spent)
        yield Measure("credits_available", "Credits neither spent nor held.", ("kind", "name"), left)

    def _capacity(self, pools: list[PoolState]) -> Iterator[Measure]:
        shares = [(each.ask.pool, share) for each in self._queue.holders.values() for share in each.shares]
        shares += [(state.pool.name, share) for state in pools for share in state.inventory.foreign]
        held = {(pool, slot) for pool, share in shares for slot in share.slots}
        nodes: Counter[tuple[str, ...]] = Counter()
        slots: Counter[tuple[str, ...]] = Counter()
        cpus: Samples = {}
        memory: Samples = {}
        for state in pools:
            name = state.pool.name
            for node in state.inventory.nodes:
                closed = bool(node.trouble or node.name in state.pool.drained)
                nodes[name, "closed" if closed else "up"] += 1
                for slot in node.slots:
                    use = "held" if (name, slot.uuid) in held else "closed" if closed or slot.trouble else "free"
                    slots.update({(name, str(slot.kind), each): each == use for each in ("held", "free", "closed")})
            for use, parts in (("all", state.inventory.nodes), ("held", [each for at, each in shares if at == name])):
                cpus[name, use] = sum(part.millicpus for part in parts) / CORE
                memory[name, use] = sum(part.memory for part in parts)
        yield Measure("nodes", "Nodes.", ("pool", "state"), dict(nodes))
        yield Measure("slots", "GPUs and MIG instances.", ("pool", "model", "state"), dict(slots))
        yield Measure("cpus", "CPU cores.", ("pool", "use"), cpus)
        yield Measure("memory_bytes", "Main memory.", ("pool", "use"), memory)

    def _readings(self, pools: list[PoolState]) -> Iterator[Measure]:
        """Yield the GPUs' readings. A slot with no reading has no sample, rather than zero, since it may be busy."""
        read = {
            (state.pool.name, node.name, slot.uuid): reading
            for state in pools
            for node in state.inventory.nodes
            for slot in node.slots
            if (reading := state.inventory.readings.get(slot.uuid))
        }
        busy: Samples = {key: each.utilization / 100 for key, each in read.items() if each.utilization is not None}
        used: Samples = {key: each.memory_used for key, each in read.items() if each.memory_used is not None}
        yield Measure("slot_utilization_ratio", "How busy a slot is.", ("pool", "node", "slot"), busy)
        yield Measure("slot_memory_used_bytes", "GPU memory in use.", ("pool", "node", "slot"), used)

    def _on_change(self, before: Run | None, run: Run) -> None:
        for version, change in ((before, -1), (run, 1)):
            if version and not version.state.ended:
                self._runs[version.grant.pool, version.request.kind, version.state] += change
        if run.progress or not before:
            return
        pool = (run.grant.pool,)
        if run.started_at and not before.started_at and not run.restarts:
            self._starts[pool] += 1
            self._waited[pool] = self._waited.get(pool, 0) + max(run.started_at - run.submitted_at, 0)
        if run.state.ended and not before.state.ended:
            self._ended[run.grant.pool, run.state] += 1
