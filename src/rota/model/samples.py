"""What a run does with its instance."""

from dataclasses import dataclass, replace

_MOST = 1 << 60


@dataclass(frozen=True, slots=True)
class Counters:
    """From an attempt's supervisor. The first four count from its start."""

    seconds: float = 0
    cpu_seconds: float = 0
    io_bytes: int = 0
    keystrokes: int = 0
    memory: int = 0
    gpu_open: bool = False  # one of its processes has a GPU's device file open
    partial: bool = False  # some of its work is out of the supervisor's sight

    def bounded(self) -> "Counters":
        """On a cluster the job's owner can write them, and arithmetic on them must not overflow."""
        seconds, cpu_seconds = (min(max(each, 0), _MOST) for each in (self.seconds, self.cpu_seconds))
        io_bytes, memory = (min(max(each, 0), _MOST) for each in (self.io_bytes, self.memory))
        return replace(self, seconds=seconds, cpu_seconds=cpu_seconds, io_bytes=io_bytes, memory=memory)


@dataclass(frozen=True, slots=True)
class Sample:
    """Its use over the `seconds` up to `at`. None is unknown, which is never the same as zero."""

    at: float
    seconds: float
    cpus: float
    memory: int
    io_rate: int  # bytes a second
    gpu_utilization: float | None  # percent, averaged over its slots
    gpu_memory: int | None


@dataclass(frozen=True, slots=True)
class GpuUse:
    """Over the time for which an attempt's GPUs gave readings."""

    seconds: float = 0
    busy_seconds: float = 0
    peak_memory: int | None = None

    @property
    def utilization(self) -> float | None:
        return 100 * self.busy_seconds / self.seconds if self.seconds else None
