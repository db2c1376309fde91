"""What every kind of trace is read into."""

from collections.abc import Iterable
from typing import NamedTuple


class Job(NamedTuple):
    """Its CPUs and GPUs are the totals over all its nodes."""

    submitted: float
    duration: float
    cpus: float = 0
    gpus: int = 0
    limit: int | None = None
    user: str = ""
    team: str | None = None


class Trace(NamedTuple):
    jobs: list[Job]  # in arrival order
    skipped: int = 0  # records of work that never ran, or had not ended
    cpus: int | None = None  # the size of the machine, where the trace says
    gpus: int | None = None

    @property
    def uses_gpus(self) -> bool:
        return any(job.gpus for job in self.jobs)

    @classmethod
    def of(cls, records: Iterable[Job | None]) -> "Trace":
        jobs, skipped = [], 0
        for job in records:
            if job is None or not (job.cpus or job.gpus):
                skipped += 1
            else:
                jobs.append(job)
        return cls(sorted(jobs, key=lambda job: job.submitted), skipped)
