"""Hands out what the planner only counts: the very cores, and a port for each job's rendezvous."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from rota.engines.protocol import Unreachable
from rota.supervisor.rendezvous import free_port


@dataclass(frozen=True)
class Lease:
    cores: list[int]
    port: int
    slots: list[str]


def lease(cores: Sequence[int], count: int, slots: Sequence[str], others: Collection[Lease]) -> Lease:
    """The least used cores: a run has them to itself unless fractions of cores have been given out."""
    load = Counter(core for other in others for core in other.cores)
    chosen = sorted(sorted(cores, key=load.__getitem__)[:count])
    if not (port := free_port({other.port for other in others})):
        raise Unreachable("no port is free for its rendezvous")
    return Lease(chosen, port, list(slots))
