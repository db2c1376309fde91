"""Works out which limits apply to whom, and refuses what could never be within them."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

from rota.model.errors import Refused
from rota.model.limits import DEFAULT, TOTAL, LimitSet, Scope, key_of, label_of
from rota.model.people import Person
from rota.model.requests import Grant, Kind, Request
from rota.model.words import GPU_RESERVATIONS

# Built-in limits, which apply until an admin sets these keys. The first are for shared servers only.
_FOR_GPU_RESERVATIONS = {"idle_timeout": Fraction(2 * 3600), "max_runtime": Fraction(72 * 3600)}
_FOR_RENTED_MACHINES = {"idle_timeout": Fraction(3600)}  # on any server


class Limit(NamedTuple):
    """One limit as it applies to one scope. A value of None is no limit."""

    key: str  # as it was set, so with `total.` where it caps a group
    scope: Scope  # whose runs it counts
    value: Fraction | None = None
    source: Scope | None = None  # where it was set; None if nowhere
    until: float | None = None

    @property
    def label(self) -> str:
        return label_of(self.key)

    @property
    def amount(self) -> str:
        """Its value in words, as in "2 CPUs"."""
        return "none" if self.value is None else key_of(self.key).say(self.value)

    @property
    def typed(self) -> str:
        """Its exact value, as it would be typed."""
        return "none" if self.value is None else key_of(self.key).write(self.value)

    def __str__(self) -> str:
        return f"{self.amount} ({self.key}, set for {'everyone' if self.source == DEFAULT else self.source})"


class Rules:
    """The limits in force at one moment."""

    def __init__(self, sets: Mapping[Scope, LimitSet], now: float, shared: bool = False) -> None:
        self._sets, self._now, self._shared = sets, now, shared
        self._built_in: Mapping[str, Fraction] = {}

    def for_gpu_reservations(self) -> "Rules":
        rules = Rules(self._sets, self._now, self._shared)
        rules._built_in = _FOR_GPU_RESERVATIONS if self._shared else {}
        return rules

    def for_rented_machines(self) -> "Rules":
        rules = Rules(self._sets, self._now, self._shared)
        rules._built_in = {**self._built_in, **_FOR_RENTED_MACHINES}
        return rules

    @property
    def has_any(self) -> bool:
        return bool(self._sets or self._built_in)

    def seconds(self, person: Person, grant: Grant, key: str) -> int | None:
        """Return the shortest of a run's limits of this key."""
        values = (limit.value for limit in self.on_run(person, grant.team, grant.project, key))
        return min((int(value) for value in values if value is not None), default=None)

    def personal(self, person: Person, key: str) -> Limit:
        """Return a person's own limit, or else the most generous of their teams', or else the default."""
        scope = Scope("user", person.name)
        teams = [found for team in person.teams if (found := self._set_for(Scope("team", team), key, scope))]
        most_generous = max(teams, key=lambda limit: (limit.value is None, limit.value or 0), default=None)
        unset = Limit(key, scope, self._built_in.get(key), Scope(GPU_RESERVATIONS) if key in self._built_in else None)
        return self._set_for(scope, key, scope) or most_generous or self._set_for(DEFAULT, key, scope) or unset

    def shared(self, scope: Scope, key: str) -> Limit:
        """Return the limit on a team, a project, or one member of a project."""
        if scope.kind == "member":
            return self._set_for(Scope("project", scope.name.partition("/")[0]), key, scope) or Limit(key, scope)
        return self._set_for(scope, TOTAL + key, scope) or Limit(TOTAL + key, scope)

    def on_run(self, person: Person, team: str | None, project: str | None, key: str) -> Iterator[Limit]:
        """Yield every limit of one key that a run is under, in the order in which their scopes pay."""
        if project:
            yield self.shared(Scope("project", project), key)
            yield self.shared(Scope.member(project, person.name), key)
        if team:
            yield self.shared(Scope("team", team), key)
        yield self.personal(person, key)

    def _set_for(self, source: Scope, key: str, scope: Scope) -> Limit | None:
        if not (limits := self._sets.get(source)):
            return None
        if (override := limits.overrides.get(key)) and override.until > self._now:
            return Limit(key, scope, override.value, source, override.until)
        setting = limits.settings.get(key)
        return Limit(key, scope, setting.value, source) if setting else None


def within_limits(request: Request, grant: Grant, person: Person, rules: Rules) -> Grant:
    """Return the grant with what Rota chose cut to fit the limits. Refuse what was asked for and could never fit."""
    if request.kind is Kind.RESERVATION and grant.shape.gpus.count:
        rules = rules.for_gpu_reservations()
    if not rules.has_any:
        return grant

    def tightest(key: str, asked: int | Fraction | None) -> Fraction | None:
        """Return the lowest limit of this key, and refuse the run if `asked` is over it."""
        limits = [each for each in rules.on_run(person, grant.team, grant.project, key) if each.value is not None]
        limit = min(limits, key=lambda each: each.value or 0, default=None)
        if limit and limit.value is not None and asked is not None and asked > limit.value:
            raise _refusal(limit, Fraction(asked))
        return limit.value if limit else None

    shape, nodes = grant.shape, grant.shape.nodes
    tightest("runs", 1)
    tightest("slots_per_run", shape.gpus.count * nodes)
    tightest("gpueq", None if request.preemptible else grant.gpueq)
    if cpus := tightest("cpus", (request.millicpus or 1) * nodes):
        shape = replace(shape, millicpus=min(shape.millicpus, cpus // nodes))
    if memory := tightest("memory", (request.memory or 1) * nodes):
        shape = replace(shape, memory=min(shape.memory, memory // nodes))
    runtime = tightest("max_runtime", request.time)
    return replace(grant, shape=shape, time=grant.time or (int(runtime) if runtime else None))


def _refusal(limit: Limit, asked: Fraction) -> Refused:
    hint = "Ask for less, or ask an admin to raise it."
    if limit.key.endswith("gpueq"):
        hint = "Ask for fewer, add --preemptible to borrow idle GPUs, or ask an admin to raise it."
    return Refused(f"This needs {key_of(limit.key).say(asked)}, and the limit is {limit}.\n{hint}")
