"""Adds images, and the containers that are made of them, to a server."""

from rota.server.core.core import Core
from rota.server.features.images import routes
from rota.server.features.images.builds import Builds
from rota.server.features.images.containers import Containers
from rota.server.features.images.service import Images
from rota.server.people.directory import Directory
from rota.server.pools.registry import Pools
from rota.server.quotas.limits import Limits


def install(core: Core) -> None:
    store, live, pools = core.store, core.live, core[Pools]
    images = core.add(
        Images(store, live, pools, core[Directory], core[Limits], core.hooks.stored_requests, core.audit, core.spawn)
    )
    core.add(Builds(images, core.spawn))
    containers = Containers(live, pools, store.journal, core.spawn)
    core.hooks.validate_grant.add(images.validate_grant)
    core.hooks.extend_launch.add(images.extend_launch)
    core.hooks.on_team_removed.add(images.on_team_removed)
    core.hooks.loops.add(containers.keep_sweeping)
    core.add_routes(routes.router)
    core.add_pages(f"{__package__}.pages")
