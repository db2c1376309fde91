"""Limits: whom they apply to, their keys, and their values as people type them."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import NamedTuple

from rota.model.credits import CREDIT, parse_credits, write_credits
from rota.model.errors import BadInput, quoted
from rota.model.units import CORE, parse_count, parse_cpus, parse_sized, parse_span
from rota.model.words import counted, format_cpus, format_credits, format_duration, format_size

TOTAL = "total."


class Scope(NamedTuple):
    """A set of runs that is capped, or paid for, together."""

    # default, user, team, project, member (one person within a project), pool, array, budget, or a volume's
    # writer or reader
    kind: str
    name: str = ""

    @classmethod
    def member(cls, project: str, user: str) -> "Scope":
        return cls("member", f"{project}/{user}")

    @property
    def budget(self) -> "Scope":
        """The runs that this scope pays for, which need not be all that it caps."""
        return Scope("budget", str(self))

    def __str__(self) -> str:
        if self.kind == "member":
            project, _, user = self.name.partition("/")
            return f"{user} in project {project}"
        return self.name if self.kind in ("user", "budget") else f"{self.kind} {self.name}".strip()


DEFAULT = Scope("default")


def _parse_gpueq(text: str) -> Fraction:
    if not re.fullmatch(r"[0-9]{1,6}(\.[0-9]{1,6}|/[1-9][0-9]{0,2})?|\.[0-9]{1,6}", text):
        raise BadInput(f"{quoted(text)} is not a number of GPUs. Write it like 2, 0.5 or 3/7.")
    return Fraction(text)


def _parse_number(text: str) -> int:
    return parse_count(text, 0, 1_000_000)


def _parse_runtime(text: str) -> int:
    if not (seconds := parse_span(text)):
        raise BadInput("it must be longer than zero. `none` lifts the limit.")
    return seconds


def _parse_memory(text: str) -> int:
    if not (size := parse_sized(text)):
        raise BadInput("it must be more than zero. `none` lifts the limit.")
    return size


class Key(NamedTuple):
    parse: Callable[[str], int | Fraction]
    say: Callable[[Fraction], str]
    totals: bool = False  # whether it can cap a team or project as a whole
    write: Callable[[Fraction], str] = str  # exactly, as `parse` reads it


def _duration(seconds: Fraction) -> str:
    return format_duration(int(seconds))


def _gpueq(value: Fraction) -> str:
    """Exactly, or a slice of 1/7 would seem to fit a limit of 0.14."""
    if (value * 100).denominator == 1:
        return counted(value, "GPU-equivalent")
    return f"{float(value):g} GPU-equivalents" if 10**6 % value.denominator == 0 else f"{value} GPU-equivalents"


def _decimal(value: Fraction) -> str:
    millionths = value * 10**6
    return write_credits(int(millionths)) if millionths.denominator == 1 else str(value)


def _size(size: Fraction) -> str:
    return next(f"{size / 1024**power}{'BKMGT'[power]}" for power in range(4, -1, -1) if not size % 1024**power)


KEYS = {
    "gpueq": Key(_parse_gpueq, _gpueq, True, _decimal),
    "slots_per_run": Key(_parse_number, lambda value: counted(value, "GPU")),
    "runs": Key(_parse_number, lambda value: counted(value, "run"), totals=True),
    "cpus": Key(parse_cpus, lambda value: format_cpus(int(value)), True, lambda value: _decimal(value / CORE)),
    "memory": Key(_parse_memory, lambda value: format_size(int(value)), True, _size),
    "max_runtime": Key(_parse_runtime, _duration, write=_duration),
    "idle_timeout": Key(_parse_runtime, _duration, write=_duration),
    "gpu_hold": Key(parse_span, _duration, write=_duration),
    "volume_size": Key(parse_sized, lambda value: format_size(int(value)), True, _size),
    "storage": Key(_parse_memory, lambda value: format_size(int(value)), write=_size),
    "monthly_credits": Key(
        parse_credits, lambda value: format_credits(int(value)), True, lambda value: _decimal(value / CREDIT)
    ),
}
TOTAL_KEYS = tuple(TOTAL + name for name, key in KEYS.items() if key.totals)
HELD_KEYS = ("gpueq", "runs", "cpus", "memory")  # those that count what is held at once


def key_of(name: str) -> Key:
    return KEYS[name.removeprefix(TOTAL)]


@dataclass(frozen=True, slots=True)
class Setting:
    value: Fraction | None  # None lifts the limit


@dataclass(frozen=True, slots=True)
class Override:
    """Stands in for a scope's own setting until it expires."""

    value: Fraction | None
    until: float


@dataclass(frozen=True, slots=True)
class LimitSet:
    scope: Scope
    settings: Mapping[str, Setting] = field(default_factory=dict)
    overrides: Mapping[str, Override] = field(default_factory=dict)

    def typed(self) -> dict[str, str]:
        """Its settings, as they would be typed."""
        values = {key: setting.value for key, setting in sorted(self.settings.items())}
        return {key: "none" if value is None else key_of(key).write(value) for key, value in values.items()}


def parse_setting(scope: Scope, name: str, text: str) -> Setting | None:
    """None, for `inherit`, takes the scope's own setting away."""
    key = name.removeprefix(TOTAL)
    if key not in KEYS:
        raise BadInput(f"There is no limit {quoted(name)}. The keys are {', '.join(KEYS)}.")
    if name != key and not KEYS[key].totals:
        raise BadInput(f"{key} limits each {'person' if key == 'storage' else 'run'}, so it has no total.")
    if name != key and scope.kind not in ("team", "project"):
        raise BadInput(f"{name} caps a team's or project's members together, so it needs --team or --project.")
    if key == "storage" and scope.kind == "project":
        raise BadInput("storage caps all of a person's files, whatever their project. Use --user, --team or --default.")
    text = text.strip().lower()
    if text == "inherit":
        return None
    try:
        return Setting(None if text in ("none", "unlimited") else Fraction(KEYS[key].parse(text)))
    except BadInput as error:
        raise BadInput(f"{name}: {error}") from None
