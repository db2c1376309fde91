"""Gives the GPUs of the server's machine one owner, when that machine is also a node of another pool.

Slurm and Kubernetes start other people's work without asking Rota, so they come first: a Slurm pool, then a Kubernetes
pool, and last the local pool. Two pools of one cluster need nothing, since that cluster gives each GPU out once.

    a pool that is not the owner   starts no GPU run on the machine, and its runs that have begun go on
    the owner                      starts none there until those have ended

Another pool counts its GPUs and does not name them, so a machine's GPUs change hands together.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from enum import IntEnum
from typing import NamedTuple

from rota.engines.protocol import Launch, Postponed
from rota.model.errors import Refused
from rota.model.gpus import Slot
from rota.model.nodes import Node
from rota.model.pools import DEFAULT_POOL
from rota.model.runs import Run
from rota.planner.reasons import name_runs
from rota.server.core.hooks import Candidate, Hooks
from rota.server.core.pool_state import PoolState
from rota.server.pools.registry import Pools
from rota.server.scheduler.queue import Queue


class _Rank(IntEnum):
    LOCAL = 0
    PLANNED = 1  # Rota places its work, among other tenants
    SELF_PLACING = 2


class _Claim(NamedTuple):
    """A pool that has the server's machine as a node. `slots` is None while the pool has not said what it has."""

    rank: _Rank
    pool: str
    node: str | None  # None where it is the only one, or has no name yet
    slots: Sequence[Slot] | None


class GpuOwnership:
    def __init__(self, pools: Pools, queue: Queue, hooks: Hooks, changed: Callable[[], None]) -> None:
        self._pools, self._queue, self._hooks, self._changed = pools, queue, hooks, changed
        self.waiting_for: list[int] = []  # the runs of other pools that still hold the owner's GPUs
        self._contested = False

    def update(self) -> None:
        """Decide the owner, and withhold the machine's GPUs from each pool that may not use them now."""
        for state in list(self._pools):
            self._remember_node(state)
        claims = list(self._claims())
        owner = max(claims, key=lambda claim: claim.rank, default=None)
        ceding = [claim for claim in claims if owner and claim.rank < owner.rank]
        withheld: dict[str, dict[str, str]] = {}
        waiting_for: list[int] = []
        if owner and ceding:
            for claim in ceding:
                kept = _kept(claim, owner)
                ceded = (slot.uuid for slot in claim.slots or () if slot.uuid not in kept)
                withheld[claim.pool] = dict.fromkeys(ceded, f"it belongs to pool {owner.pool}")
                waiting_for += self._holders(claim.pool, claim.node, but=kept)
            why = f"its machine's GPUs are not free until {name_runs(waiting_for)} of another pool has ended"
            for claim in claims if waiting_for else ():
                withheld.setdefault(claim.pool, {slot.uuid: why for slot in claim.slots or ()})
        changed, self.waiting_for, self._contested = waiting_for != self.waiting_for, waiting_for, bool(ceding)
        for state in self._pools:
            changed |= state.withheld != withheld.get(state.pool.name, {})
            state.withheld = withheld.get(state.pool.name, {})
            state.ceded_to = owner.pool if owner and any(each.pool == state.pool.name for each in ceding) else None
        if changed:
            self._changed()

    def on_run_changed(self, before: Run | None, run: Run) -> None:
        if self._contested and before and before.attempt and not run.attempt:
            self.update()

    def validate_grant(self, candidate: Candidate) -> None:
        """Refuse a GPU run in a pool whose GPUs all belong to another."""
        state = candidate.pool
        if candidate.request.gpus.count and state.ceded_to and not any(node.slots for node in state.nodes_for(None)):
            raise Refused(
                f"The GPUs of pool {state.pool.name} belong to pool {state.ceded_to} while their machine is in it.\n"
                f"Add --pool {state.ceded_to}."
            )

    def extend_launch(self, run: Run, launch: Launch) -> Launch:
        """Keep an engine that places work from putting a GPU run on the machine before it is free."""
        state, shape = self._pools[run.grant.pool], launch.grant.shape
        if not (state.withheld and shape.gpus.count and state.engine.abilities.places_work):
            return launch
        able = [node for node in state.nodes_for(run.request.pool) if node.could_hold(shape)]
        if sum(node.name != state.pool.server_node for node in able) < shape.nodes:
            raise Postponed(f"it needs node {state.pool.server_node}, whose GPUs another pool still uses")
        avoid = (*launch.request.avoid_nodes, state.pool.server_node or "")
        return replace(launch, request=replace(launch.request, avoid_nodes=avoid))

    def _remember_node(self, state: PoolState) -> None:
        """Record which of a pool's nodes is this machine, so that it is known while the pool or the node is down."""
        if state.error or state.pool.name == DEFAULT_POOL:
            return
        before = state.pool.server_node
        # A Kubernetes node lists no GPUs while its device plug-in starts, but Slurm's are always those of its settings.
        stays = not state.engine.abilities.places_work
        found = (
            node.name
            for node in state.inventory.nodes
            if ((node.is_server or node.name == before) and _gpus(node)) or (node.name == before and stays)
        )
        name = next(found, before if before and self._holders(state.pool.name, before) else None)
        if name != before:
            state.pool = replace(state.pool, server_node=name)
            self._pools.put(state)

    def _claims(self) -> Iterator[_Claim]:
        for state in self._pools:
            nodes = {node.name: node for node in state.inventory.nodes}
            if state.pool.name == DEFAULT_POOL:
                yield _Claim(_Rank.LOCAL, DEFAULT_POOL, None, [slot for node in nodes.values() for slot in node.slots])
            elif name := state.pool.server_node:
                rank = _Rank.SELF_PLACING if state.engine.abilities.places_work else _Rank.PLANNED
                yield _Claim(rank, state.pool.name, name, _gpus(nodes[name]) if name in nodes else None)
        for claims in self._hooks.claims_server_gpus:
            yield from (_Claim(_Rank.SELF_PLACING, pool, None, None) for pool in claims())

    def _holders(self, pool: str, node: str | None, but: frozenset[str] = frozenset()) -> list[int]:
        """Return the runs of a pool that hold a slot of the node, other than those in `but`."""
        holders = (holder for holder in self._queue.holders.values() if holder.ask.pool == pool)
        return [
            holder.run_id
            for holder in holders
            if any(node in (None, share.node) and not but.issuperset(share.slots) for share in holder.shares)
        ]


def _gpus(node: Node) -> list[Slot]:
    return [slot for slot in node.slots if "/" not in slot.kind.model]


def _kept(claim: _Claim, owner: _Claim) -> frozenset[str]:
    """Return the slots that a pool keeps: its MIG instances, if the owner is known to have only the whole cards."""
    split = frozenset(slot.uuid for slot in claim.slots or () if slot.kind.profile)
    if not owner.slots or any(slot.kind.profile for slot in owner.slots):
        return frozenset()
    return split if len(owner.slots) <= len(claim.slots or ()) - len(split) else frozenset()
