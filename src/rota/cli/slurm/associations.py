"""Team memberships, as the rows that sshare and sacctmgr call associations."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence
    from typing import Any

    from rota.cli.slurm.server_state import ServerState


class Association:
    """A team, a user in a team, or a user who has no team."""

    def __init__(self, team: Mapping[str, Any] | None, user: Mapping[str, Any] | None) -> None:
        self.team, self.user = team or {}, user or {}
        self.account: str | None = self.team.get("name")
        self.name: str | None = self.user.get("name")
        self.weight: float = (self.user or self.team)["weight"]


def associations(cluster: ServerState, users: Sequence[str] = (), teams: Sequence[str] = ()) -> list[Association]:
    """Return the rows, each team before its members. Filtering by `users` keeps the teams' own rows."""
    rows = [Association(None, user) for user in cluster.users.values() if not user["teams"]]
    for team in cluster.teams.values():
        rows += [Association(team, None), *(Association(team, cluster.users.get(name)) for name in team["members"])]
    names = {None, *map(cluster.user_named, users)}
    return [row for row in rows if (not users or row.name in names) and (not teams or row.account in teams)]
