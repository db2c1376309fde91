"""`sinfo`."""

from __future__ import annotations

import os

from rota.cli.slurm import VERSION
from rota.cli.slurm.arguments import Arguments, completed
from rota.cli.slurm.layouts import Field, Layout, field_names, repeatedly
from rota.cli.slurm.nodes import SHORT_STATES, Host, hosts_of
from rota.cli.slurm.server_state import ServerState
from rota.cli.slurm.units import MIB, NULL, short_duration
from rota.slurm_syntax import CLUSTER, hostlists
from rota.slurm_syntax.errors import Usage

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_OPTIONS = """
    all|a clusters|cluster|M= dead|d exact|e federation format|o= Format|O= helpformat hide iterate|i= list-reasons|R
    local long|l noconvert Node|N nodes|n= noheader|h partition|p= responding|r sort|S= states|t= summarize|s verbose|v
"""
_DEFAULT = "%#P %.5a %.10l %.6D %.6t %N"
_PRESETS = {
    ("summarize",): "%#P %.5a %.10l %.16F %N",
    ("list-reasons",): "%20E %9u %19H %N",
    ("Node", "long"): "%#N %.6D %#P %.11T %4c %.8z %.6m %.8d %.6w %.8f %20E",
    ("Node",): "%#N %.6D %#P %6t",
    ("long",): "%#P %.5a %.10l %.10s %.4r %.8h %.10g %.6D %.11T %N",
}
_SUMS = ("nodes", "nodelist", "nodeai", "nodeaiot", "cpusstate")  # nodes share a row when all else in it is equal
_STATES = ("idle", "allocated", "mixed", "drain", "drained", "draining", "drng", "down", "completing", "fail", "maint")


def sinfo(arguments: list[str]) -> int:
    given, cluster = Arguments("sinfo", _OPTIONS, arguments), ServerState()
    fields = _fields(cluster)
    if given.helped("sinfo [OPTIONS]", field_names(fields)):
        return 0
    given.refuse_words()
    given.keep_first("format", "Format", "summarize")
    given.keep_first("summarize", "list-reasons", "long")
    if "format" in given or "Format" in given:
        given.ignore("long", "a format is given too")
    preset = next((layout for names, layout in _PRESETS.items() if all(name in given for name in names)), None)
    layout = Layout(fields, "node").choose(given, "SINFO_FORMAT", preset or _DEFAULT, bool(preset))
    telling = [fields[column.name] for column in layout.columns if column.name not in _SUMS]
    for _ in repeatedly(given):
        alike: dict[object, list[Host]] = {}
        for host in _hosts(cluster, given):
            key = host if "Node" in given else tuple(field.value([host]) for field in telling)
            alike.setdefault(key, []).append(host)
        rows = list(alike.values())
        layout.sort(rows, given.last("sort") or os.environ.get("SINFO_SORT") or ("N" if "Node" in given else "R,t"))
        layout.show(rows, given)
    return 0


def _hosts(cluster: ServerState, given: Arguments) -> list[Host]:
    states, names = [_state_named(each) for each in given.listed("states")], hostlists.expand(given.joined("nodes"))
    pools = [cluster.pool_named(each) for each in given.listed("partition")]
    return [
        host
        for host in hosts_of(cluster)
        if (not pools or host.pool in pools)
        and (not names or host.name in names)
        and (not states or any(host.state.startswith(state) for state in states))
        and (host.closed or "list-reasons" not in given)
        and ("responding" if host.state == "down*" else "dead") not in given
    ]


def _state_named(typed: str) -> str:
    if not (state := completed(typed, _STATES)):
        raise Usage(f"Invalid node state specified: {typed[:60]}\nValid node states are: {','.join(_STATES)}", 1)
    return "draining" if state == "drng" else state


def _node_counts(hosts: list[Host]) -> list[int]:
    """Allocated, idle, other and total."""
    held, other = sum(bool(host.cpus_held) for host in hosts), sum(host.closed and not host.cpus_held for host in hosts)
    return [held, len(hosts) - held - other, other, len(hosts)]


def _cpu_counts(hosts: list[Host]) -> list[int]:
    held, total = sum(host.cpus_held for host in hosts), sum(host.cpus for host in hosts)
    other = sum(host.cpus - host.cpus_held for host in hosts if host.closed)
    return [held, total - held - other, other, total]


def _fields(cluster: ServerState) -> dict[str, Field]:
    def each(letter: str, heading: str, value: Callable[[Host], object]) -> Field:
        return Field(letter, heading, lambda hosts: value(hosts[0]))

    def counts(letter: str, heading: str, numbers: Callable[[list[Host]], list[int]]) -> Field:
        return Field(letter, heading, lambda hosts: "/".join(map(str, numbers(hosts))))

    def time_limit(missing: str) -> str:
        return short_duration(cluster.max_runtime) if cluster.max_runtime else missing

    return {
        "allocmem": each("", "ALLOCMEM", lambda host: host.node["memory_held"] // MIB),
        "available": each("a", "AVAIL", lambda host: "down" if host.state == "down*" else "up"),
        "cluster": Field.fixed("V", "CLUSTER", CLUSTER),
        "cores": each("Y", "CORES", lambda host: host.cpus),
        "cpus": each("c", "CPUS", lambda host: host.cpus),
        "cpusload": Field.fixed("O", "CPU_LOAD", "N/A"),
        "cpusstate": counts("C", "CPUS(A/I/O/T)", _cpu_counts),
        "defaulttime": each("L", "DEFAULTTIME", lambda _: time_limit("n/a")),
        "disk": Field.fixed("d", "TMP_DISK", 0),
        "features": Field.fixed("f", "AVAIL_FEATURES", NULL),
        "features_act": Field.fixed("b", "ACTIVE_FEATURES", NULL),
        "freemem": each("e", "FREE_MEM", lambda host: host.memory_free // MIB),
        "gres": each("G", "GRES", lambda host: host.gres),
        "gresused": each("", "GRES_USED", lambda host: host.gres_used),
        "groups": each("g", "GROUPS", lambda host: ",".join(cluster.pools[host.pool]["teams"]) or "all"),
        "memory": each("m", "MEMORY", lambda host: host.node["memory"] // MIB),
        "nodeaddr": each("o", "NODE_ADDR", lambda host: host.name),
        "nodeai": counts("A", "NODES(A/I)", lambda hosts: _node_counts(hosts)[:2]),
        "nodeaiot": counts("F", "NODES(A/I/O/T)", _node_counts),
        "nodehost": each("n", "HOSTNAMES", lambda host: host.name),
        "nodelist": Field("N", "NODELIST", lambda hosts: hostlists.compress(host.name for host in hosts)),
        "nodes": Field("D", "NODES", len),
        "oversubscribe": Field.fixed("h", "OVERSUBSCRIBE", "NO"),
        "partition": each("P", "PARTITION", lambda host: host.pool + "*" * (host.pool == next(iter(cluster.pools)))),
        "partitionname": each("R", "PARTITION", lambda host: host.pool),
        "reason": each("E", "REASON", lambda host: host.node["trouble"] or "none"),
        "root": Field.fixed("r", "ROOT", "no"),
        "size": Field.fixed("s", "JOB_SIZE", "1-infinite"),
        "socketcorethread": each("z", "S:C:T", lambda host: f"1:{host.cpus}:1"),
        "sockets": Field.fixed("X", "SOCKETS", 1),
        "statecompact": each("t", "STATE", lambda host: SHORT_STATES.get(host.state, host.state)),
        "statelong": each("T", "STATE", lambda host: host.state),
        "threads": Field.fixed("Z", "THREADS", 1),
        "time": each("l", "TIMELIMIT", lambda _: time_limit("infinite")),
        "timestamp": Field.fixed("H", "TIMESTAMP", "Unknown"),
        "user": Field.fixed("u", "USER", "Unknown"),
        "version": Field.fixed("v", "VERSION", VERSION.split()[1]),
        "weight": Field.fixed("w", "WEIGHT", 1),
    }
