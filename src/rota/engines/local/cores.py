"""This machine's physical cores, and the choice of CPUs for an attempt.

A *CPU* is one hardware thread, as in Linux and Slurm. With hyperthreading, a core has two.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import cycle, groupby
from pathlib import Path

SYS = Path("/sys")


class Cores:
    def __init__(self, cpus: Iterable[int]) -> None:
        """Read how these CPUs make up cores and sockets. One that the kernel does not describe is a core alone."""
        self.cpus = sorted(cpus)
        self._core = {cpu: min(_sharing(cpu, "thread_siblings_list"), default=cpu) for cpu in self.cpus}
        self._sockets = sorted({_sharing(cpu, "core_siblings_list") for cpu in self.cpus}, key=sorted)

    def choose(self, count: int, load: Mapping[int, int], near: Sequence[Collection[int]] = ()) -> list[int]:
        """Choose CPUs for an attempt, with those of one core side by side.

        `load` says how many attempts have each CPU, and `near` has the CPUs that are near each of this one's GPUs.
        Whole free cores come first, and the nearest of them; then the free threads of cores in use; then shared ones.
        """
        places = [each for each in near if each] or [max(self._sockets, key=lambda cpus: self._free(cpus, load))]
        turns = {cpus: self._best_first(cpus, load) for cpus in map(frozenset, places)}
        chosen: dict[int, None] = {}
        wanted = min(count, len(self.cpus))
        for place in cycle(map(frozenset, places)):  # a core for each GPU in turn
            if len(chosen) >= wanted:
                break
            chosen.update(dict.fromkeys(next(core for core in turns[place] if core[0] not in chosen)))
        return list(chosen)[:wanted]

    def _free(self, among: Collection[int], load: Mapping[int, int]) -> int:
        return sum(cpu in among and not load.get(cpu) for cpu in self.cpus)

    def _best_first(self, near: Collection[int], load: Mapping[int, int]) -> Iterator[list[int]]:
        """Yield every CPU, in groups that are on one core and equally used."""
        in_use = {self._core[cpu] for cpu in self.cpus if load.get(cpu)}

        def rank(cpu: int) -> tuple[int, bool, bool, int]:
            return load.get(cpu, 0), self._core[cpu] in in_use, cpu not in near, self._core[cpu]

        return (list(cpus) for _, cpus in groupby(sorted(self.cpus, key=rank), rank))


def near_device(pci: str) -> frozenset[int]:
    """Return the CPUs that are nearest to a PCI device, or none if the kernel does not say."""
    return _read_list(SYS / "bus/pci/devices" / pci / "local_cpulist")


def _sharing(cpu: int, file: str) -> frozenset[int]:
    return _read_list(SYS / f"devices/system/cpu/cpu{cpu}/topology" / file)


def _read_list(file: Path) -> frozenset[int]:
    """Read a list such as 0-15,32-47."""
    try:
        spans = [[int(end) for end in span.split("-")] for span in file.read_text().split(",")]
    except (OSError, ValueError):
        return frozenset()
    return frozenset(cpu for span in spans for cpu in range(span[0], span[-1] + 1))
