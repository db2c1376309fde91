"""Adds `rota cp`, `rota files` and the file browser to a server. It needs buckets and workspaces."""

from rota.server.core.core import Core
from rota.server.features.buckets.service import Buckets
from rota.server.features.files import routes
from rota.server.features.files.service import Files
from rota.server.features.workspaces.service import Workspaces
from rota.server.people.directory import Directory


def install(core: Core) -> None:
    core.add(Files(core[Directory], core[Buckets], core[Workspaces]))
    core.add_routes(routes.router)
    core.add_pages(f"{__package__}.pages")
