"""Adds Prometheus metrics and the health check to a server."""

from rota.server.core.core import Core
from rota.server.features.monitoring import routes
from rota.server.features.monitoring.service import Gauges
from rota.server.pools.registry import Pools
from rota.server.quotas.ledger import Ledger
from rota.server.scheduler.queue import Queue


def install(core: Core) -> None:
    core.add(Gauges(core.live, core[Queue], core[Pools], core[Ledger], core.store.journal))
    core.add_routes(routes.router, prefix="")
