"""How well a replay served its jobs."""

from collections.abc import Iterable
from statistics import fmean
from typing import NamedTuple

from rota.simulator.replay import Served
from rota.simulator.scenarios import Scenario

_SHORTEST = 10  # seconds; the usual bound, which keeps very short jobs from swamping the mean


class Figures(NamedTuple):
    jobs: int
    mean_bounded_slowdown: float
    mean_wait_seconds: float
    max_wait_seconds: float
    utilization: float  # of the GPUs if any job uses one, else of the CPUs; from the first submit to the last end


def measure(replayed: Iterable[Served], scenario: Scenario) -> Figures:
    served = list(replayed)
    waits = [start - job.submitted for job, start, _ in served]
    slowdowns = (max(1, (end - job.submitted) / max(end - start, _SHORTEST)) for job, start, end in served)
    span = max(end for _, _, end in served) - min(job.submitted for job, _, _ in served)
    if any(job.gpus for job, _, _ in served):
        used, size = sum(job.gpus * (end - start) for job, start, end in served), scenario.gpus
    else:
        used, size = sum(job.cpus * (end - start) for job, start, end in served), scenario.cpus or 0
    return Figures(len(served), fmean(slowdowns), fmean(waits), max(waits), used / (size * span) if size * span else 0)
