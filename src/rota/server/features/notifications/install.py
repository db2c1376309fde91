"""Adds notifications to a server."""

from rota.server.core.core import Core
from rota.server.features.notifications import routes
from rota.server.features.notifications.outbox import Outbox
from rota.server.features.notifications.service import Notifications
from rota.server.people.directory import Directory
from rota.server.pools.registry import Pools
from rota.server.quotas.ledger import Ledger
from rota.server.settings import Settings


def install(core: Core) -> None:
    outbox = Outbox(core[Settings].channels, core.store, core.spawn)
    notifications = Notifications(core.store, core.live, core[Directory], core[Pools], core[Ledger], core.audit, outbox)
    core.add(notifications)
    core.hooks.before_runs_restored.add(outbox.restore)
    core.hooks.on_warning.add(notifications.warn)
    core.hooks.checks.add(notifications.checks)
    core.add_routes(routes.router)
