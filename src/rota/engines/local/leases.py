"""Hands out what the planner only counts: the very cores, and a port for each job's rendezvous."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain

from rota.engines.protocol import Unreachable
from rota.supervisor.rendezvous import free_port


@dataclass(frozen=True)
class Lease:
    cores: list[int]
    port: int
    slots: list[str]
    cpu_ids: list[int] = field(default_factory=list)  # which of the node's counted CPUs it holds, numbered from 0


def lease(cores: Sequence[int], count: int, slots: Sequence[str], others: Collection[Lease], cpus: int = 0) -> Lease:
    """Choose the least used cores: a run has them to itself unless fractions of cores have been given out.

    `cpus` is how many the node is configured to have, where that is not the number of its cores.
    """
    chosen = _least_used(cores, count, (other.cores for other in others))
    cpu_ids = _least_used(range(cpus or len(cores)), count, (other.cpu_ids for other in others))
    if not (port := free_port({other.port for other in others})):
        raise Unreachable("no port is free for its rendezvous")
    return Lease(chosen, port, list(slots), cpu_ids)


def _least_used(numbers: Sequence[int], count: int, taken: Iterable[Sequence[int]]) -> list[int]:
    load = Counter(chain.from_iterable(taken))
    return sorted(sorted(numbers, key=lambda number: load.get(number, 0))[:count])
