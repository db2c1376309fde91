"""The machines and policies on which a trace is to be replayed."""

import math
from collections.abc import Callable, Sequence
from enum import StrEnum
from itertools import product
from typing import NamedTuple, TypeVar

from rota.model.errors import BadInput, quoted
from rota.model.gpus import MAX_GPUS
from rota.model.pools import Backfill, QueueOrder
from rota.model.units import parse_count
from rota.simulator.traces.rows import Job, Trace

_MAX_CPUS = 100_000_000
_MAX_SCENARIOS = 36
_USUAL_LOAD = 0.7

_Choice = TypeVar("_Choice", bound=StrEnum)


class Scenario(NamedTuple):
    cpus: int | None  # None is unlimited
    gpus: int
    order: QueueOrder = QueueOrder.FIFO
    backfill: Backfill = Backfill.CONSERVATIVE

    def holds(self, job: Job) -> bool:
        return job.gpus <= self.gpus and (self.cpus is None or job.cpus <= self.cpus)


def scenarios(trace: Trace, cpus: str | None, gpus: str | None, orders: str, backfills: str) -> list[Scenario]:
    """Return a scenario for every combination of the comma-separated choices."""
    jobs = trace.jobs
    if trace.uses_gpus:
        trace_cpus, trace_gpus = trace.cpus, trace.gpus or min(_size_for_load(jobs, lambda job: job.gpus), MAX_GPUS)
    elif gpus and not (cpus or trace.gpus):
        raise BadInput("No job in this trace asks for a GPU. Give the machine's size with --cpus.")
    else:
        trace_cpus, trace_gpus = trace.cpus or _size_for_load(jobs, lambda job: job.cpus), trace.gpus or 0
    cpu_sizes: Sequence[int | None] = _sizes("--cpus", cpus, trace_cpus, 1, _MAX_CPUS)
    choices = (
        cpu_sizes or [trace_cpus],
        _sizes("--gpus", gpus, trace_gpus, 0, MAX_GPUS) or [trace_gpus],
        _choices("--order", orders, QueueOrder),
        _choices("--backfill", backfills, Backfill),
    )
    if (count := math.prod(len(each) for each in choices)) > _MAX_SCENARIOS:
        raise BadInput(f"That makes {count:,} replays, and the limit is {_MAX_SCENARIOS}.")
    return [Scenario(*choice) for choice in product(*choices)]


def _size_for_load(jobs: Sequence[Job], size: Callable[[Job], float]) -> int:
    """Return a machine size that the jobs would keep fairly busy, for a trace that does not say what it ran on."""
    span = max(job.submitted + job.duration for job in jobs) - jobs[0].submitted
    load = sum(size(job) * job.duration for job in jobs) / (span or 1)
    return math.ceil(max(load / _USUAL_LOAD, *map(size, jobs)))


def _sizes(flag: str, text: str | None, recorded: int | None, least: int, most: int) -> list[int]:
    """Parse a list of sizes. `+4` is four more than the first size, which is the trace's if none comes before it."""
    if text is None:
        return []
    sizes: list[int] = []
    for word in text.replace(" ", "").split(","):
        if word.startswith("+") and not sizes:
            if recorded is None:
                raise BadInput(f"This trace does not say how many there were. Write it like {flag} 64,{word[:9]}.")
            sizes.append(recorded)
        base = sizes[0] if word.startswith("+") else 0
        try:
            sizes.append(base + parse_count(word.removeprefix("+"), least, most - base))
        except BadInput as error:
            raise BadInput(f"{flag}: {error}") from None
    return list(dict.fromkeys(sizes))


def _choices(flag: str, text: str, kind: type[_Choice]) -> list[_Choice]:
    words = text.lower().replace(" ", "").split(",")
    if words == ["all"]:
        return list(kind)
    try:
        return [kind(word) for word in dict.fromkeys(words)]
    except ValueError:
        raise BadInput(f"{flag} takes {', '.join(kind)} or all, not {quoted(text)}.") from None
