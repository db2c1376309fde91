"""Adds `rota cluster` to a server. It needs SSH keys."""

from rota.server.core.core import Core
from rota.server.core.hooks import Phase
from rota.server.features.slurm_provisioning import routes
from rota.server.features.slurm_provisioning.controller import MemberLists
from rota.server.features.slurm_provisioning.model import OwnCluster
from rota.server.features.slurm_provisioning.native_jobs import NativeJobs
from rota.server.features.slurm_provisioning.service import OwnClusters
from rota.server.features.ssh_gateway.model import SshKey
from rota.server.features.ssh_gateway.service import Keys
from rota.server.people.directory import Directory
from rota.server.pools.ownership import GpuOwnership
from rota.server.pools.registry import Pools
from rota.server.pools.service import PoolAdmin
from rota.server.quotas.ledger import Ledger
from rota.server.quotas.limits import Limits
from rota.server.settings import Settings


def install(core: Core) -> None:
    store, live, directory, pools, ledger = core.store, core.live, core[Directory], core[Pools], core[Ledger]
    members = MemberLists(directory, core[Keys], core[Limits], ledger)
    native = NativeJobs(store, live, directory, pools, ledger)
    half_life = core[Settings].half_life
    admin, ownership = core[PoolAdmin], core[GpuOwnership]
    clusters = OwnClusters(
        core.home, store, live, directory, pools, admin, ownership, members, native, core.audit, half_life, core.spawn
    )
    core.add(clusters)
    core.hooks.after_pools_heard.add(clusters.restore, Phase.EARLY)
    core.hooks.on_rules_changed.add(clusters.wake)
    core.hooks.blocks_removal.add(clusters.blocks_removal)
    core.hooks.keeps_server_up.add(clusters.keeps_server_up)
    core.hooks.claims_server_gpus.add(clusters.with_this_machine)
    store.journal.watch((OwnCluster,), lambda _: ownership.update())
    store.journal.watch((SshKey,), lambda _: clusters.wake())
    core.add_routes(routes.router)
    core.add_pages(f"{__package__}.pages")
