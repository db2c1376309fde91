"""Adds `rota query` to a server. It needs buckets, manifests and services."""

from rota.server.core.core import Core
from rota.server.features.buckets.service import Buckets
from rota.server.features.manifests.formats.files import Formats
from rota.server.features.manifests.model import Type
from rota.server.features.manifests.service import Resources
from rota.server.features.queries import manifest, routes
from rota.server.features.queries.clusters import Depots, QueryClusters
from rota.server.features.queries.service import Queries
from rota.server.features.services.replicas import Groups
from rota.server.people.directory import Directory
from rota.server.pools.computes import Computes
from rota.server.runs.submit.service import Submissions


def install(core: Core) -> None:
    depots = Depots(core.store, core[Buckets])
    clusters = QueryClusters(core.store, depots, core[Computes], core[Directory])
    queries = core.add(Queries(clusters, depots, core[Groups], core[Submissions], core.live, core[Directory]))
    core[Formats].add(manifest.FORMATS)
    core[Resources].add_kind(Type.DEPOT, depots)
    core[Resources].add_kind(Type.CLUSTER, clusters)
    core.hooks.after_pools_heard.add(queries.restore)
    core.hooks.loops.add(queries.keep_reviewing)
    core.add_routes(routes.router)
