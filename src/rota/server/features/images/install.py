"""Adds images, and the containers that are made of them, to a server."""

from rota.server.core.core import Core
from rota.server.features.images import routes
from rota.server.features.images.builds import Builds
from rota.server.features.images.containers import Containers
from rota.server.features.images.service import Images
from rota.server.people.directory import Directory
from rota.server.pools.registry import Pools
from rota.server.runs.submit.service import Submissions


def install(core: Core) -> None:
    store, live, pools = core.store, core.live, core[Pools]
    images = core.add(Images(store, live, pools, core[Directory], core.hooks.stored_requests, core.audit))
    builds = core.add(Builds(images, live, core[Submissions], core[Directory], core.audit))
    containers = Containers(live, pools, store.journal, core.spawn)
    core.hooks.validate_grant.add(images.validate_grant)
    core.hooks.extend_launch.add(images.extend_launch)
    core.hooks.validate_submit.add(builds.validate_submit)
    core.hooks.validate_requeue.add(builds.validate_requeue)
    core.hooks.extend_launch.add(builds.extend_launch)
    core.hooks.run_links.add(builds.link)
    core.hooks.image_bytes.add(images.bytes_of)
    core.hooks.loops.add(images.keep_pruning)
    core.hooks.on_team_removed.add(images.on_team_removed)
    core.hooks.loops.add(containers.keep_sweeping)
    core.add_routes(routes.router)
    core.add_pages(f"{__package__}.pages")
