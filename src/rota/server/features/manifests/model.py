"""What `rota apply` takes: things that should exist, each as it should be."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from rota.model.computes import Compute
from rota.model.errors import BadInput, quoted
from rota.model.limits import DEFAULT, LimitSet, Scope
from rota.model.people import Team
from rota.model.pools import Pool
from rota.server.core.store.records import setting
from rota.server.features.services.model import Depot, QueryCluster, Service
from rota.server.features.workflows.model import Workflow


class Type(StrEnum):
    """In the order in which they are applied: each may refer to those above it."""

    TEAM = "team"
    POOL = "pool"
    COMPUTE = "compute"
    LIMITS = "limits"
    DEPOT = "depot"
    CLUSTER = "cluster"
    SERVICE = "service"
    WORKFLOW = "workflow"


@setting("header", key="key")
@dataclass(frozen=True, slots=True)
class Header:
    type: Type
    name: str
    version: str = "v1"
    description: str | None = None
    tags: tuple[str, ...] = ()
    owner: str | None = None  # a note on whom to ask; it grants nothing
    layer: str | None = None
    user: str | None = None  # whose it is, for a type that belongs to whoever applies it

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
    """How a resource that is made of runs is doing."""

    state: str
    summary: str = ""
    parts: tuple[Part, ...] = ()
    warning: str = ""


Body = Compute | Pool | TeamManifest | LimitSet | Depot | QueryCluster | Service | Workflow


@dataclass(frozen=True, slots=True)
class Manifest:
    header: Header
    body: Body
    # Where the whole ("") and each key of the body, such as "dag.0.name", were written: "site.yaml, line 3".
    places: Mapping[str, str] = field(default_factory=dict, compare=False)
    warnings: tuple[str, ...] = field(default=(), compare=False)  # on what its file has that is ignored

    def place(self, key: str = "") -> str:
        """Of that key, or of the nearest that holds it."""
        while key and key not in self.places:
            key = key.rpartition(".")[0]
        return self.places.get(key, str(self.header))


def scope_named(name: str) -> Scope:
    """Limits are named for whom they apply to."""
    kind, _, whose = name.partition("-")
    if name != DEFAULT.kind and not (whose and kind in ("user", "team", "project")):
        raise BadInput(f"{quoted(name)} names nobody. Name limits default, user-NAME, team-NAME or project-NAME.")
    return Scope(kind, whose)


def name_of(scope: Scope) -> str:
    return f"{scope.kind}-{scope.name}" if scope.name else scope.kind
