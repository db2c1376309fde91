"""The formats of team, pool, limits and compute manifests.

Teams, pools and limits have the keys of their commands. A compute has the shape that DataOS gave it.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, create_model, model_validator

from rota.model.errors import BadInput, quoted
from rota.model.limits import KEYS, TOTAL, TOTAL_KEYS, LimitSet, parse_setting
from rota.model.people import Team
from rota.model.pools import (
    DEFAULT_POOL,
    HUB,
    Backfill,
    Compute,
    Effect,
    IdleStopRule,
    NodeChoice,
    Pool,
    Purpose,
    QueueOrder,
    Toleration,
    parse_aliases,
)
from rota.server.features.manifests.formats.documents import Document, Path
from rota.server.features.manifests.formats.schemas import Schema, Some, Text, at, check, filled, parsed
from rota.server.features.manifests.model import TeamManifest, scope_named


class TeamBody(Schema):
    weight: Annotated[float, Field(ge=0.001, le=1_000_000)] = 1
    priority: Annotated[int, Field(ge=-1_000_000, le=1_000_000)] = 0
    aliases: Some[Text] = []  # noqa: RUF012
    members: Some[Text] | None = None


class PoolBody(BaseModel):
    """The keys of `rota pool set`. An engine has more of its own."""

    engine: str | None = None
    order: QueueOrder | None = None
    backfill: Backfill | None = None
    depth: int | None = None
    reclaim: IdleStopRule | None = None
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


def read_team(name: str, body: Any, document: Document) -> TeamManifest:
    given = check(TeamBody, body, document, ("team",))
    with at(document, ("team", "aliases")):
        aliases = parse_aliases(",".join(given.aliases))
    members = None if given.members is None else tuple(sorted(set(",".join(given.members).replace(",", " ").split())))
    return TeamManifest(Team(name, given.weight, given.priority, aliases), members)


def write_team(manifest: TeamManifest) -> dict[str, Any]:
    team = manifest.team
    body: dict[str, Any] = {"weight": f"{team.weight:.15g}", "priority": str(team.priority)}
    if team.aliases:
        body["aliases"] = list(team.aliases)
    if manifest.members is not None:
        body["members"] = list(manifest.members)
    return body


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
    """Yield each setting as its dotted key, its path and its text.

    `price: {gpu: 2}` becomes `price.gpu: 2`, and a list becomes its items with commas between.
    """
    if isinstance(value, dict):
        for key, each in value.items():
            yield from _flatten(each, document, (*path, key))
        return
    items = value if isinstance(value, list) else [value]
    if len(path) == 1 or not all(isinstance(item, str) for item in items):
        need = "a value" if len(path) > 1 else "keys and values, indented below it, with a space after each colon"
        raise document.error(path, f"{str(path[-1])[:60]} needs {need}.")
    yield ".".join(map(str, path[1:])), path, ",".join(items) or "none"


_WORD = r"[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?"


def _matching(pattern: str, what: str) -> Any:
    def parse(text: str) -> str:
        if not re.fullmatch(pattern, text.strip(), re.ASCII):
            raise BadInput(f"{quoted(text)} is not {what}.")
        return text

    return parsed(parse)


_Key = Annotated[str, _matching(rf"([a-z0-9.-]{{1,253}}/)?{_WORD}", "a key. Write it like example.org/purpose")]
_Value = Annotated[str, _matching(f"({_WORD})?", "a label's value. Use up to 63 letters, digits and inner - _ .")]
_Resource = Annotated[str, _matching(rf"[a-z0-9.-]{{1,253}}/{_WORD}", "a resource. Write it like amd.com/gpu")]
_EMPTY_IS_NONE = parsed(lambda text: text or None)


class _Toleration(Schema):
    key: Annotated[_Key | None, _EMPTY_IS_NONE] = None
    operator: Literal["Equal", "Exists"] = "Equal"
    value: _Value = ""
    effect: Annotated[Effect | None, _EMPTY_IS_NONE] = None
    toleration_seconds: int | None = None

    @model_validator(mode="after")
    def _as_kubernetes_requires(self) -> Self:
        if self.operator == "Exists" and self.value:
            raise ValueError("with the operator Exists there can be no value. Take out one of them.")
        if self.operator == "Equal" and not self.key:
            raise ValueError("a toleration needs a key, unless its operator is Exists.")
        if self.toleration_seconds is not None and self.effect is not Effect.NO_EXECUTE:
            raise ValueError("tolerationSeconds needs the effect NoExecute.")
        return self

    def read(self) -> Toleration:
        value = self.value if self.operator == "Equal" else None
        return Toleration(self.key or "", value, self.effect, self.toleration_seconds)


class _NodePool(Schema):
    node_selector: dict[_Key, _Value | None] = {}  # noqa: RUF012
    tolerations: Some[_Toleration] = []  # noqa: RUF012


class ComputeBody(Schema):
    dataplane: Text = HUB
    purpose: Purpose
    resource: _Resource | None = None
    node_pool: _NodePool = _NodePool()


def read_compute(name: str, body: Any, document: Document) -> Compute:
    given = check(ComputeBody, body, document, ("compute",))
    selector = tuple(sorted((key, value or "") for key, value in given.node_pool.node_selector.items()))
    choice = NodeChoice(selector, tuple(each.read() for each in given.node_pool.tolerations))
    return Compute(name, given.purpose, given.dataplane, choice, given.resource)


def write_compute(compute: Compute) -> dict[str, Any]:
    choice = compute.nodes
    nodes = {"nodeSelector": dict(choice.selector), "tolerations": list(map(_write_toleration, choice.tolerations))}
    body = {"dataplane": compute.pool, "purpose": str(compute.purpose), "resource": compute.resource}
    return filled(body | {"nodePool": filled(nodes)})


def _write_toleration(toleration: Toleration) -> dict[str, Any]:
    return filled(
        {
            "key": toleration.key,
            "operator": "Exists" if toleration.value is None else "Equal",
            "value": toleration.value,
            "effect": str(toleration.effect or ""),
            "tolerationSeconds": None if toleration.seconds is None else str(toleration.seconds),
        }
    )
