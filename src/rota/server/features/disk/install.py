"""Adds the disk guard, `rota storage` and log removal to a server. It needs notifications, volumes and workspaces."""

from rota.model.limits import LimitSet
from rota.model.people import Person
from rota.server.attempts.service import Attempts
from rota.server.core.core import Core
from rota.server.core.hooks import Phase
from rota.server.features.disk import routes
from rota.server.features.disk.guard import GuardListener
from rota.server.features.disk.limit import StorageLimit
from rota.server.features.disk.logs import LogRemoval, Retention
from rota.server.features.disk.usage import StorageUsage
from rota.server.features.notifications.service import Notifications
from rota.server.features.volumes.attachments import Attachments
from rota.server.features.workspaces.service import Workspaces
from rota.server.people.directory import Directory
from rota.server.pools.registry import Pools
from rota.server.quotas.limits import Limits
from rota.server.runs.arrays import Arrays
from rota.server.settings import Settings


def install(core: Core) -> None:
    home, store, live, hooks = core.home, core.store, core.live, core.hooks
    directory, limits, notifications = core[Directory], core[Limits], core[Notifications]
    listener = GuardListener(live, core[Pools], notifications)
    usage = StorageUsage(
        home,
        store,
        directory,
        limits,
        core[Workspaces],
        core[Attachments],
        listener.guard,
        hooks.image_bytes,
        core.spawn,
    )
    limit = StorageLimit(live, directory, limits, core.add(usage), core[Attempts], notifications)
    retention = core.add(Retention(home, live, core[Settings].keep_logs))
    core.add(LogRemoval(home, store, core[Arrays], directory, core.audit))
    hooks.before_submit.add(limit.before_submit)
    hooks.validate_start.add(listener.validate_start)
    hooks.validate_start.add(limit.validate_start)
    hooks.explain_running.add(listener.explain_running)
    hooks.explain_running.add(limit.explain_running)
    hooks.limit_in_use.add(usage.limit_in_use)
    hooks.checks.add(usage.checks, Phase.EARLY)
    hooks.loops.add(retention.run)
    hooks.loops.add(limit.run)
    hooks.loops.add(listener.run)
    store.journal.watch((Person, LimitSet), lambda _: limit.wake())
    core.add_routes(routes.router)
    core.add_pages(f"{__package__}.pages")
