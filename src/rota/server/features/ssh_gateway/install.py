"""Adds SSH keys, and the routes that lead into a run, to a server."""

from rota.server.core.core import Core
from rota.server.features.ssh_gateway import routes
from rota.server.features.ssh_gateway.service import Keys
from rota.server.people.directory import Directory


def install(core: Core) -> None:
    core.add(Keys(core.store, core[Directory], core.audit))
    core.add_routes(routes.router)
