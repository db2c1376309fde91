"""`sshare`."""

from __future__ import annotations

from functools import cached_property

from rota.cli.slurm import tables
from rota.cli.slurm.arguments import Arguments
from rota.cli.slurm.associations import Association, associations
from rota.cli.slurm.server_state import ServerState
from rota.slurm_syntax import CLUSTER

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rota.wire.quotas import UsageView

_OPTIONS = f"""
    {tables.OPTIONS} accounts|A= all|a clusters|cluster|M= format|o= helpformat|e long|l users|u= Users|U
    verbose|v
"""
_DEFAULT = "Account,User,RawShares,NormShares,RawUsage,EffectvUsage,FairShare"


def sshare(arguments: list[str]) -> int:
    given, cluster = Arguments("sshare", _OPTIONS, arguments), ServerState()
    shares = _Shares(cluster)
    fields: tables.Fields = {
        "Account": (-20, lambda row: row.account),
        "Cluster": (10, lambda _: CLUSTER),
        "EffectvUsage": (13, tables.blank),
        "FairShare": (10, tables.blank),
        "NormShares": (11, lambda row: f"{shares.among_peers(row):.6f}"),
        "Partition": (12, tables.blank),
        "RawShares": (10, lambda row: f"{row.weight:g}"),
        "RawUsage": (11, shares.cpu_seconds),
        "User": (10, lambda row: row.name),
    }
    if given.print_help("sshare [OPTIONS]", fields):
        return 0
    given.refuse_words()
    given.keep_first("all", "users")
    given.ignore("long", "there are no further columns")
    table = tables.Table(fields, given.joined("format") or _DEFAULT)
    users = [] if "all" in given else given.listed("users") or [cluster.server["user"]]
    rows = associations(cluster, users, given.listed("accounts"))
    table.show([row for row in rows if (row.name and row.account) or "Users" not in given], given)
    return 0


class _Shares:
    def __init__(self, cluster: ServerState) -> None:
        self._cluster = cluster

    def among_peers(self, row: Association) -> float:
        """Return a row's weight as a fraction of its siblings' total. Someone with no team counts as a team of one."""
        return row.weight / sum(each.weight for each in self._everyone if _parent(each) == _parent(row))

    def cpu_seconds(self, row: Association) -> int | None:
        """Return a row's CPU usage, or None if it is someone else's and the caller is not an admin."""
        server = self._cluster.server
        if not server["admin"] and row.name != server["user"]:
            return None
        lines = (line for line in self._usage if line["team"] == row.account and row.name in (None, line["user"]))
        return round(sum(float(line["cpu_hours"]) for line in lines) * 3600)

    @cached_property
    def _everyone(self) -> list[Association]:
        return associations(self._cluster)

    @cached_property
    def _usage(self) -> list[UsageView]:
        return list(self._cluster.transport.get("/usage", by=["team", "user"]))


def _parent(row: Association) -> str | None:
    return row.account if row.name else None
