"""The bodies of pools, teams and limits, whose keys are those of their commands."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, create_model

from rota.formats.manifests.documents import Document, Path
from rota.formats.manifests.schemas import Schema, Some, Text, at, check
from rota.model.aliases import parse_aliases
from rota.model.limits import KEYS, TOTAL, TOTAL_KEYS, LimitSet, parse_setting
from rota.model.manifests import Roster, scope_named
from rota.model.people import Team
from rota.model.pools import DEFAULT_POOL, Backfill, Order, Pool, Reclaim


class TeamBody(Schema):
    weight: Annotated[float, Field(ge=0.001, le=1_000_000)] = 1
    priority: Annotated[int, Field(ge=-1_000_000, le=1_000_000)] = 0
    aliases: Some[Text] = []  # noqa: RUF012
    members: Some[Text] | None = None


class PoolBody(BaseModel):
    """The keys of `rota pool set`. An engine has more of its own."""

    engine: str | None = None
    order: Order | None = None
    backfill: Backfill | None = None
    depth: int | None = None
    reclaim: Reclaim | None = None
    reclaim_jobs: bool | None = None
    teams: list[str] = []
    aliases: list[str] = []
    budget: str | None = None
    price: dict[str, Any] = {}
    image: str | None = None
    setup: str | None = None


def _with_keys(name: str, keys: Iterable[str], **others: Any) -> type[BaseModel]:
    fields: dict[str, Any] = dict.fromkeys(keys, (str, "none"))
    return create_model(name, __config__=ConfigDict(extra="forbid"), **fields, **others)


_Totals = _with_keys("Totals", (name.removeprefix(TOTAL) for name in TOTAL_KEYS))
LimitsBody = _with_keys("Limits", [*KEYS, *TOTAL_KEYS], total=(_Totals, None))


def read_team(name: str, body: Any, document: Document) -> Roster:
    given = check(TeamBody, body, document, ("team",))
    with at(document, ("team", "aliases")):
        aliases = parse_aliases(",".join(given.aliases))
    members = None if given.members is None else tuple(sorted(set(",".join(given.members).replace(",", " ").split())))
    return Roster(Team(name, given.weight, given.priority, aliases), members)


def write_team(roster: Roster) -> dict[str, Any]:
    team = roster.team
    body: dict[str, Any] = {"weight": f"{team.weight:.15g}", "priority": str(team.priority)}
    body |= {"aliases": list(team.aliases)} if team.aliases else {}
    return body if roster.members is None else body | {"members": list(roster.members)}


def read_pool(name: str, body: Any, document: Document) -> Pool:
    settings = {key: (path, text) for key, path, text in _flatten(body, document, ("pool",))}
    if "engine" not in settings and name != DEFAULT_POOL:
        raise document.error(("pool",), "engine is missing. `rota template pool` prints an example.")
    pool = Pool(name, engine=settings.pop("engine", ((), DEFAULT_POOL))[1])
    for key, (path, text) in settings.items():
        with at(document, path):
            pool = pool.with_setting(key, text)
    return pool


def write_pool(pool: Pool) -> dict[str, Any]:
    return {"engine": pool.engine, **pool.settings()}


def read_limits(name: str, body: Any, document: Document) -> LimitSet:
    with at(document, ("name",)):
        scope = scope_named(name)
    settings = {}
    for key, path, text in _flatten(body, document, ("limits",)):
        with at(document, path):
            settings[key] = parse_setting(scope, key, text)
    return LimitSet(scope, {key: setting for key, setting in settings.items() if setting})


def _flatten(value: Any, document: Document, path: Path) -> Iterator[tuple[str, Path, str]]:
    """`price: {gpu: 2}` is `price.gpu: 2`, and a list is its items with commas between."""
    if isinstance(value, dict):
        for key, each in value.items():
            yield from _flatten(each, document, (*path, key))
        return
    items = value if isinstance(value, list) else [value]
    if len(path) == 1 or not all(isinstance(item, str) for item in items):
        need = "a value" if len(path) > 1 else "keys and values, indented below it, with a space after each colon"
        raise document.error(path, f"{str(path[-1])[:60]} needs {need}.")
    yield ".".join(map(str, path[1:])), path, ",".join(items) or "none"
