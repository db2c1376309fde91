"""Adds `rota apply` to a server, with teams, pools, computes and limits. Other features add their own types."""

from rota.server.core.core import Core
from rota.server.features.manifests import routes
from rota.server.features.manifests.formats.files import Formats
from rota.server.features.manifests.kinds import ComputeKind, LimitsKind, PoolKind, TeamKind
from rota.server.features.manifests.model import Type
from rota.server.features.manifests.service import Resources
from rota.server.people.directory import Directory
from rota.server.people.service import People
from rota.server.people.teams import Teams
from rota.server.pools.computes import Computes
from rota.server.pools.registry import Pools
from rota.server.pools.service import PoolAdmin
from rota.server.quotas.limits import Limits


def install(core: Core) -> None:
    directory, pools = core[Directory], core[Pools]
    core.add(Formats())
    resources = core.add(Resources(core.store, core.audit))
    resources.add_kind(Type.TEAM, TeamKind(directory, core[Teams], core[People]))
    resources.add_kind(Type.POOL, PoolKind(pools, core[PoolAdmin], directory))
    resources.add_kind(Type.COMPUTE, ComputeKind(core[Computes], pools))
    resources.add_kind(Type.LIMITS, LimitsKind(core[Limits], directory))
    directory.on_user_renamed.append(resources.rename_user)
    core.add_routes(routes.router)
    core.add_pages(f"{__package__}.pages")
