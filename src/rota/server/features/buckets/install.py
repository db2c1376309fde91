"""Adds buckets to a server."""

from rota.server.core.core import Core
from rota.server.core.hooks import Phase
from rota.server.core.store.vault import Vault
from rota.server.features.buckets import routes
from rota.server.features.buckets.objects import Rclone
from rota.server.features.buckets.service import Buckets
from rota.server.people.directory import Directory
from rota.server.settings import Settings


def install(core: Core) -> None:
    directory, home = core[Directory], core.home
    stored, shared = core.hooks.stored_requests, core[Settings].shared
    buckets = core.add(Buckets(core.store, Vault(home), Rclone(home), directory, core.live, stored, core.audit, shared))
    core.hooks.validate_start.add(buckets.validate_start)
    # A workspace can be a bucket, so the launch must have all its mounts by then.
    core.hooks.extend_launch.add(buckets.extend_launch, Phase.LATE)
    core.hooks.explain_lost_mount.add(buckets.explain_lost_mount)
    core.hooks.blocks_removal.add(buckets.blocks_removal)
    core.hooks.checks.add(buckets.checks)
    core.add_routes(routes.router)
