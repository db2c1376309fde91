"""`sacctmgr`, which in Rota can only list."""

from __future__ import annotations

from rota.cli.slurm import tables
from rota.cli.slurm.arguments import Arguments, split, unabbreviate
from rota.cli.slurm.associations import Association, associations
from rota.cli.slurm.server_state import ServerState
from rota.slurm_syntax import CLUSTER
from rota.slurm_syntax.errors import Usage

_OPTIONS = f"{tables.OPTIONS} associations|s help|h immediate|i quiet|Q readonly|r verbose|v"
_USAGE = "sacctmgr [OPTIONS] list|show user|account|association|cluster|qos [NAMES] [user=] [account=] [format=]"
_FORMATS = {
    "users": "User,DefAcct,Admin",
    "accounts": "Account,Descr,Org",
    "associations": "Cluster,Account,User,Partition,Share,Priority,QOS",
    "clusters": "Cluster,Share,QOS",
    "qos": "Name,Priority",
}
_OF_PEOPLE = ("users", "accounts", "clusters", "withassoc")
_CONDITIONS = {
    **dict.fromkeys(("users", "accounts", "associations"), _OF_PEOPLE),
    "clusters": ("clusters",),
    "qos": ("qos",),
}
# Tools ask for these. `rota limits` has Rota's own, which do not map onto them one to one.
_LIMITS = "GrpJobs GrpSubmit GrpTRES GrpTRESMins GrpWall MaxJobs MaxSubmit MaxTRES MaxTRESPerUser MaxWall"
_SYNONYMS = {"defaultaccount": "DefAcct", "adminlevel": "Admin", "fairshare": "Share", "description": "Descr"}


def sacctmgr(arguments: list[str]) -> int:
    given, cluster = Arguments("sacctmgr", _OPTIONS, arguments), ServerState()
    if given.print_help(_USAGE, _fields(False)):
        return 0
    verb, typed, *words = [*given.words, "", ""]
    if not unabbreviate(verb, ("list", "show")):
        raise Usage("Only list and show work here. Admins make changes with `rota user`, `team` and `limits`.", 1)
    if not (entity := unabbreviate(typed, _FORMATS)):
        raise Usage(f"Say what to list: {', '.join(_FORMATS)}.", 1)
    chosen = _conditions(entity, words)
    for key in sorted(chosen.keys() - {"", "where", "format", *_CONDITIONS[entity]}):
        given.warn(f"{'A name' if key == entity else key} is ignored: it does not apply to {entity}.")
    if entity in ("clusters", "qos"):
        given.ignore("associations", f"it does not apply to {entity}")
    expanded = entity == "associations" or "associations" in given or "withassoc" in chosen
    default = _FORMATS[entity] + (f",{_FORMATS['associations']}" if expanded and entity != "associations" else "")
    names = (name.partition("%") for name in chosen.get("format") or split(default))
    columns = ",".join(_SYNONYMS.get(name.lower(), name) + percent + width for name, percent, width in names)
    tables.Table(_fields(entity == "qos"), columns).show(_rows(cluster, entity, chosen, expanded), given)
    return 0


def _conditions(entity: str, words: list[str]) -> dict[str, list[str]]:
    """Parse words such as `user=alice,bob` and `format=User` into lists of values, by full key."""
    chosen: dict[str, list[str]] = {}
    for word in words:
        typed, equals, value = word.partition("=")
        if word.lower() in ("", "where", "withassoc"):
            chosen[word.lower()] = []
        elif key := unabbreviate(typed, ("users", "accounts", "format", "names", "clusters")) if equals else "names":
            chosen.setdefault(entity if key == "names" else key, []).extend(split(value if equals else word))
        else:
            raise Usage(f"Unknown condition: {word[:60]}", 1)
    return chosen


def _rows(cluster: ServerState, entity: str, chosen: dict[str, list[str]], expanded: bool) -> list[Association]:
    if entity == "qos" and "normal" not in chosen.get("qos", ["normal"]):
        return []
    if entity != "qos" and CLUSTER not in chosen.get("clusters", [CLUSTER]):
        return []
    if entity in ("clusters", "qos"):
        return [Association({"weight": 1, "priority": 0}, None)]
    rows = associations(cluster, chosen.get("users", ()), chosen.get("accounts", ()))
    if entity == "users" or chosen.get("users"):
        rows = [row for row in rows if row.name]
    if expanded:
        # Tools check a script's account against these, so an alias must be among them.
        names = ((row, name) for row in rows if row.account for name in (row.account, *row.team["aliases"]))
        return [Association({**row.team, "name": name}, row.user) for row, name in names if name != "*"]
    if entity == "users":
        return [Association(None, cluster.users[name]) for name in sorted({row.name for row in rows if row.name})]
    return [Association(cluster.teams[name], None) for name in sorted({row.account for row in rows if row.account})]


def _fields(of_qos: bool) -> tables.Fields:
    return {
        "Account": (10, lambda row: row.account),
        "Admin": (9, lambda row: row.name and ("Administrator" if row.user["admin"] else "None")),
        "Cluster": (10, lambda _: CLUSTER),
        "Def Acct": (10, lambda row: next(iter(row.user.get("teams", ())), None)),
        "Descr": (20, lambda row: row.account),
        "Name": (10, lambda row: "normal" if of_qos else row.name or row.account),
        "Org": (20, lambda row: row.account),
        "Partition": (10, tables.blank),
        "Priority": (10, lambda row: (row.user or row.team)["priority"]),
        "QOS": (20, lambda _: "normal"),
        "Share": (9, lambda row: f"{row.weight:g}"),
        "User": (10, lambda row: row.name),
        **dict.fromkeys(_LIMITS.split(), (11, tables.blank)),
    }
