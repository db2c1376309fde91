"""Adds secrets to a server."""

from rota.server.core.core import Core
from rota.server.core.store.vault import Vault
from rota.server.features.secrets import routes
from rota.server.features.secrets.service import Secrets
from rota.server.people.directory import Directory


def install(core: Core) -> None:
    secrets = core.add(Secrets(core.store, Vault(core.home), core[Directory], core.hooks.stored_requests, core.audit))
    core.hooks.validate_submit.add(secrets.validate_submit)
    core.hooks.launch_variables.add(secrets.launch_variables)
    core.hooks.on_team_removed.add(secrets.on_team_removed)
    core.add_routes(routes.router)
