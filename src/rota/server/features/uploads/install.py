"""Adds shipped folders to a server."""

from functools import partial

from rota.server.core.core import Core
from rota.server.features.uploads import routes
from rota.server.features.uploads.service import Uploads
from rota.server.pools.registry import Pools


def install(core: Core) -> None:
    uploads = core.add(Uploads(core.home, core.live))
    core.hooks.validate_batch.add(partial(uploads.require_folders, core[Pools]))
    core.hooks.validate_requeue.add(uploads.require_parcel)
    core.hooks.extend_launch.add(uploads.added_to)
    core.hooks.loops.add(uploads.keep_sweeping)
    core.add_routes(routes.router)
