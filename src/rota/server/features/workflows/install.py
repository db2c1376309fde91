"""Adds workflows and their schedules to a server. It needs manifests."""

from rota.server.core.core import Core
from rota.server.features.manifests.formats.files import Formats
from rota.server.features.manifests.model import Type
from rota.server.features.manifests.service import Resources
from rota.server.features.workflows import manifest, routes
from rota.server.features.workflows.executions import Executions
from rota.server.features.workflows.service import Workflows
from rota.server.people.directory import Directory
from rota.server.pools.computes import Computes
from rota.server.pools.registry import Pools
from rota.server.runs.arrays import Arrays
from rota.server.runs.explanations import Explanations
from rota.server.runs.service import Runs
from rota.server.runs.submit.service import Submissions


def install(core: Core) -> None:
    store, live = core.store, core.live
    executions = Executions(store, live, core[Arrays], core[Submissions], core[Runs])
    workflows = Workflows(
        store, live, executions, core[Directory], core[Pools], core[Computes], core[Explanations], core.audit
    )
    core[Formats].add(manifest.FORMATS)
    core[Resources].add_kind(Type.WORKFLOW, core.add(workflows))
    core.hooks.stored_requests.add(workflows.stored_requests)
    core.hooks.run_links.add(workflows.run_link)
    core.hooks.loops.add(workflows.cron.run)
    core.hooks.keeps_server_up.add(lambda: bool(workflows.cron))
    core.add_routes(routes.router)
    core.add_pages(f"{__package__}.pages")
