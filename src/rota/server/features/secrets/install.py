"""Adds secrets to a server."""

from rota.server.core.core import Core
from rota.server.core.store.vault import Vault
from rota.server.features.secrets import routes
from rota.server.features.secrets.service import Secrets
from rota.server.people.directory import Directory


def install(core: Core) -> None:
    directory = core[Directory]
    secrets = core.add(Secrets(core.store, Vault(core.home), directory, core.audit))
    core.hooks.validate_submit.add(secrets.validate)
    core.hooks.launch_variables.add(
        lambda run: secrets.variables(directory.people[run.owner], run.grant.team, run.request.secrets)
    )
    core.hooks.on_team_removed.add(secrets.forget)
    core.add_routes(routes.router)
