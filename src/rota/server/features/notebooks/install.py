"""Adds JupyterLab to a server."""

from rota.server.attempts.exec_endpoint import ExecEndpoints
from rota.server.core.core import Core
from rota.server.features.notebooks import routes
from rota.server.features.notebooks.service import Notebooks


def install(core: Core) -> None:
    core.add(Notebooks(core[ExecEndpoints]))
    core.add_routes(routes.router)
    core.add_pages(f"{__package__}.pages")
