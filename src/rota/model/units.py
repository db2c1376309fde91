"""Durations, sizes and CPU counts, as people type them."""

from __future__ import annotations

import math
import re
from fractions import Fraction

from rota.model.errors import BadInput, quoted

MIB = 1 << 20
GIB = 1 << 30
CORE = 1000  # CPUs are counted in thousandths of a core

MAX_DURATION = 3650 * 86400
MAX_SIZE = 1 << 50

_NUMBER = r"([0-9]{1,18}(?:\.[0-9]{1,9})?|\.[0-9]{1,9})"
_SECONDS_IN = {"w": 604800, "d": 86400, "h": 3600, "m": 60, "s": 1}
_SPAN = _NUMBER + r" *(w(?:eeks?)?|d(?:ays?)?|h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?) *"
_CLOCK = r"(?:([0-9]{1,9})-)?([0-9]{1,9}(?::[0-9]{1,9}){0,2})"
_NO_END = {"none", "unlimited", "infinite", "-1"}


def parse_duration(text: str) -> int | None:
    """Parse a duration into seconds, or None for no end. As in Slurm, a bare number is minutes, and zero has no end."""
    typed = text.strip().lower()
    if typed in _NO_END:
        return None
    if clock := re.fullmatch(_CLOCK, typed):
        seconds = _clock_seconds(clock[1], [int(part) for part in clock[2].split(":")])
    elif re.fullmatch(f"(?:{_SPAN}){{1,5}}", typed):
        spans = re.findall(_SPAN, typed)
        seconds = math.ceil(sum(Fraction(count) * _SECONDS_IN[unit[0]] for count, unit in spans))
    else:
        raise BadInput(f"{quoted(text)} is not a duration. Write it like 90s, 30m, 2h, 1d12h or 1-12:00:00.")
    if seconds > MAX_DURATION:
        raise BadInput(f"{quoted(text)} is longer than the limit of ten years.")
    return seconds or None


def _clock_seconds(days: str | None, parts: list[int]) -> int:
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    return int(days or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units))


def parse_size(text: str) -> int:
    """Parse a size into bytes. Every unit is a power of 1024, and as in Slurm a bare number is MiB."""
    match = re.fullmatch(_NUMBER + r" *(?:([kmgtp])i?b?|(b))?", text.strip().lower())
    if not match:
        raise BadInput(f"{quoted(text)} is not a size. Write it like 512M, 32G or 1.5GiB.")
    size = int(Fraction(match[1]) * 1024 ** "bkmgtp".index(match[2] or match[3] or "m"))
    if size > MAX_SIZE:
        raise BadInput(f"{quoted(text)} is larger than the limit of 1P.")
    return size


def parse_cpus(text: str) -> int:
    """Parse `4`, `0.5` or Kubernetes' `500m` into thousandths of a core."""
    match = re.fullmatch(_NUMBER + "(m?)", text.strip())
    millicpus = int(Fraction(match[1]) * (1 if match[2] else CORE)) if match else 0
    if not 0 < millicpus <= 1_000_000 * CORE:
        raise BadInput(f"{quoted(text)} is not a number of CPUs. Write it like 4 or 0.5.")
    return millicpus


def parse_count(text: str, least: int, most: int) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", text.strip()) or not least <= int(text) <= most:
        raise BadInput(f"{quoted(text)} is not a whole number from {least} to {most:,}.")
    return int(text)


def whole_cores(millicpus: int) -> int:
    """Round up to the number of cores that a run is pinned to."""
    return -(-millicpus // CORE)


def parse_span(text: str) -> int:
    """Parse a setting's duration into seconds. A bare number is refused, since it could be meant in any unit."""
    typed = text.strip()
    if re.fullmatch("0*[1-9][0-9]*", typed):
        raise BadInput(f"{quoted(typed)} needs a unit, as in {typed[:9]}s, {typed[:9]}m or {typed[:9]}h.")
    return parse_duration(typed) or 0


def parse_sized(text: str) -> int:
    """Parse a setting's size into bytes. A bare number is refused, since there it is more often meant as GiB."""
    typed = text.strip()
    if (size := parse_size(typed)) and typed[-1].isdigit():
        raise BadInput(f"{quoted(typed)} needs a unit, as in {typed}G.")
    return size
