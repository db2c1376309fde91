"""Gives the planner what can change while a run waits: its price, its priority, its nodes and its caps."""

import math
from collections.abc import Iterable
from dataclasses import replace

from rota.model.limits import HELD_KEYS, Scope
from rota.model.nodes import Shape
from rota.model.pools import NodeChoice
from rota.planner.snapshot import Ask, Cap
from rota.server.core.hooks import Hooks
from rota.server.core.pool_state import ALL_MACHINES, PoolState
from rota.server.people.directory import Directory
from rota.server.pools.registry import Pools
from rota.server.quotas.credits import needed_to_start, next_month
from rota.server.quotas.ledger import Ledger
from rota.server.quotas.limits import Limits
from rota.server.quotas.pricing import Pricing
from rota.server.runs.submit.node_choice import barred_nodes
from rota.server.scheduler.queue import Claim


class SnapshotBuilder:
    def __init__(
        self, directory: Directory, limits: Limits, ledger: Ledger, pools: Pools, pricing: Pricing, hooks: Hooks
    ) -> None:
        self._hooks = hooks
        self._directory, self._limits, self._ledger = directory, limits, ledger
        self._pools, self._pricing = pools, pricing

    def next_change(self, now: float) -> float:
        """Return when limits or balances next change by the clock alone."""
        return min(self._limits.next_expiry(now) or math.inf, next_month(now))

    def asks_and_caps(self, claims: Iterable[Claim], now: float) -> tuple[dict[Claim, Ask], dict[Scope, list[Cap]]]:
        """Return each claim's ask as it is now, and the caps that the asks are under."""
        asks, rates = {}, dict[tuple[str, Shape], int]()
        barred: dict[tuple[str, NodeChoice], frozenset[str]] = {}
        for claim in claims:
            ask = claim.ask
            if (ask.pool, ask.shape) not in rates:
                rates[ask.pool, ask.shape] = self._pricing.highest_rate(ask.pool, ask.shape)
            needed, priority = needed_to_start(rates[ask.pool, ask.shape], claim.stated_time), self._priority(ask)
            if (ask.pool, claim.choice) not in barred:
                barred[ask.pool, claim.choice] = barred_nodes(claim.choice, self._pools[ask.pool].inventory.nodes)
            nodes = self._pools[ask.pool].inventory.nodes
            out_of_reach = (name for find in self._hooks.unreachable_nodes for name in find(ask.scopes, nodes))
            avoid = barred[ask.pool, claim.choice].union(out_of_reach)
            plain = not (needed or priority or avoid)
            ask = ask if plain else replace(ask, credits=needed, priority=priority, avoid=avoid)
            asks[claim] = _avoiding_closed_gpus(ask, self._pools[ask.pool])
        caps = self._held_caps({(claim.ask.user, claim.ask.team, claim.project) for claim in asks}, now)
        for payer in {payer for claim, ask in asks.items() if ask.credits for payer in claim.payers}:
            if (available := self._ledger.available(payer, now)) is not None:
                caps[payer.budget] = [Cap(payer.budget, "credits", available)]
        for pool in {ask.pool for ask in asks.values()}:
            if market := self._pools[pool].inventory.market:
                scope = Scope("pool", pool).budget
                caps[scope] = [*caps.get(scope, ()), Cap(scope, "machines", market.machines)]
        writers = {scope for ask in asks.values() for scope in ask.scopes if scope.kind == "writer"}
        return asks, caps | {scope: [Cap(scope, "runs", 1)] for scope in writers}

    def _priority(self, ask: Ask) -> int:
        team = self._directory.teams.get(ask.team) if ask.team else None
        return self._directory.person(ask.user, past=True).priority + (team.priority if team else 0)

    def _held_caps(self, owners: Iterable[tuple[str, str | None, str | None]], now: float) -> dict[Scope, list[Cap]]:
        rules, caps = self._limits.rules(now), dict[Scope, list[Cap]]()
        found = (
            Cap(limit.scope, key, limit.value)
            for user, team, project in owners
            for key in HELD_KEYS
            for limit in rules.on_run(self._directory.person(user, past=True), team, project, key)
            if limit.value is not None
        )
        for cap in dict.fromkeys(found):
            caps.setdefault(cap.scope, []).append(cap)
        return caps


def _avoiding_closed_gpus(ask: Ask, state: PoolState) -> Ask:
    """Return the ask less the nodes whose GPUs are closed to its owner alone."""
    if not (state.gpu_faults and ask.shape.gpus.count and (closed := state.closed_gpus(ask.user))):
        return ask
    names = (node.name for node in state.inventory.nodes if node.name in closed or ALL_MACHINES in closed)
    return replace(ask, avoid=ask.avoid.union(names), gpu_fault=next(iter(closed.values())))
