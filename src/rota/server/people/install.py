"""Builds user and team administration. It moves people's files, so it is installed after the workspaces."""

from rota.server.core.core import Core
from rota.server.core.hooks import Phase
from rota.server.features.workspaces.service import Workspaces
from rota.server.features.workspaces.user_files import UserFiles
from rota.server.people.account_watch import AccountWatch
from rota.server.people.directory import Directory
from rota.server.people.lost_access import LostAccess
from rota.server.people.service import People
from rota.server.people.sign_in.tokens import Tokens
from rota.server.people.teams import Teams
from rota.server.pools.registry import Pools
from rota.server.quotas.ledger import Ledger
from rota.server.quotas.limits import Limits
from rota.server.runs.arrays import Arrays
from rota.server.runs.service import Runs
from rota.server.scheduler.queue import Queue
from rota.server.settings import Settings


def install(core: Core) -> None:
    live, audit, directory, pools = core.live, core.audit, core[Directory], core[Pools]
    tokens, workspaces = core[Tokens], core[Workspaces]
    account_watch = core.add(AccountWatch(directory, live, tokens, audit))
    lost_access = LostAccess(core.store, live, core[Queue], core[Arrays], pools, directory, workspaces, core.hooks)
    core.add(lost_access)
    core.add(
        People(directory, tokens, core[Runs], core[UserFiles], workspaces, lost_access, audit, core[Settings].shared)
    )
    core.add(Teams(directory, live, pools, core[Limits], core[Ledger], workspaces, audit, core.hooks))
    core.hooks.after_runs_restored.add(account_watch.check, Phase.LATE)
    core.hooks.loops.add(account_watch.run)
    core.hooks.loops.add(lost_access.run)
    core.hooks.checks.add(lambda _: account_watch.checks())
