"""Adds registry logins, and the site's registry, to a server."""

from rota.server.core.core import Core
from rota.server.core.store.vault import Vault
from rota.server.features.images.service import Images
from rota.server.features.registries import routes
from rota.server.features.registries.service import Registries
from rota.server.features.registries.site import Publisher
from rota.server.people.directory import Directory
from rota.server.pools.registry import Pools
from rota.server.settings import Settings


def install(core: Core) -> None:
    registries = core.add(Registries(core.store, Vault(core.home), core[Directory], core.audit))
    publisher = Publisher(core[Settings].registry, registries, core[Images], core[Pools], core[Directory], core.spawn)
    core.hooks.validate_grant.add(publisher.validate_grant)
    core.hooks.extend_launch.add(registries.extend_launch)
    core.hooks.extend_launch.add(publisher.extend_launch)
    core.hooks.on_team_removed.add(registries.on_team_removed)
    core.add_routes(routes.router)
    core.add_pages(f"{__package__}.pages")
