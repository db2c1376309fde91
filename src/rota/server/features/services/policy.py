"""Decides which replicas to start and which to retire, so that a service is scaled or updated without a gap."""

from collections.abc import Sequence
from typing import NamedTuple

LONGEST_BACK_OFF = 300


class ReplicaStatus(NamedTuple):
    """The state of a replica that is not being retired."""

    run: int
    current: bool  # it runs the service's current revision
    ready: bool = False
    blocked: bool = False  # it has waited a while for free capacity
    conflicts: bool = False  # it holds a volume or a port that its successor needs


class Moves(NamedTuple):
    """How many replicas to start, and the runs of those to retire."""

    start: int
    retire: list[int]


def next_moves(wanted: int, replicas: Sequence[ReplicaStatus]) -> Moves:
    """Return the next step towards `wanted` replicas of the current revision.

    An update uses one extra replica: a new one starts, and an old one is retired only when that is ready.
    """
    best_first = sorted(replicas, key=lambda each: (not each.ready, each.run))
    new, old = [each for each in best_first if each.current], [each for each in best_first if not each.current]
    new, surplus = new[:wanted], new[wanted:]
    kept = wanted - sum(each.ready for each in new)
    old, replaced = [each for each in old[:kept] if not each.blocked], old[kept:]
    replaced += [each for each in replicas if each.blocked and not each.current and each not in replaced]

    # A new replica cannot run beside an old one that conflicts with it, so each goes before its successor starts.
    if any(each.conflicts for each in old):
        missing = max(wanted - len(new) - len(old), 0)
        settled = not (missing or surplus or replaced) and all(each.ready for each in new)
        return Moves(missing, [old[-1].run] if settled else [each.run for each in surplus + replaced])

    # With no capacity for the extra replica, an old one goes first: never the last that serves, nor two at once.
    serving = sum(each.ready for each in new + old)
    if old and not (surplus or replaced) and any(each.blocked for each in new):
        if not old[-1].ready or serving >= max(wanted, 2):
            return Moves(0, [old[-1].run])
        return Moves(0, [])
    start = min(wanted - len(new), wanted + 1 - len(new) - len(old))
    return Moves(max(start, 0), [each.run for each in surplus + replaced])


def back_off(failures: int) -> float:
    """Return the seconds to wait after that many failures in a row. The first is retried at once."""
    return 0 if failures < 2 else min(2.0 ** min(failures - 2, 20), LONGEST_BACK_OFF)
