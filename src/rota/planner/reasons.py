"""Explains in sentences why each run waits. A reason is worded only when someone asks, and only once."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

from rota.model.limits import KEYS, TOTAL
from rota.model.nodes import Node, Shape, Share
from rota.model.pools import Backfill
from rota.model.states import Awaited
from rota.model.words import counted, format_cpus, format_credits, format_moment, format_number, format_size, listed
from rota.planner.line import Turn, lines, starts_under
from rota.planner.snapshot import Ask, Cap, Holder, Obstacle, Plan, PoolSnapshot, Snapshot, Wait


class Forecast(NamedTuple):
    """Why a run waits, and when it should start."""

    reason: str
    start: float | None = None
    awaited: Awaited | None = None
    limit: str | None = None  # the key of the limit that it waits for


class Forecasts:
    """The forecasts that follow from one plan."""

    def __init__(self, snapshot: Snapshot, plan: Plan, now: float) -> None:
        self._snapshot, self._plan, self._now = snapshot, plan, now
        self._pools = {pool_snapshot.pool.name: pool_snapshot for pool_snapshot in snapshot.pools}
        self._described: dict[tuple[Ask, Wait], Forecast] = {}

    def of(self, run_id: int, ask: Ask) -> Forecast | None:
        """Return a run's forecast, or None if this plan did not see it waiting."""
        wait = self._plan.waits.get(run_id) or self._rest.get(ask)
        if wait is None:
            return None
        if (forecast := self._described.get((ask, wait))) is None:
            awaited = _awaited(wait)
            limit = _limit_name(wait.cap) if wait.cap and awaited is Awaited.LIMIT else None
            forecast = self._described[ask, wait] = self._describe(ask, wait)._replace(awaited=awaited, limit=limit)
        if wait.cap and (start := self._capped_starts.get(run_id)):
            return forecast._replace(
                reason=f"{forecast.reason} Its turn should come at about {format_moment(start)}.", start=start
            )
        return forecast

    def singles_out(self, run_id: int) -> bool:
        """Return whether the run has a forecast of its own. Any other shares one with the rest of its group."""
        return run_id in self._plan.waits or run_id in self._capped_starts

    @cached_property
    def turns(self) -> dict[int, int]:
        """The places of the first waiting runs in their pools' order, by run id."""
        return {turn.run_id: turn.number for line in self._lines.values() for turn in reversed(line)}

    @cached_property
    def _lines(self) -> Mapping[Cap | str, Sequence[Turn]]:
        return lines(self._snapshot, self._plan, self._now)

    @cached_property
    def _capped_starts(self) -> dict[int, float]:
        """When the runs behind each cap should start. The end of a run frees no credits, so those have no time."""
        caps = {wait.cap for _, wait in self._plan.rest if wait.cap and wait.cap.key != "credits"}
        starts: dict[int, float] = {}
        for cap in caps:
            starts |= starts_under(cap, self._lines.get(cap, ()), self._under(cap), self._now)
        return starts

    def _under(self, cap: Cap) -> list[Holder]:
        return [holder for holder in self._holders if cap.scope in holder.ask.scopes and holder.ask.load(cap.key)]

    @cached_property
    def _rest(self) -> dict[Ask, Wait]:
        return dict(self._plan.rest)

    @cached_property
    def _holders(self) -> list[Holder]:
        now = self._now
        started = [Holder(id_, ask, shares, now, ask.time and now + ask.time) for id_, ask, shares in self._plan.starts]
        return [*self._snapshot.holders, *started]

    @cached_property
    def _holdings(self) -> dict[tuple[str, str], list[tuple[int, Share]]]:
        found = defaultdict(list)
        for holder in self._holders:
            for share in holder.shares:
                found[holder.ask.pool, share.node].append((holder.run_id, share))
        return found

    def _describe(self, ask: Ask, wait: Wait) -> Forecast:
        pool_snapshot = self._pools[ask.pool]
        if wait.cap:
            return self._capped(ask, wait.cap)
        if wait.obstacle is Obstacle.UNUSABLE:
            return Forecast(_unusable(pool_snapshot, ask))
        if wait.obstacle is Obstacle.PREEMPTING:
            return Forecast("Waiting for preemptible work to save its state and leave.", wait.start)
        is_busy = wait.obstacle is Obstacle.BUSY
        why = self._busy(pool_snapshot, ask.shape) if is_busy else _promised(pool_snapshot, ask, wait)
        return Forecast(f"{why} {self._when(pool_snapshot, ask, wait)}", wait.start)

    def _busy(self, pool_snapshot: PoolSnapshot, shape: Shape) -> str:
        nodes = [node for node in pool_snapshot.nodes if node.could_hold(shape) and not node.trouble]
        shortages = [self._shortage(pool_snapshot, node, shape) for node in nodes]
        if len(nodes) == 1:
            why = f"Waiting for {shortages[0]}."
        else:
            why = f"Waiting for {shape}: {shortages.count(None)} of {len(nodes)} suitable nodes have that free."
        return " ".join([why, *_gpu_notes(pool_snapshot.nodes, shape)])

    def _shortage(self, pool_snapshot: PoolSnapshot, node: Node, shape: Shape) -> str | None:
        """Say what a node is short of and which runs hold it. Return None if it has enough."""
        holdings = self._holdings.get((pool_snapshot.pool.name, node.name), [])
        wanted = {slot.uuid for slot in node.slots_for(shape.gpus) if not slot.trouble}
        free = wanted.difference(*(share.slots for _, share in holdings))
        if len(free) < shape.gpus.count:
            holders = [run_id for run_id, share in holdings if wanted.intersection(share.slots)]
            return f"{shape.gpus}: {len(free)} of {len(wanted)} free, the rest held by {name_runs(holders)}"
        held_by = f"the rest held by {name_runs(run_id for run_id, _ in holdings)}"
        millicpus = max(node.millicpus - sum(share.millicpus for _, share in holdings), 0)
        if millicpus < shape.millicpus:
            return f"{format_cpus(shape.millicpus)}: {format_cpus(millicpus)} free, {held_by}"
        memory = max(node.memory - sum(share.memory for _, share in holdings), 0)
        if memory < shape.memory:
            return f"{format_size(shape.memory)} of memory: {format_size(memory)} free, {held_by}"
        return None

    def _when(self, pool_snapshot: PoolSnapshot, ask: Ask, wait: Wait) -> str:
        if wait.start is not None:
            queued = wait.obstacle is Obstacle.BUSY and wait is not next(iter(self._plan.waits.values()), wait)
            caveat = ", allowing for runs that are ahead" if queued else ""
            return f"It should start by {format_moment(wait.start)}{caveat}."
        if ask.preemptible and not wait.planned:
            return "There is no estimate, because preemptible work takes only what nobody else wants."
        if wait.planned:
            return "There is no estimate, because work ahead of it has no time limit."
        if pool_snapshot.pool.backfill is Backfill.EASY:
            return "There is no estimate, because easy backfill plans only the first run in line."
        ahead = f"the first {counted(pool_snapshot.pool.depth, 'run')} in line"
        return f"There is no estimate yet, because it is behind its owner's other runs, or behind {ahead}."

    def _capped(self, ask: Ask, cap: Cap) -> Forecast:
        scope = cap.scope
        if scope.kind == "array":
            return Forecast(f"Its array may run {counted(cap.limit, 'task')} at once. The next starts when one ends.")
        if cap.key == "credits":
            return Forecast(self._short_of_credits(ask, cap))
        holders = self._under(cap)
        if cap.key == "machines":
            why = f"Pool {ask.pool} may have {counted(cap.limit, 'machine')} at once, and this waits for its turn."
            return Forecast(why)
        if scope.kind == "writer":
            why = f"Volume {scope.name} has one writer at a time, and that is {name_runs(it.run_id for it in holders)}."
            return Forecast(f"{why} This starts after that, or at once with :ro.")
        limit = f"{KEYS[cap.key].say(Fraction(cap.limit))} ({_limit_name(cap)})"
        if ask.load(cap.key) > cap.limit:
            return Forecast(f"It needs more than the limit that {scope} now has, {limit}. An admin can raise that.")
        held = sum(holder.ask.load(cap.key) for holder in holders)
        amount = format_number(held) if cap.key in ("gpueq", "runs") else KEYS[cap.key].say(Fraction(held))
        why = f"The limit of {scope} is {limit}, with {amount} in use by {name_runs(each.run_id for each in holders)}."
        return Forecast(f"{why} This starts when enough of that is free.")

    def _short_of_credits(self, ask: Ask, cap: Cap) -> str:
        left = cap.limit - sum(start.ask.credits for start in self._plan.starts if cap.scope in start.ask.scopes)
        return (
            f"It needs {format_credits(ask.credits)} to start, and {cap.scope.name} has {format_credits(int(left))} "
            "available. It waits for other runs' holds to end, a new month, or a grant."
        )


def _awaited(wait: Wait) -> Awaited:
    if not (cap := wait.cap):
        return {Obstacle.PROMISED: Awaited.TURN, Obstacle.UNUSABLE: Awaited.NODES}.get(wait.obstacle, Awaited.ROOM)
    if cap.scope.kind == "writer" or cap.key == "machines":
        return Awaited.ROOM
    if cap.scope.kind == "array":
        return Awaited.ARRAY
    return Awaited.CREDITS if cap.key == "credits" else Awaited.LIMIT


def _limit_name(cap: Cap) -> str:
    """Return the cap's key as an admin set it, with `total.` where it caps a group."""
    return cap.key if cap.scope.kind in ("user", "member") else TOTAL + cap.key


def _promised(pool_snapshot: PoolSnapshot, ask: Ask, wait: Wait) -> str:
    if pool_snapshot.pool.backfill is Backfill.NONE:
        return f"Run {wait.behind} is ahead of it, and pool {pool_snapshot.pool.name} does not backfill."
    hint = "A shorter --time" if ask.time else "A --time"
    return f"There is room now, but it would delay run {wait.behind}, which is ahead. {hint} may let it go first."


def _unusable(pool_snapshot: PoolSnapshot, ask: Ask) -> str:
    shape = ask.shape
    if pool_snapshot.error:
        return f"Pool {pool_snapshot.pool.name} is unreachable: {pool_snapshot.error}"
    if pool_snapshot.gpu_error:
        return (
            f"The GPU driver on the machines of pool {pool_snapshot.pool.name} is failing: {pool_snapshot.gpu_error}."
        )
    closed = [f"Node {node.name} is closed: {node.trouble}." for node in pool_snapshot.nodes if node.trouble]
    if ask.gpu_fault:
        closed.insert(0, f"It waits to try again where its owner could use no GPU: {ask.gpu_fault}.")
    elif ask.avoid:
        attached = any(scope.kind in ("writer", "reader") for scope in ask.scopes)
        bars = "Labels, taints or its volume's place" if attached else "Labels or taints"
        closed.insert(0, f"{bars} keep it off {listed(sorted(ask.avoid), 3)}.")
    shared = [node for node in pool_snapshot.nodes if node.taken and not node.could_hold(shape)]
    closed += (f"Other tenants hold {node.taken} on {node.name}." for node in shared)
    causes = closed[:3] + _gpu_notes(pool_snapshot.nodes, shape) or ["Its nodes have changed: see `rota nodes`."]
    return " ".join([f"Pool {pool_snapshot.pool.name} cannot give {shape} at present.", *causes])


def _gpu_notes(nodes: Iterable[Node], shape: Shape) -> list[str]:
    """Return up to three sentences about failing drivers and skipped GPUs that matter to this shape."""
    if not shape.gpus.count:
        return []
    notes = []
    for node in nodes:
        if node.gpu_error:
            notes.append(f"The GPU driver on {node.name} is failing: {node.gpu_error}.")
        else:
            unusable = (slot for slot in node.slots_for(shape.gpus) if slot.trouble)
            notes += (f"GPU {slot.index} on {node.name} is skipped: {slot.trouble}." for slot in unusable)
    return notes[:3]


def name_runs(run_ids: Iterable[int]) -> str:
    ids = sorted(set(run_ids))
    return f"run {ids[0]}" if len(ids) == 1 else f"runs {listed(ids)}"
