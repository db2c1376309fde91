"""Adds shipped folders to a server."""

from rota.server.core.core import Core
from rota.server.features.uploads import routes
from rota.server.features.uploads.service import Uploads
from rota.server.pools.registry import Pools


def install(core: Core) -> None:
    uploads = core.add(Uploads(core.home, core.live, core[Pools]))
    core.hooks.validate_batch.add(uploads.validate_batch)
    core.hooks.validate_requeue.add(uploads.validate_requeue)
    core.hooks.extend_launch.add(uploads.extend_launch)
    core.hooks.loops.add(uploads.keep_sweeping)
    core.add_routes(routes.router)
