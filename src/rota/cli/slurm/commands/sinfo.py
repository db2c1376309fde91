"""`sinfo`."""

from __future__ import annotations

import os

from rota.cli.slurm import VERSION
from rota.cli.slurm.arguments import Arguments, unabbreviate
from rota.cli.slurm.layouts import Field, Layout, field_names, repeatedly
from rota.cli.slurm.nodes import SHORT_STATES, Node, fetch_nodes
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
# The fields that add up over a row's nodes. Nodes share a row when they are equal in all its other fields.
_SUMS = ("nodes", "nodelist", "nodeai", "nodeaiot", "cpusstate")
_STATES = ("idle", "allocated", "mixed", "drain", "drained", "draining", "drng", "down", "completing", "fail", "maint")


def sinfo(arguments: list[str]) -> int:
    given, cluster = Arguments("sinfo", _OPTIONS, arguments), ServerState()
    fields = _fields(cluster)
    if given.print_help("sinfo [OPTIONS]", field_names(fields)):
        return 0
    given.refuse_words()
    given.keep_first("format", "Format", "summarize")
    given.keep_first("summarize", "list-reasons", "long")
    if "format" in given or "Format" in given:
        given.ignore("long", "a format is given too")
    preset = next((layout for names, layout in _PRESETS.items() if all(name in given for name in names)), None)
    layout = Layout(fields, "node").choose(given, "SINFO_FORMAT", preset or _DEFAULT, bool(preset))
    grouped_by = [fields[column.name] for column in layout.columns if column.name not in _SUMS]
    for _ in repeatedly(given):
        alike: dict[object, list[Node]] = {}
        for node in _selected_nodes(cluster, given):
            key = node if "Node" in given else tuple(field.value([node]) for field in grouped_by)
            alike.setdefault(key, []).append(node)
        rows = list(alike.values())
        layout.sort(rows, given.last("sort") or os.environ.get("SINFO_SORT") or ("N" if "Node" in given else "R,t"))
        layout.show(rows, given)
    return 0


def _selected_nodes(cluster: ServerState, given: Arguments) -> list[Node]:
    states, names = [_state_named(each) for each in given.listed("states")], hostlists.expand(given.joined("nodes"))
    pools = [cluster.pool_named(each) for each in given.listed("partition")]
    return [
        node
        for node in fetch_nodes(cluster)
        if (not pools or node.pool in pools)
        and (not names or node.name in names)
        and (not states or any(node.state.startswith(state) for state in states))
        and (node.closed or "list-reasons" not in given)
        and ("responding" if node.state == "down*" else "dead") not in given
    ]


def _state_named(typed: str) -> str:
    if not (state := unabbreviate(typed, _STATES)):
        raise Usage(f"Invalid node state specified: {typed[:60]}\nValid node states are: {','.join(_STATES)}", 1)
    return "draining" if state == "drng" else state


def _node_counts(nodes: list[Node]) -> list[int]:
    """Count the nodes that are allocated, idle and otherwise unavailable, and the total."""
    held, other = sum(bool(node.cpus_held) for node in nodes), sum(node.closed and not node.cpus_held for node in nodes)
    return [held, len(nodes) - held - other, other, len(nodes)]


def _cpu_counts(nodes: list[Node]) -> list[int]:
    held, total = sum(node.cpus_held for node in nodes), sum(node.cpus for node in nodes)
    other = sum(node.cpus - node.cpus_held for node in nodes if node.closed)
    return [held, total - held - other, other, total]


def _fields(cluster: ServerState) -> dict[str, Field]:
    def each(letter: str, heading: str, value: Callable[[Node], object]) -> Field:
        """Make a field whose value is the same for every node in a row."""
        return Field(letter, heading, lambda nodes: value(nodes[0]))

    def counts(letter: str, heading: str, numbers: Callable[[list[Node]], list[int]]) -> Field:
        return Field(letter, heading, lambda nodes: "/".join(map(str, numbers(nodes))))

    def time_limit(missing: str) -> str:
        return short_duration(cluster.max_runtime) if cluster.max_runtime else missing

    def partition(node: Node) -> str:
        is_default = node.pool == next(iter(cluster.pools))
        return f"{node.pool}*" if is_default else node.pool

    return {
        "allocmem": each("", "ALLOCMEM", lambda node: node.info["memory_held"] // MIB),
        "available": each("a", "AVAIL", lambda node: "down" if node.state == "down*" else "up"),
        "cluster": Field.fixed("V", "CLUSTER", CLUSTER),
        "cores": each("Y", "CORES", lambda node: node.cpus),
        "cpus": each("c", "CPUS", lambda node: node.cpus),
        "cpusload": Field.fixed("O", "CPU_LOAD", "N/A"),
        "cpusstate": counts("C", "CPUS(A/I/O/T)", _cpu_counts),
        "defaulttime": each("L", "DEFAULTTIME", lambda _: time_limit("n/a")),
        "disk": Field.fixed("d", "TMP_DISK", 0),
        "features": Field.fixed("f", "AVAIL_FEATURES", NULL),
        "features_act": Field.fixed("b", "ACTIVE_FEATURES", NULL),
        "freemem": each("e", "FREE_MEM", lambda node: node.memory_free // MIB),
        "gres": each("G", "GRES", lambda node: node.gres),
        "gresused": each("", "GRES_USED", lambda node: node.gres_used),
        "groups": each("g", "GROUPS", lambda node: ",".join(cluster.pools[node.pool]["teams"]) or "all"),
        "memory": each("m", "MEMORY", lambda node: node.info["memory"] // MIB),
        "nodeaddr": each("o", "NODE_ADDR", lambda node: node.name),
        "nodeai": counts("A", "NODES(A/I)", lambda nodes: _node_counts(nodes)[:2]),
        "nodeaiot": counts("F", "NODES(A/I/O/T)", _node_counts),
        "nodehost": each("n", "HOSTNAMES", lambda node: node.name),
        "nodelist": Field("N", "NODELIST", lambda nodes: hostlists.compress(node.name for node in nodes)),
        "nodes": Field("D", "NODES", len),
        "oversubscribe": Field.fixed("h", "OVERSUBSCRIBE", "NO"),
        "partition": each("P", "PARTITION", partition),
        "partitionname": each("R", "PARTITION", lambda node: node.pool),
        "reason": each("E", "REASON", lambda node: node.info["trouble"] or "none"),
        "root": Field.fixed("r", "ROOT", "no"),
        "size": Field.fixed("s", "JOB_SIZE", "1-infinite"),
        "socketcorethread": each("z", "S:C:T", lambda node: f"1:{node.cpus}:1"),
        "sockets": Field.fixed("X", "SOCKETS", 1),
        "statecompact": each("t", "STATE", lambda node: SHORT_STATES.get(node.state, node.state)),
        "statelong": each("T", "STATE", lambda node: node.state),
        "threads": Field.fixed("Z", "THREADS", 1),
        "time": each("l", "TIMELIMIT", lambda _: time_limit("infinite")),
        "timestamp": Field.fixed("H", "TIMESTAMP", "Unknown"),
        "user": Field.fixed("u", "USER", "Unknown"),
        "version": Field.fixed("v", "VERSION", VERSION.split()[1]),
        "weight": Field.fixed("w", "WEIGHT", 1),
    }
