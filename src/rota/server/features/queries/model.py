"""Depots, query clusters, and the formats of a query's output."""

from dataclasses import dataclass
from enum import StrEnum

from rota.model.pools import QUERY_DEFAULT
from rota.server.core.store.records import setting

DEPOTS = "/depots"  # the folder in which a query sees each depot, under its name


@setting("depot", key="name")
@dataclass(frozen=True, slots=True)
class Depot:
    """A name for a bucket, or for a folder in one. It gives nobody the right to read that."""

    name: str
    bucket: str
    folder: str = ""


@dataclass(frozen=True, slots=True)
class QueryCluster:
    """The shape of the query engines that each of its callers is given."""

    name: str
    compute: str = QUERY_DEFAULT
    replicas: int = 1
    millicpus: int | None = None
    memory: int | None = None
    depots: tuple[str, ...] = ()
    idle: int = 900  # seconds for which an engine stays warm


DEFAULT_CLUSTER = QueryCluster("default")


@setting("cluster", key="cluster.name")
@dataclass(frozen=True, slots=True)
class StoredQueryCluster:
    cluster: QueryCluster
    owner: int


class Output(StrEnum):
    """How a query's rows are written."""

    CSV = "csv"
    JSON = "json"
    TABLE = "table"  # CSV, with NULL spelt out
