"""Stores the limits that admins set, and lists those that apply to a person."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from enum import StrEnum
from fractions import Fraction

from rota.model.errors import BadInput
from rota.model.limits import KEYS, LimitSet, Override, Scope, Setting, parse_setting
from rota.model.people import Person, Principal
from rota.model.words import format_duration
from rota.server.core.audit import Audit
from rota.server.core.permissions import require_admin
from rota.server.core.store.collection import Collection
from rota.server.core.store.store import Store
from rota.server.people.directory import Directory
from rota.server.quotas.policy import Limit, Rules


class Term(StrEnum):
    """Whether a limit stands for good, or overrides the standing one until it expires."""

    STANDING = "standing"
    TEMPORARY = "temporary"

    @classmethod
    def of(cls, limit: Limit) -> "Term":
        return cls.TEMPORARY if limit.until else cls.STANDING


class Limits:
    def __init__(self, store: Store, directory: Directory, audit: Audit, shared: bool = False) -> None:
        self._sets: Collection[Scope, LimitSet] = Collection(store, LimitSet)
        self._directory, self._audit, self._shared = directory, audit, shared
        directory.on_user_renamed.append(self._rename_user)

    def __iter__(self) -> Iterator[LimitSet]:
        return iter(self._sets.values())

    def rules(self, now: float) -> Rules:
        return Rules(self._sets, now, self._shared)

    def next_expiry(self, now: float) -> float | None:
        ends = (override.until for each in self._sets.values() for override in each.overrides.values())
        return min((end for end in ends if end > now), default=None)

    async def change(
        self, principal: Principal, scope: Scope, typed: Mapping[str, str], lasts: int | None, only: Term | None = None
    ) -> None:
        """Apply all of the settings or none. With `lasts`, the earlier ones return after that many seconds.

        Without it, a setting also ends the override of its key. `only` changes one of the two and leaves the other.
        """
        require_admin(principal, "set limits")
        if lasts == 0:
            raise BadInput("An override must last for some time. For good, give no duration.")
        if lasts and only is Term.STANDING:
            raise BadInput("A standing limit does not expire, so give no duration.")
        parsed = {key: parse_setting(scope, key, text) for key, text in typed.items()}
        if any(parsed.values()) or scope not in self._sets:  # a removed user's limits can still be unset
            self._directory.require(scope)
        now, old = time.time(), self._sets.get(scope, LimitSet(scope))
        settings = dict(old.settings)
        overrides = {key: each for key, each in old.overrides.items() if each.until > now}
        for key, setting in parsed.items():
            if lasts or only is Term.TEMPORARY:
                _override(overrides, key, setting, lasts and now + lasts)
                continue
            if setting:
                settings[key] = setting
            else:
                settings.pop(key, None)
            if not only:
                overrides.pop(key, None)
        self._sets.put(LimitSet(scope, settings, overrides))
        detail = {**typed, "for": lasts and format_duration(lasts), "only": None if lasts else only}
        await self._audit.record(principal, "limits set", scope, detail)

    def forget(self, scope: Scope) -> None:
        self._sets.discard(scope)

    def _rename_user(self, old: str, new: str) -> None:
        if limits := self._sets.get(Scope("user", old)):
            self._sets.discard(limits.scope)
            self._sets.put(replace(limits, scope=Scope("user", new)))

    def of(self, person: Person) -> Iterator[Limit]:
        """Yield a person's own limit of each key, and then those that are set for their teams and projects."""
        rules = self.rules(time.time()).for_gpu_reservations()
        yield from (rules.personal(person, key) for key in KEYS)
        projects = self._directory.projects_open_to(person)
        places = [(team, None) for team in person.teams] + [(None, project.name) for project in projects]
        for team, project in places:
            for key in KEYS:
                *shared, _personal = rules.on_run(person, team, project, key)
                yield from (each for each in shared if each.source)

    def everything(self, principal: Principal) -> list[Limit]:
        """Return every setting and unexpired override, as it was made."""
        require_admin(principal, "list everyone's limits")
        now, found = time.time(), list[Limit]()
        for scope, each in sorted(self._sets.items()):
            values: list[tuple[str, Fraction | None, float | None]]
            values = [(key, setting.value, None) for key, setting in each.settings.items()]
            values += [(key, over.value, over.until) for key, over in each.overrides.items() if over.until > now]
            found += [Limit(key, scope, value, scope, until) for key, value, until in values]
        return found


def _override(overrides: dict[str, Override], key: str, setting: Setting | None, until: float | None) -> None:
    """Set a key's override, or with no setting, end it. With no `until`, it keeps the end that it has."""
    if not setting and until:
        raise BadInput(f"{key}=inherit cannot expire. Give the value that it should have meanwhile.")
    if not setting:
        overrides.pop(key, None)
    elif until or key in overrides:
        overrides[key] = Override(setting.value, until or overrides[key].until)
    else:
        raise BadInput(f"{key} has no temporary limit. To make one, say how long it lasts with --for.")
