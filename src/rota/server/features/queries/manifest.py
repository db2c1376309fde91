"""The formats of depot and query cluster manifests, in the shapes that DataOS gave them."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from rota.model.errors import BadInput, quoted
from rota.model.storage.buckets import checked_bucket_name, inner_path
from rota.model.units import parse_span
from rota.model.words import format_duration
from rota.server.features.manifests.formats.documents import Document
from rota.server.features.manifests.formats.files import Format
from rota.server.features.manifests.formats.schemas import Schema, Some, Text, check, filled, parsed
from rota.server.features.manifests.formats.specs import Resources, write_amounts
from rota.server.features.manifests.model import Type
from rota.server.features.queries.model import DEFAULT_CLUSTER, Depot, QueryCluster

_MAX_DEPOTS = 24
_MAX_ENGINES = 16


def _depot_named(address: str) -> str:
    if not (match := re.fullmatch(r"(?:dataos://)?([a-z0-9-]{1,48})(?::default)?/?", address.strip())):
        raise BadInput(f"{quoted(address)} is not a depot's address. Write it like dataos://results.")
    return match[1]


class DepotBody(Schema):
    bucket: Annotated[str, parsed(lambda text: checked_bucket_name(text.strip()))]
    path: Annotated[str, parsed(lambda text: inner_path(text.strip()))] = ""


class _Address(Schema):
    address: Annotated[str, parsed(_depot_named)]


def _addresses(value: object) -> object:
    """Accept a depot's bare name in place of `address: NAME`."""
    if not isinstance(value, list):
        return value
    return [{"address": each} if isinstance(each, str) else each for each in value]


class _Minerva(Schema):
    ignored = ("debug",)

    replicas: Annotated[int, Field(ge=1, le=_MAX_ENGINES)] = 1
    resources: Resources = Resources()
    depots: Annotated[Some[_Address], BeforeValidator(_addresses)] = []  # noqa: RUF012
    idle_timeout: Annotated[int, parsed(parse_span), Field(ge=1)] = DEFAULT_CLUSTER.idle


class ClusterBody(Schema):
    compute: Text = DEFAULT_CLUSTER.compute
    type: Literal["minerva"] = "minerva"
    minerva: _Minerva = _Minerva()


def read_depot(name: str, body: Any, document: Document) -> Depot:
    given = check(DepotBody, body, document, ("depot",))
    return Depot(name, given.bucket, given.path)


def write_depot(depot: Depot) -> dict[str, Any]:
    return filled({"bucket": depot.bucket, "path": depot.folder})


def read_cluster(name: str, body: Any, document: Document) -> QueryCluster:
    given = check(ClusterBody, body, document, ("cluster",))
    engines, here = given.minerva, ("cluster", "minerva")
    asked, most = engines.resources.requests, engines.resources.limits
    if asked.gpu or most.gpu:
        raise document.error((*here, "resources"), "queries do not use GPUs. Take out gpu.")
    if len(depots := tuple(dict.fromkeys(each.address for each in engines.depots))) > _MAX_DEPOTS:
        raise document.error((*here, "depots"), f"a cluster can have {_MAX_DEPOTS} depots. Make a second one.")
    cpus, memory = most.cpu or asked.cpu, most.memory or asked.memory
    return QueryCluster(name, given.compute, engines.replicas, cpus, memory, depots, engines.idle_timeout)


def write_cluster(cluster: QueryCluster) -> dict[str, Any]:
    engines = {
        "replicas": str(cluster.replicas),
        "resources": filled({"limits": write_amounts(cluster.millicpus, cluster.memory)}),
        "depots": [{"address": f"dataos://{name}"} for name in cluster.depots],
        "idleTimeout": format_duration(cluster.idle),
    }
    return {"compute": cluster.compute, "minerva": filled(engines)}


FORMATS = {
    Type.DEPOT: Format(read_depot, write_depot, DepotBody),
    Type.CLUSTER: Format(read_cluster, write_cluster, ClusterBody),
}
