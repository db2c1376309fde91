"""The order in which waiting runs get their turn, and when those that wait behind one cap should start.

A plan examines only the first run of a group that cannot start. This looks further, and only when someone asks.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from heapq import heapify, heappop, heappush
from typing import NamedTuple

from rota.planner.order import MergedQueue, ranking_for
from rota.planner.snapshot import Ask, Cap, Holder, Plan, Snapshot

LOOKED_AT = 100  # how many runs are looked at in each line


class Turn(NamedTuple):
    """A waiting run's place in its pool's order. An array has one for each task that it has yet to make."""

    number: int
    run_id: int
    ask: Ask


def lines(snapshot: Snapshot, plan: Plan, now: float) -> Mapping[Cap | str, Sequence[Turn]]:
    """Return the first waiting runs in order, by the cap that holds them back, or else by their pool's name."""
    caps = {ask: wait.cap for ask, wait in plan.rest}
    started = Counter(start.run_id for start in plan.starts)
    found = defaultdict[Cap | str, list[Turn]](list)
    for pool_snapshot in snapshot.pools:
        groups = [group for group in snapshot.queue if group.ask.pool == pool_snapshot.pool.name]
        ranking = ranking_for(pool_snapshot, snapshot, now)
        queue = MergedQueue(groups, ranking)
        for number, (ask, entry) in enumerate(queue):
            ranking.served(ask)
            if started[entry.run_id]:
                started[entry.run_id] -= 1
            elif len(line := found[caps.get(ask) or ask.pool]) < LOOKED_AT:
                line.append(Turn(number, entry.run_id, ask))
            else:
                queue.skip_group()
    return found


def starts_under(cap: Cap, line: Sequence[Turn], holders: Sequence[Holder], now: float) -> dict[int, float]:
    """Return when each run of a line should fit under its cap, if every run takes its whole time.

    A run that waits for one with no time limit is left out.
    """
    free = cap.limit - sum(holder.ask.load(cap.key) for holder in holders)
    ends = [(max(holder.until, now), holder.ask.load(cap.key)) for holder in holders if holder.until]
    heapify(ends)
    waiting, starts = [(turn, turn.ask.load(cap.key)) for turn in line], dict[int, float]()
    least = min((load for _, load in waiting), default=0)
    while waiting and ends:
        time, freed = heappop(ends)
        free += freed
        at = 0
        while at < len(waiting) and free >= least:
            turn, load = waiting[at]
            if load > free:
                at += 1
                continue
            del waiting[at]
            free -= load
            starts.setdefault(turn.run_id, time)
            if turn.ask.time:
                heappush(ends, (time + turn.ask.time, load))
    return starts
