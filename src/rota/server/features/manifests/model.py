"""Manifests, which `rota apply` takes: each describes a resource that should exist."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from rota.model.errors import BadInput, quoted
from rota.model.limits import DEFAULT, Scope
from rota.model.people import Team
from rota.server.core.store.records import setting
from rota.wire.manifests import Type as Type


@setting("header", key="key")
@dataclass(frozen=True, slots=True)
class Header:
    """The keys that every manifest has above its body."""

    type: Type
    name: str
    version: str = "v1"
    description: str | None = None
    tags: tuple[str, ...] = ()
    owner: str | None = None  # only a note on whom to ask; it grants nothing
    layer: str | None = None
    user: str | None = None  # who applied it, for the types that belong to whoever applies them

    @property
    def key(self) -> tuple[Type, str]:
        return self.type, self.name

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


@dataclass(frozen=True, slots=True)
class TeamManifest:
    team: Team
    members: tuple[str, ...] | None = None  # None leaves them to `rota user set`


@dataclass(frozen=True, slots=True)
class Part:
    """A step of a workflow, or a replica of a service."""

    name: str
    state: str
    run: int | None = None
    reason: str = ""


@dataclass(frozen=True, slots=True)
class Status:
    """The state of a resource that is made of runs."""

    state: str
    summary: str = ""
    parts: tuple[Part, ...] = ()
    warning: str = ""


@dataclass(frozen=True, slots=True)
class Manifest:
    header: Header
    body: Any  # the value that its type's `Format` reads, such as a `Pool`
    # Where the whole ("") and each key of the body, such as "dag.0.name", were written: "site.yaml, line 3".
    places: Mapping[str, str] = field(default_factory=dict, compare=False)
    warnings: tuple[str, ...] = field(default=(), compare=False)  # about the keys that are ignored

    def place(self, key: str = "") -> str:
        """Return the file and line of a key of the body, or of the nearest key that contains it."""
        while key and key not in self.places:
            key = key.rpartition(".")[0]
        return self.places.get(key, str(self.header))


def scope_named(name: str) -> Scope:
    """Return the scope that a limits manifest applies to, from its name, such as `team-vision`."""
    kind, _, whose = name.partition("-")
    if name != DEFAULT.kind and not (whose and kind in ("user", "team", "project")):
        raise BadInput(f"{quoted(name)} names nobody. Name limits default, user-NAME, team-NAME or project-NAME.")
    return Scope(kind, whose)


def name_of(scope: Scope) -> str:
    """Return the name of the limits manifest for a scope."""
    return f"{scope.kind}-{scope.name}" if scope.name else scope.kind
