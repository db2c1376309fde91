"""Limits: the scopes that they apply to, the table of their keys, and their stored settings.

The API, manifests, console, command and completion all read `_TABLE`. A new limit needs a row there, and the code that
enforces it: `within_limits` in server/quotas/policy.py for one that is checked at submit, or `Ask.load` in
planner/snapshot.py for one on what is held at once.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from fractions import Fraction
from typing import NamedTuple

from rota.model.credits import CREDIT, parse_credits, write_credits
from rota.model.errors import BadInput, quoted
from rota.model.units import CORE, parse_count, parse_cpus, parse_sized, parse_span
from rota.model.words import counted, format_cpus, format_credits, format_duration, format_number, format_size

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
        """The scope of the runs that this one pays for, which need not be all those that it caps."""
        return Scope("budget", str(self))

    def __str__(self) -> str:
        if self.kind == "member":
            project, _, user = self.name.partition("/")
            return f"{user} in project {project}"
        return self.name if self.kind in ("user", "budget") else f"{self.kind} {self.name}".strip()


DEFAULT = Scope("default")


@dataclass(frozen=True, slots=True)
class ValueKind:
    """How the values of one kind of limit are parsed and shown."""

    parse: Callable[[str], int | Fraction]
    say: Callable[[Fraction], str]  # for people, as in "2 CPUs"
    write: Callable[[Fraction], str] = str  # exactly, as `parse` reads it
    api_unit: int = 1  # how many of the stored units make one of the API's
    say_bare: Callable[[Fraction], str] | None = None  # without its noun, if that is not just `say`'s first word


def _parse_gpueq(text: str) -> Fraction:
    if not re.fullmatch(r"[0-9]{1,6}(\.[0-9]{1,6}|/[1-9][0-9]{0,2})?|\.[0-9]{1,6}", text):
        raise BadInput(f"{quoted(text)} is not a number of GPUs. Write it like 2, 0.5 or 3/7.")
    return Fraction(text)


def _parse_positive_duration(text: str) -> int:
    if not (seconds := parse_span(text)):
        raise BadInput("it must be longer than zero. `none` lifts the limit.")
    return seconds


def _parse_positive_size(text: str) -> int:
    if not (size := parse_sized(text)):
        raise BadInput("it must be more than zero. `none` lifts the limit.")
    return size


def _say_duration(seconds: Fraction) -> str:
    return format_duration(int(seconds))


def _say_gpueq(value: Fraction) -> str:
    """Format a number of GPUs without rounding, or a slice of 1/7 would seem to fit a limit of 0.14."""
    if (value * 100).denominator == 1:
        return counted(value, "GPU-equivalent")
    return f"{float(value):g} GPU-equivalents" if 10**6 % value.denominator == 0 else f"{value} GPU-equivalents"


def _write_decimal(value: Fraction) -> str:
    """Write a number as a decimal if six places hold it exactly, and else as a fraction."""
    millionths = value * 10**6
    return write_credits(int(millionths)) if millionths.denominator == 1 else str(value)


def _write_size(size: Fraction) -> str:
    """Write a size in the largest unit that divides it."""
    return next(f"{size / 1024**power}{'BKMGT'[power]}" for power in range(4, -1, -1) if not size % 1024**power)


def _count_of(noun: str) -> ValueKind:
    return ValueKind(lambda text: parse_count(text, 0, 1_000_000), lambda value: counted(value, noun))


_GPUEQ = ValueKind(_parse_gpueq, _say_gpueq, _write_decimal, say_bare=format_number)
_CPUS = ValueKind(parse_cpus, lambda value: format_cpus(int(value)), lambda value: _write_decimal(value / CORE), CORE)
_CREDITS = ValueKind(
    parse_credits, lambda value: format_credits(int(value)), lambda value: _write_decimal(value / CREDIT), CREDIT
)
_SIZE = ValueKind(parse_sized, lambda value: format_size(int(value)), _write_size)
_POSITIVE_SIZE = replace(_SIZE, parse=_parse_positive_size)
_DURATION = ValueKind(parse_span, _say_duration, _say_duration)
_POSITIVE_DURATION = replace(_DURATION, parse=_parse_positive_duration)


class Per(Enum):
    """What a limit applies to, which decides the scopes that it can be set for."""

    RUN = auto()  # each run by itself
    PERSON = auto()  # all that a person has, in any project; so it cannot be set for a project
    PERSON_OR_GROUP = auto()  # all that a person has; or, as `total.KEY`, all that a team or a project has


@dataclass(frozen=True, slots=True)
class LimitKey:
    """One row of the table of limits."""

    name: str
    kind: ValueKind
    per: Per
    label: str  # in the console
    help: str  # what it caps, for `--help`, completion and errors
    held: bool = False  # it caps what running work holds at once, so the planner enforces it through `Ask.load`

    def say(self, value: Fraction) -> str:
        """Format a value for people."""
        return self.kind.say(value)

    def say_bare(self, value: Fraction) -> str:
        """Format a value without its noun, as the 2 in "2 of 4 CPUs"."""
        return self.kind.say_bare(value) if self.kind.say_bare else self.say(value).split()[0]

    def write(self, value: Fraction) -> str:
        """Format a value so that it parses back exactly."""
        return self.kind.write(value)


_TABLE = (
    LimitKey("gpueq", _GPUEQ, Per.PERSON_OR_GROUP, "GPUs at once", "GPU-equivalents held at once", held=True),
    LimitKey("slots_per_run", _count_of("GPU"), Per.RUN, "GPUs in one run", "one run's cards and MIG instances"),
    LimitKey("runs", _count_of("run"), Per.PERSON_OR_GROUP, "Runs at once", "runs that hold resources", held=True),
    LimitKey("cpus", _CPUS, Per.PERSON_OR_GROUP, "CPUs at once", "cores held at once", held=True),
    LimitKey("memory", _POSITIVE_SIZE, Per.PERSON_OR_GROUP, "Memory at once", "memory held at once", held=True),
    LimitKey("max_runtime", _POSITIVE_DURATION, Per.RUN, "Longest run", "one run's time"),
    LimitKey("idle_timeout", _POSITIVE_DURATION, Per.RUN, "Longest idle time", "how long a reservation may be idle"),
    LimitKey("gpu_hold", _DURATION, Per.RUN, "GPUs kept after a stop", "how long a stopped reservation keeps its GPUs"),
    LimitKey("volume_size", _SIZE, Per.PERSON_OR_GROUP, "Size of volumes", "the sizes of volumes, added up"),
    LimitKey("storage", _POSITIVE_SIZE, Per.PERSON, "Logs, outputs and files", "all of a person's files"),
    LimitKey("monthly_credits", _CREDITS, Per.PERSON_OR_GROUP, "Credits a month", "a month's allowance of credits"),
)
KEYS = {key.name: key for key in _TABLE}
TOTAL_KEYS = tuple(TOTAL + key.name for key in _TABLE if key.per is Per.PERSON_OR_GROUP)
HELD_KEYS = tuple(key.name for key in _TABLE if key.held)


def key_of(name: str) -> LimitKey:
    """Return the row for a key, given with or without `total.`."""
    return KEYS[name.removeprefix(TOTAL)]


def label_of(name: str) -> str:
    """Return the console's label for a key, given with or without `total.`."""
    return key_of(name).label + (", in all" if name.startswith(TOTAL) else "")


@dataclass(frozen=True, slots=True)
class Setting:
    value: Fraction | None  # None lifts the limit


@dataclass(frozen=True, slots=True)
class Override:
    """A temporary value that replaces a scope's own setting until it expires."""

    value: Fraction | None
    until: float


@dataclass(frozen=True, slots=True)
class LimitSet:
    """All the limits that are set for one scope, by key."""

    scope: Scope
    settings: Mapping[str, Setting] = field(default_factory=dict)
    overrides: Mapping[str, Override] = field(default_factory=dict)

    def typed(self) -> dict[str, str]:
        """Return the settings as they would be typed."""
        values = {key: setting.value for key, setting in sorted(self.settings.items())}
        return {key: "none" if value is None else key_of(key).write(value) for key, value in values.items()}


def parse_setting(scope: Scope, name: str, text: str) -> Setting | None:
    """Parse `name=text` for a scope. Return None for `inherit`, which removes the scope's own setting."""
    if not (key := KEYS.get(name.removeprefix(TOTAL))):
        raise BadInput(f"There is no limit {quoted(name)}. The keys are {', '.join(KEYS)}.")
    is_total = name != key.name
    if is_total and key.per is not Per.PERSON_OR_GROUP:
        raise BadInput(f"{key.name} limits each {'person' if key.per is Per.PERSON else 'run'}, so it has no total.")
    if is_total and scope.kind not in ("team", "project"):
        raise BadInput(f"{name} caps a team's or project's members together, so it needs --team or --project.")
    if key.per is Per.PERSON and scope.kind == "project":
        raise BadInput(f"{name} caps {key.help}, whatever their project. Use --user, --team or --default.")
    text = text.strip().lower()
    if text == "inherit":
        return None
    try:
        return Setting(None if text in ("none", "unlimited") else Fraction(key.kind.parse(text)))
    except BadInput as error:
        raise BadInput(f"{name}: {error}") from None
