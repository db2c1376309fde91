"""`squeue`."""

from __future__ import annotations

import math
import os
import sys
from functools import partial

from rota.cli.slurm.arguments import Arguments, split
from rota.cli.slurm.ids import JobIds
from rota.cli.slurm.jobs import CODES, BriefJob, Job, folded, states_named
from rota.cli.slurm.layouts import Field, Layout, field_names, repeatedly
from rota.cli.slurm.server_state import RECENTLY, ServerState
from rota.cli.slurm.units import NULL, short_duration, size, timestamp, whole_cpus
from rota.slurm_syntax import CLUSTER, hostlists

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_OPTIONS = """
    account|A= all|a array|r clusters|cluster|M= federation format|o= Format|O= helpformat hide iterate|i= jobs|j? local
    long|l me name|n= noconvert nodelist|nodes|w= noheader|h only-job-state partition|partitions|p= priority|P qos|q=
    sort|S= start states|t= steps|s? user|users|u= verbose|v
"""
_DEFAULT = "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R"
_PRESETS = {
    "steps": "%.15i %.8j %.9P %.8u %.9M %N",
    "start": "%.18i %.9P %.8j %.8u %.2t %.19S %.6D %20Y %R",
    "long": "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R",
    "only-job-state": "%.18i %.2t",
}
_LIVE = {"PENDING", "RUNNING", "SUSPENDED", "COMPLETING", "STOPPED"}
# If only these fields are used, a long queue is fetched as pending groups. A BriefJob has the first set itself, and
# takes the second from its template.
_OWN = frozenset(["jobarrayid", "jobid", "name"])
_SHARED = frozenset(
    """
    account arraytaskid gres minmemory nodelist numcpus numnodes partition qos reason reasonlist state statecompact
    timeleft timelimit timeused tres tres-alloc tres-per-node userid username
    """.split()  # noqa: SIM905
)


def squeue(arguments: list[str]) -> int:
    given, cluster = Arguments("squeue", _OPTIONS, arguments), ServerState()
    fields = _fields(cluster, "steps" in given, partial(size, convert="noconvert" not in given))
    if given.print_help("squeue [OPTIONS]", field_names(fields)):
        return 0
    if "jobs" not in given and "steps" not in given:
        given.refuse_words()
    given.keep_first("me", "user")
    given.keep_first("format", "Format", "only-job-state")
    given.keep_first("steps", "start", "long", "only-job-state")
    if "format" in given or "Format" in given:
        given.ignore("long", "a format is given too")
    ids = JobIds(",".join([given.joined("jobs"), given.joined("steps"), *given.words]))
    preset = next((layout for name, layout in _PRESETS.items() if name in given), None)
    layout = Layout(fields, "job", _SHARED).choose(given, "SQUEUE_FORMAT", preset or _DEFAULT, bool(preset))
    order = given.last("sort") or os.environ.get("SQUEUE_SORT") or ("S,i" if "start" in given else "P,t,i")
    for _ in repeatedly(given):
        rows = _rows(cluster, given, ids, layout.names(order) <= _OWN | _SHARED)
        if not rows and len(ids.refs) == 1 and not cluster.jobs(JobIds(ids.refs[0]), since=RECENTLY):
            print("slurm_load_jobs error: Invalid job id specified", file=sys.stderr)
            return 1
        layout.sort(rows, order)
        layout.show(rows, given)
    return 0


def _rows(cluster: ServerState, given: Arguments, ids: JobIds, brief: bool) -> list[Job | BriefJob]:
    """Return the rows that the options select. With `brief`, equal pending jobs may be fetched as groups."""

    def listed(option: str, variable: str) -> list[str]:
        return given.listed(option) or split(os.environ.get(f"SQUEUE_{variable}", ""))

    states = states_named(listed("states", "STATES")) or ({"PENDING"} if "start" in given else _LIVE)
    users = [cluster.server["user"]] if "me" in given else listed("user", "USERS")
    wanted = {
        "names": listed("name", "NAMES"),
        "pools": listed("partition", "PARTITION"),
        "teams": listed("account", "ACCOUNT"),
    }
    groups = cluster.pending_groups(users, **wanted) if brief and states <= _LIVE and not ids.refs else None
    if groups is None:
        jobs = cluster.jobs(ids, users, since="now" if states <= _LIVE else RECENTLY, **wanted)
    else:
        jobs = list(ids.jobs([group["run"] for group in groups]))
    jobs = [job for job in jobs if job.state in states and job.matches(given.joined("nodelist"), given.listed("qos"))]
    if "steps" in given:
        return [step for job in jobs for step in job.steps() if not step.end and ids.names(step)]
    unfold = "array" in given or os.environ.get("SQUEUE_ARRAY")
    rows: list[Job | BriefJob] = [task for job in jobs for task in job.unfolded()] if unfold else [*folded(jobs)]
    if by_template := {group["run"]["id"]: group for group in groups or () if group["ids"]}:
        for job in jobs:
            if group := by_template.get(job.run["id"]):
                rows += map(partial(BriefJob, job), group["ids"], group["names"])
        rows.sort(key=lambda row: row.order)
    return rows


def _nodes_or_reason(job: Job) -> str:
    explained = job.state in ("PENDING", "FAILED", "TIMEOUT", "OUT_OF_MEMORY")
    return f"({job.reason})" if explained else job.node_list


def _least_memory(job: Job) -> int:
    amount: int = job.asked.get("memory_per_cpu") or job.run["memory"]
    return amount


def _state_order(job: Job) -> int:
    return list(CODES).index(job.state)


def _fields(cluster: ServerState, of_steps: bool, memory: Callable[[int], str]) -> dict[str, Field]:
    def fact(letter: str, heading: str, key: str) -> Field:
        return Field(letter, heading, lambda job: NULL if job.run[key] is None else job.run[key])

    return {
        "account": Field("a", "ACCOUNT", lambda job: job.account or NULL),
        "arrayjobid": Field("F", "ARRAY_JOB_ID", lambda job: job.array_id or job.run["id"]),
        "arraytaskid": Field("K", "ARRAY_TASK_ID", lambda job: job.task_id or "N/A"),
        "batchflag": Field("", "BATCH_FLAG", lambda job: int(not job.run["foreground"])),
        "batchhost": Field("B", "EXEC_HOST", lambda job: next(iter(job.nodes), "n/a")),
        "cluster": Field.fixed("", "CLUSTER", CLUSTER),
        "command": Field("o", "COMMAND", lambda job: job.command or NULL),
        "comment": fact("k", "COMMENT", "comment"),
        "cpus-per-task": Field("", "CPUS_PER_TASK", lambda job: job.run["tasks"]["cpus"] or 1),
        "dependency": Field("E", "DEPENDENCY", lambda job: job.dependency),
        "eligibletime": Field("", "ELIGIBLE_TIME", lambda job: timestamp(job.eligible, "N/A")),
        "endtime": Field("e", "END_TIME", lambda job: timestamp(job.expected_end, "N/A")),
        "excnodes": Field("x", "EXC_NODES", lambda job: hostlists.compress(job.run["avoid_nodes"])),
        "exit_code": Field("", "EXIT_CODE", lambda job: job.exit[0] << 8 | job.exit[1]),
        "feature": Field.fixed("f", "FEATURES", NULL),
        "gres": Field("", "TRES_PER_NODE", lambda job: job.gres or "N/A"),
        "groupid": Field("G", "GROUP", lambda job: cluster.group(job.run["user"])[1]),
        "groupname": Field("g", "GROUP", lambda job: cluster.group(job.run["user"])[0]),
        "jobarrayid": Field("i", "STEPID" if of_steps else "JOBID", lambda job: job.id, lambda job: job.order),
        "jobid": Field("A", "JOBID", lambda job: job.raw_id),
        "licenses": Field.fixed("W", "LICENSES", NULL),
        "mincpus": Field("c", "MIN_CPUS", lambda job: job.run["tasks"]["cpus"] or whole_cpus(job.run["cpus"])),
        "minmemory": Field("m", "MIN_MEMORY", lambda job: memory(_least_memory(job)), _least_memory),
        "mintmpdisk": Field.fixed("d", "MIN_TMP_DISK", 0),
        "name": Field("j", "NAME", lambda job: job.name),
        "nice": Field.fixed("y", "NICE", 0),
        "nodelist": Field("N", "NODELIST", lambda job: job.node_list),
        "numcpus": Field("C", "CPUS", lambda job: job.cpus),
        "numnodes": Field("D", "NODES", lambda job: job.node_count),
        "numtasks": Field("", "TASKS", lambda job: job.tasks),
        "oversubscribe": Field.fixed("h", "OVER_SUBSCRIBE", "OK"),
        "partition": fact("P", "PARTITION", "pool"),
        "priority": Field("p", "PRIORITY", lambda job: f"{job.priority:.14f}"),
        "prioritylong": Field("Q", "PRIORITY", lambda job: job.priority),
        "qos": Field("q", "QOS", lambda job: job.qos),
        "reason": Field("r", "REASON", lambda job: job.reason),
        "reasonlist": Field("R", "NODELIST(REASON)", _nodes_or_reason),
        "reqnodes": Field("n", "REQ_NODES", lambda job: hostlists.compress(job.run["only_nodes"])),
        "requeue": Field("", "REQUEUE", lambda job: int(job.run["requeue"])),
        "reservation": Field.fixed("v", "RESERVATION", NULL),
        "restartcnt": fact("", "RESTART_COUNT", "restarts"),
        "schednodes": Field.fixed("Y", "SCHEDNODES", NULL),
        "sct": Field.fixed("z", "S:C:T", "*:*:*"),
        "starttime": Field("S", "START_TIME", lambda job: timestamp(job.expected_start, "N/A")),
        "state": Field("T", "STATE", lambda job: job.state, _state_order),
        "statecompact": Field("t", "ST", lambda job: CODES[job.state], _state_order),
        "stderr": Field("", "STDERR", lambda job: job.file("stderr") or NULL),
        "stdin": Field("", "STDIN", lambda job: job.file("stdin") or NULL),
        "stdout": Field("", "STDOUT", lambda job: job.file("stdout") or NULL),
        "stepid": Field("", "STEPID", lambda job: job.id),
        "submittime": Field("V", "SUBMIT_TIME", lambda job: timestamp(job.submitted)),
        "timeleft": Field(
            "L", "TIME_LEFT", lambda job: short_duration(job.time_left), lambda job: _none_last(job.time_left)
        ),
        "timelimit": Field(
            "l", "TIME_LIMIT", lambda job: short_duration(job.run["time"]), lambda job: _none_last(job.run["time"])
        ),
        "timeused": Field("M", "TIME", lambda job: short_duration(job.elapsed), lambda job: job.elapsed),
        "tres": Field("", "TRES_ALLOC", lambda job: ",".join(job.resources(memory))),
        "tres-alloc": Field("", "TRES_ALLOC", lambda job: ",".join(job.resources(memory))),
        "tres-per-node": Field("b", "TRES_PER_NODE", lambda job: job.gres or "N/A"),
        "userid": Field("U", "UID", lambda job: cluster.uid(job.run["user"])),
        "username": fact("u", "USER", "user"),
        "wckey": Field.fixed("w", "WCKEY", NULL),
        "workdir": fact("Z", "WORK_DIR", "folder"),
    }


def _none_last(seconds: int | None) -> float:
    return math.inf if seconds is None else seconds
