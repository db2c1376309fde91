"""Adds workspaces to a server. It needs buckets."""

from rota.server.core.core import Core
from rota.server.features.buckets.service import Buckets
from rota.server.features.workspaces import routes
from rota.server.features.workspaces.service import Workspaces
from rota.server.features.workspaces.user_files import UserFiles
from rota.server.people.directory import Directory
from rota.server.pools.registry import Pools


def install(core: Core) -> None:
    hooks, directory = core.hooks, core[Directory]
    workspaces = core.add(Workspaces(core.home, core.store, directory, core[Buckets], core[Pools], core.audit))
    user_files = core.add(UserFiles(core.home, directory))
    hooks.validate_start.add(workspaces.validate_start)
    hooks.extend_launch.add(workspaces.extend_launch)
    hooks.on_rules_changed.add(workspaces.follow_members)
    hooks.on_team_removed.add(workspaces.forget)
    hooks.after_runs_restored.add(user_files.restore)
    hooks.loops.add(workspaces.keep_sharing)
    hooks.checks.add(workspaces.checks)
    hooks.checks.add(user_files.checks)
    core.add_routes(routes.router)
