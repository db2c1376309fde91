"""Chooses each attempt's cores and rendezvous port on this machine, and counts those that are in use."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from rota.engines.local.cores import Cores
from rota.engines.protocol import Unreachable
from rota.model.runs import AttemptId
from rota.node.rendezvous import free_port


@dataclass(frozen=True)
class Lease:
    """What an attempt holds on this machine. The planner only counts cores; this says which they are."""

    cores: list[int]
    port: int
    slots: list[str]
    cpu_ids: list[int] = field(default_factory=list)  # which of the node's counted CPUs it holds, numbered from 0
    memory: int = 0


class Leases:
    """The leases of the attempts whose processes may be running."""

    def __init__(self) -> None:
        self._held: dict[AttemptId, Lease] = {}
        self._cores, self._cpu_ids, self._ports = Counter[int](), Counter[int](), Counter[int]()

    def choose(
        self, cores: Cores, count: int, slots: Sequence[str], cpus: int = 0, near: Sequence[Collection[int]] = ()
    ) -> Lease:
        """Choose the least used CPUs: a run has them to itself unless fractions of CPUs have been given out.

        `cpus` is how many the node is configured to have, where that is not its real number. `near` has the CPUs that
        are near each slot.
        """
        if not (port := free_port(self._ports)):
            raise Unreachable("no port is free for its rendezvous")
        cpu_ids = _least_used(range(cpus or len(cores.cpus)), count, self._cpu_ids)
        return Lease(cores.choose(count, self._cores, near), port, list(slots), cpu_ids)

    def hold(self, attempt: AttemptId, lease: Lease) -> None:
        self._held[attempt] = lease
        self._count(lease, 1)

    def release(self, attempt: AttemptId) -> None:
        if lease := self._held.pop(attempt, None):
            self._count(lease, -1)

    def _count(self, lease: Lease, change: int) -> None:
        for load, numbers in ((self._cores, lease.cores), (self._cpu_ids, lease.cpu_ids), (self._ports, [lease.port])):
            for number in numbers:
                load[number] += change
                if not load[number]:
                    del load[number]


def _least_used(numbers: Sequence[int], count: int, load: Counter[int]) -> list[int]:
    return sorted(sorted(numbers, key=lambda number: load.get(number, 0))[:count])
