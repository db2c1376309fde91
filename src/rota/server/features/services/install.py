"""Adds services to a server. It needs manifests."""

from rota.server.attempts.exec_endpoint import ExecEndpoints
from rota.server.core.core import Core
from rota.server.core.hooks import Phase
from rota.server.core.store.vault import Vault
from rota.server.features.manifests.formats.files import Formats
from rota.server.features.manifests.model import Type
from rota.server.features.manifests.service import Resources
from rota.server.features.services import manifest, routes
from rota.server.features.services.addresses import Addresses
from rota.server.features.services.replicas import Groups, ReplicaContext
from rota.server.features.services.service import Exposure, Services
from rota.server.people.directory import Directory
from rota.server.pools.registry import Pools
from rota.server.runs.arrays import Arrays
from rota.server.runs.explanations import Explanations
from rota.server.runs.submit.service import Submissions


def install(core: Core) -> None:
    live, directory, pools, submissions = core.live, core[Directory], core[Pools], core[Submissions]
    endpoints = core[ExecEndpoints]
    addresses = core.add(Addresses(core.store, Vault(core.home), live, endpoints))
    context = ReplicaContext(
        live, core[Arrays], directory, pools, submissions, endpoints, core[Explanations], core.spawn
    )
    groups = core.add(Groups(context))
    exposure = Exposure(live, pools, submissions, directory)
    services = Services(core.store, Vault(core.home), groups, addresses, exposure, submissions, directory, core.audit)
    core[Formats].add(manifest.FORMATS)
    core[Resources].add_kind(Type.SERVICE, core.add(services))
    core.hooks.after_runs_restored.add(addresses.restore)
    core.hooks.after_pools_heard.add(services.restore)
    core.hooks.after_pools_heard.add(groups.end_unwanted, Phase.LATE)  # once every feature has said which it wants
    core.hooks.keeps_server_up.add(services.keeps_server_up)
    core.hooks.stored_requests.add(services.stored_requests)
    core.hooks.run_links.add(services.run_link)
    core.hooks.checks.add(services.checks)
    core.add_routes(routes.router)
    core.add_pages(f"{__package__}.pages")
