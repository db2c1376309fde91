"""Formats times, sizes and resources as Slurm prints them."""

from __future__ import annotations

import os
import time
from datetime import datetime
from itertools import groupby

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable

NULL = "(null)"
MIB = 1 << 20


def epoch_seconds(text: str | None) -> int | None:
    """Parse an ISO timestamp into whole seconds, so that an elapsed time equals the printed end minus start."""
    return int(datetime.fromisoformat(text).timestamp()) if text else None


def timestamp(at: float | None, missing: str = "Unknown") -> str:
    """Format a time in the local zone, following SLURM_TIME_FORMAT."""
    form = os.environ.get("SLURM_TIME_FORMAT", "")
    return missing if at is None else time.strftime(form if "%" in form else "%Y-%m-%dT%H:%M:%S", time.localtime(at))


def duration(seconds: int | None) -> str:
    """Format a duration like `00:10:00` or `1-02:00:00`."""
    if seconds is None:
        return "UNLIMITED"
    days = f"{seconds // 86400}-" if seconds >= 86400 else ""
    return f"{days}{seconds // 3600 % 24:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"


def short_duration(seconds: int | None) -> str:
    """Format a duration like `0:05`, `10:00` or `2:00:00`."""
    if seconds is None or seconds >= 86400:
        return duration(seconds)
    hours, minutes = divmod(seconds // 60, 60)
    return f"{hours}:{minutes:02}:{seconds % 60:02}" if hours else f"{minutes}:{seconds % 60:02}"


def cpu_time(seconds: float | None) -> str:
    """Format CPU time as a duration, with milliseconds when it is under an hour: `01:02.345`."""
    if not seconds or seconds >= 3600:
        return duration(int(seconds or 0))
    return f"{duration(int(seconds))[3:]}.{int(seconds * 1000) % 1000:03}"


def size(amount: int, convert: bool = True) -> str:
    """Format bytes in the largest unit, from M up, that gives a whole number. Without `convert`, always use M."""
    count, units = amount // MIB, "MGTP" if convert else "M"
    while count and not count % 1024 and len(units) > 1:
        count, units = count // 1024, units[1:]
    return f"{count}{units[0]}"


def whole_cpus(cpus: float) -> int:
    """Round a CPU count up, since Slurm has no fractions of a CPU."""
    return -int(-cpus // 1)


def ranges(numbers: Iterable[int]) -> str:
    """Format ascending numbers like `0-3,8`."""
    runs = ([number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def resources(
    cpus: int, memory: int, gpus: int, nodes: int = 0, billed: bool = True, size: Callable[[int], str] = size
) -> list[str]:
    """Return the entries of a TRES list, such as `cpu=4` and `mem=8G`. `size` formats the memory."""
    amounts = {"cpu": cpus, "mem": memory and size(memory), "node": nodes, "billing": billed and cpus, "gres/gpu": gpus}
    return [f"{name}={amount}" for name, amount in amounts.items() if amount]
