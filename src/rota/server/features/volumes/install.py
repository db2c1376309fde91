"""Adds volumes to a server."""

from rota.model.storage.volumes import Volume
from rota.server.core.core import Core
from rota.server.features.volumes import routes
from rota.server.features.volumes.attachments import Attachments
from rota.server.features.volumes.service import Volumes
from rota.server.people.directory import Directory
from rota.server.pools.registry import Pools
from rota.server.quotas.ledger import Ledger
from rota.server.quotas.limits import Limits
from rota.server.scheduler.service import Scheduler


def install(core: Core) -> None:
    hooks = core.hooks
    attachments = core.add(Attachments(core.store, core.live))
    volumes = core.add(
        Volumes(
            attachments,
            core.live,
            core[Directory],
            core[Pools],
            core[Limits],
            core[Ledger],
            hooks.stored_requests,
            core.audit,
        )
    )
    hooks.choose_pool.add(attachments.choose_pool)
    hooks.validate_start.add(attachments.validate_start)
    hooks.unreachable_nodes.add(attachments.unreachable_nodes)
    hooks.extend_launch.add(attachments.extend_launch)
    hooks.explain_lost_mount.add(attachments.explain_lost_mount)
    hooks.blocks_removal.add(attachments.blocks_removal)
    hooks.limit_in_use.add(attachments.limit_in_use)
    hooks.on_rules_changed.add(volumes.wake)
    hooks.checks.add(volumes.checks)
    hooks.loops.add(volumes.run)
    core.store.journal.watch((Volume,), lambda _: core[Scheduler].wake())
    core.store.journal.watch((Volume,), lambda _: volumes.wake())
    core.add_routes(routes.router)
