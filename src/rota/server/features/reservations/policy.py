"""Decides what counts as activity, and when a run that shows none is warned and stopped."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from rota.model.nodes import Reading
from rota.model.requests import Attachment, Kind, Request
from rota.model.samples import Counters

# Above what an open notebook, an editor's server or `top` uses by itself.
BUSY_CPUS, BUSY_IO_RATE, BUSY_GPU = 0.05, 16 << 10, 5
LONGEST_KEEP_ALIVE = 24 * 3600

_LONGEST_SILENCE = 120  # nothing is known of the GPUs over a longer gap between samples
_LONGEST_NOTICE = 900
_SHORTEST_WINDOW, _LONGEST_WINDOW = 0.5, 60


def is_interactive(request: Request) -> bool:
    return request.kind is Kind.RESERVATION or request.attachment is Attachment.TERMINAL


def window_for(timeout: float) -> float:
    """Return the seconds over which activity is measured: a twentieth of the timeout, within bounds.

    Activity is seen up to a window late, and its end up to a sample late, which together is a tenth of the timeout.
    """
    return min(max(timeout / 20, _SHORTEST_WINDOW), _LONGEST_WINDOW)


def notice_for(timeout: float) -> float:
    """Return how many seconds before a stop its warning comes."""
    return min(timeout / 3, _LONGEST_NOTICE)


def gpus_at_work(readings: Sequence[Reading], counters: Counters) -> bool:
    """Return whether any GPU is busy. Where utilisation is unknown, as under MIG, one is busy if a process has it."""
    for reading in readings:
        if reading.utilization is None:
            if reading.processes or counters.gpu_open:
                return True
        elif reading.utilization >= BUSY_GPU:
            return True
    return False


@dataclass(frozen=True, slots=True)
class IdleTimer:
    """An idle timer: when an attempt was last active, and when it is to be stopped."""

    active_at: float
    recent: tuple[Counters, ...] = ()  # the samples in the window, and the last one before it
    stop_at: float | None = None  # the time of the stop, once its owner has been warned

    def after_sample(self, counters: Counters, gpus_busy: bool, window: float, now: float) -> "IdleTimer":
        """Return the timer after one more sample. Any activity restarts it."""
        recent = (*self.recent, counters)
        while len(recent) > 2 and counters.seconds - recent[1].seconds >= window:
            recent = recent[1:]
        if gpus_busy or _shows_work(recent):
            return IdleTimer(now, recent)
        return replace(self, recent=recent)

    def with_deadline(self, timeout: float | None, kept_until: float | None, now: float) -> "IdleTimer":
        """Return the timer with `stop_at` set if a warning is due, and cleared if not.

        Nothing is stopped without notice, even when its timeout is shortened or begins to apply.
        """
        if timeout is None:
            return replace(self, stop_at=None)
        due, notice = max(self.active_at + timeout, kept_until or 0), notice_for(timeout)
        if now < due - notice:
            return replace(self, stop_at=None)
        return replace(self, stop_at=max(due, self.stop_at or now + notice / 2))


def _shows_work(recent: Sequence[Counters]) -> bool:
    if len(recent) < 2:
        return True
    first, before, last = recent[0], recent[-2], recent[-1]
    seconds = last.seconds - first.seconds
    return (
        last.partial
        or last.seconds - before.seconds > _LONGEST_SILENCE
        or last.keystrokes > before.keystrokes
        or last.cpu_seconds - first.cpu_seconds >= BUSY_CPUS * seconds
        or last.io_bytes - first.io_bytes >= BUSY_IO_RATE * seconds
    )
