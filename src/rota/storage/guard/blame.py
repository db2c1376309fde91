"""Decides which attempts are responsible for a filesystem's filling."""

from collections import defaultdict
from collections.abc import Mapping

from rota.storage.guard.attempts import Attempt
from rota.storage.guard.growth import Growth


def responsible(growth: Mapping[Attempt, Growth], too_much: float) -> list[Attempt]:
    """Return the large writers of each person who has taken `too_much` and is one of those who are taking most now.

    A person's attempts are added up, so that many small tasks count as one flood. Nobody is picked for a small write
    that happens to cross the floor, nor for files that were there before the latest fall.
    """
    overall, recent, largest = (defaultdict[int, float](float) for _ in range(3))
    for attempt, each in growth.items():
        overall[attempt.uid] += each.overall
        recent[attempt.uid] += each.recent
        largest[attempt.uid] = max(largest[attempt.uid], each.overall)
    fastest = max(recent.values(), default=0)
    people = {uid for uid in overall if overall[uid] >= too_much and recent[uid] >= max(fastest / 2, too_much / 64)}
    return [it for it, each in growth.items() if it.uid in people and each.overall >= largest[it.uid] / 8]
