"""Hands out what the planner only counts: the very cores, and a port for each job's rendezvous."""

import random
import socket
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from rota.engines.protocol import Unreachable

# Below the ephemeral range, and below the 29500 that PyTorch programs take unasked.
_PORTS = range(20000, 29500)


@dataclass(frozen=True)
class Lease:
    cores: list[int]
    port: int
    slots: list[str]


def lease(cores: Sequence[int], count: int, slots: Sequence[str], others: Collection[Lease]) -> Lease:
    """The least used cores: a run has them to itself unless fractions of cores have been given out."""
    load = Counter(core for other in others for core in other.cores)
    chosen = sorted(sorted(cores, key=load.__getitem__)[:count])
    return Lease(chosen, _free_port({other.port for other in others}), list(slots))


def _free_port(leased: set[int]) -> int:
    # At random, because other servers on this machine lease from the same range.
    for port in random.sample(_PORTS, 100):
        if port not in leased:
            with socket.socket() as probe:
                try:
                    probe.bind(("", port))
                except OSError:
                    continue
                return port
    raise Unreachable(f"no free port was found from {_PORTS[0]} to {_PORTS[-1]}")
