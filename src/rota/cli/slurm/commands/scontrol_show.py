"""`scontrol show`: describes jobs, nodes, partitions and the configuration as lines of KEY=VALUE."""

from __future__ import annotations

import sys
import time
from collections import Counter

from rota.cli.output import plain
from rota.cli.slurm import VERSION
from rota.cli.slurm.ids import JobIds
from rota.cli.slurm.nodes import Node, fetch_nodes
from rota.cli.slurm.server_state import MIN_JOB_AGE, RECENTLY, ServerState
from rota.cli.slurm.units import MIB, NULL, duration, ranges, resources, size, timestamp, whole_cpus
from rota.model.sizes import MAX_TASKS
from rota.slurm_syntax import CLUSTER, hostlists

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rota.cli.slurm.jobs import Job

_MAIL_TYPES = {"start": "BEGIN", "timeout": "TIME_LIMIT"}


def show(entity: str, names: str, one_line: bool, details: bool) -> int:
    cluster = ServerState()
    if entity == "configuration":
        settings = {key: value for key, value in _settings(cluster).items() if names.lower() in ("", key.lower())}
        if not settings:
            print(f"There is no setting {plain(names[:60])}. `scontrol show config` lists them.", file=sys.stderr)
            return 1
        print(f"Configuration data as of {timestamp(time.time())}")
        print(*(f"{key:<23} = {value}" for key, value in settings.items()), sep="\n")
        return 0
    if entity.startswith("job"):
        jobs = cluster.jobs(JobIds(names), since=None if names else RECENTLY)
        if names and not jobs:
            print("slurm_load_jobs error: Invalid job id specified", file=sys.stderr)
            return 1
        nodes = {(node.pool, node.name): node for node in fetch_nodes(cluster)} if details else None
        records = [_job_lines(cluster, job, nodes) for job in sorted(jobs, key=lambda job: job.order)]
    elif entity == "reservations":
        records = []
    else:
        kind = "Node" if entity.startswith("node") else "Partition"
        known = _all_node_lines(cluster) if kind == "Node" else _all_partition_lines(cluster)
        wanted = [name if kind == "Node" else cluster.pool_named(name) for name in hostlists.expand(names)]
        if missing := [name for name in wanted if name not in known]:
            print(f"{kind} {plain(missing[0])} not found")
            return 1
        records = [known[name] for name in wanted or known]
    for lines in records:
        print(" ".join(map(plain, lines)) if one_line else "\n   ".join(map(plain, lines)) + "\n")
    if not records:
        print(f"No {'jobs' if entity.startswith('job') else entity} in the system")
    return 0


def _all_node_lines(cluster: ServerState) -> dict[str, list[str]]:
    return {node.name: _node_lines(node) for node in fetch_nodes(cluster)}


def _all_partition_lines(cluster: ServerState) -> dict[str, list[str]]:
    nodes = fetch_nodes(cluster)
    return {
        pool: _partition_lines(cluster, pool, [node for node in nodes if node.pool == pool]) for pool in cluster.pools
    }


def _job_lines(cluster: ServerState, job: Job, nodes: dict[tuple[str, str], Node] | None) -> list[str]:
    """Return the lines that describe a job. Giving `nodes`, by pool and name, adds the lines of --details."""
    run, (group, gid) = job.run, cluster.group(job.run["user"])
    array = f"ArrayJobId={job.array_id} ArrayTaskId={job.task_id} " if job.array_id else ""
    throttle = f"ArrayTaskThrottle={run['array_at_once']} " if run["array_at_once"] else ""
    only, avoid = (hostlists.compress(run[key]) or NULL for key in ("only_nodes", "avoid_nodes"))
    per_task, batch = run["tasks"]["cpus"], not run["foreground"]
    asked, in_all = job.asked, job.asked.get("gpus_in_all")
    least_cpus = max((per_task or 1) * (run["tasks"]["per_node"] or 1), asked.get("least_cpus") or 1)
    least_memory = f"MinMemoryNode={0 if asked.get('memory_per_gpu') else size(run['memory'])}"
    if asked.get("memory_per_cpu"):
        least_memory = f"MinMemoryCPU={size(asked['memory_per_cpu'])}"
    last_scheduled = timestamp(job.start or job.end or time.time())
    gpu = f"gres:gpu:{run['gpu_model']}" if run["gpu_model"] else "gres:gpu"
    lines = [
        f"JobId={run['id']} {array}{throttle}JobName={job.name}",
        f"UserId={run['user']}({cluster.uid(run['user'])}) GroupId={group}({gid}) MCS_label=N/A",
        f"Priority={job.priority} Nice=0 Account={job.account or NULL} QOS={job.qos}",
        f"JobState={job.state} Reason={job.reason} Dependency={job.dependency}",
        f"Requeue={run['requeue']:d} Restarts={run['restarts']} BatchFlag={batch:d} Reboot=0 ExitCode={job.exit_code}",
        f"DerivedExitCode={job.derived_exit_code}" if nodes is not None else None,
        f"RunTime={duration(job.elapsed)} TimeLimit={duration(run['time'])} TimeMin=N/A",
        f"SubmitTime={timestamp(job.submitted)} EligibleTime={timestamp(job.eligible)}",
        f"AccrueTime={timestamp(job.eligible)}",
        f"StartTime={timestamp(job.expected_start)} EndTime={timestamp(job.expected_end)} Deadline=N/A",
        f"SuspendTime=None SecsPreSuspend=0 LastSchedEval={last_scheduled} Scheduler=Main",
        f"Partition={run['pool']} AllocNode:Sid=localhost:0",
        f"ReqNodeList={only} ExcNodeList={avoid}",
        f"NodeList={job.node_list}",
        f"BatchHost={job.nodes[0]}" if job.nodes else None,
        f"NumNodes={job.node_count} NumCPUs={job.cpus} NumTasks={job.tasks} CPUs/Task={per_task or 1} "
        "ReqB:S:C:T=0:0:*:*",
        f"TRES={','.join(job.resources())}",
        f"Socks/Node=* NtasksPerN:B:S:C={run['tasks']['per_node'] or 0}:0:*:* CoreSpec=*",
        *(_allocation_lines(job, nodes) if nodes is not None and job.nodes else ()),
        f"MinCPUsNode={least_cpus if asked else whole_cpus(run['cpus'])} {least_memory} MinTmpDiskNode=0",
        f"Features={NULL} DelayBoot=00:00:00",
        f"OverSubscribe={'NO' if asked.get('exclusive') else 'OK'} Contiguous=0 Licenses={NULL} Network={NULL}",
        f"Command={job.command or NULL}",
        f"WorkDir={run['folder'] or NULL}",
        run["comment"] and f"Comment={run['comment']} ",
        run["redirects"] and f"StdErr={job.file('stderr')}",
        run["redirects"] and f"StdIn={job.file('stdin')}",
        run["redirects"] and f"StdOut={job.file('stdout')}",
        "Power=",
        asked.get("cpus_per_gpu") and f"CpusPerTres=gres:gpu:{asked['cpus_per_gpu']}",
        asked.get("memory_per_gpu") and f"MemPerTres=gres:gpu:{asked['memory_per_gpu'] // MIB}",
        in_all and f"TresPerJob={gpu}:{in_all}",
        job.gres and not (in_all or run["tasks"]["gpus"]) and f"TresPerNode={job.gres}",
        run["tasks"]["gpus"] and f"TresPerTask={gpu}:{run['tasks']['gpus']}",
        asked.get("mail_on") and _mail_line(job),
    ]
    return [*(line for line in lines if line), ""]


def _allocation_lines(job: Job, nodes: dict[tuple[str, str], Node]) -> list[str]:
    """Return the job's CPUs, memory and GPUs on each node. As in Slurm, an ended job's GPUs are only counted."""
    counts: Counter[str] = Counter()
    run, lines = job.run, []
    for name in job.nodes:
        node = nodes.get((run["pool"], name))
        held = node.slots_among(run["slots"]) if node else {}
        counts.update({kind: len(numbers) for kind, numbers in held.items()})
        gres = ",".join(f"gpu:{kind}:{len(numbers)}(IDX:{ranges(numbers)})" for kind, numbers in held.items())
        cpu_ids = ranges(job.attempt.get("cpu_ids", ())) or "N/A"
        lines.append(f"  Nodes={name} CPU_IDs={cpu_ids} Mem={run['memory'] // MIB} GRES={'' if job.end else gres}")
    total = ",".join(f"gpu:{kind}:{count}" for kind, count in counts.items())
    if run["gpus"] and not total:  # its engine does not say which they are
        total = f"gpu:{run['gpus'] * job.node_count}"
    return [f"JOB_GRES={total or NULL}", *lines]


def _mail_line(job: Job) -> str:
    types = ",".join(_MAIL_TYPES.get(event, event.upper()) for event in job.asked["mail_on"])
    return f"MailUser={','.join(job.asked['mail_to']) or job.run['user']} MailType={types}"


def _node_lines(node: Node) -> list[str]:
    info, held = node.info, sum(bool(slot["run"]) for slot in node.info["slots"])
    use = node.use.upper() + ("+DRAIN" if node.closed else "")
    state = "DOWN+NOT_RESPONDING" if node.state == "down*" else use
    return [
        f"NodeName={node.name} CoresPerSocket={node.cpus} ",
        f"CPUAlloc={node.cpus_held} CPUEfctv={node.cpus} CPUTot={node.cpus} CPULoad=N/A",
        f"AvailableFeatures={NULL}",
        f"ActiveFeatures={NULL}",
        f"Gres={node.gres}",
        f"GresUsed={node.gres_used}",
        f"NodeAddr={node.name} NodeHostName={node.name} Version={VERSION.split()[1]}",
        f"RealMemory={info['memory'] // MIB} AllocMem={info['memory_held'] // MIB} FreeMem={node.memory_free // MIB} "
        "Sockets=1 Boards=1",
        f"State={state} ThreadsPerCore=1 TmpDisk=0 Weight=1 Owner=N/A MCS_label=N/A",
        f"Partitions={node.pool} ",
        f"CfgTRES={','.join(resources(node.cpus, info['memory'], len(info['slots'])))}",
        f"AllocTRES={','.join(resources(node.cpus_held, info['memory_held'], held, billed=False))}",
        *([f"Reason={info['trouble']}"] if info["trouble"] else []),
    ]


def _partition_lines(cluster: ServerState, name: str, nodes: list[Node]) -> list[str]:
    cpus, memory = sum(node.cpus for node in nodes), sum(node.info["memory"] for node in nodes)
    gpus, longest = sum(len(node.info["slots"]) for node in nodes), cluster.max_runtime
    state = "DOWN" if all(node.state == "down*" for node in nodes) else "UP"
    return [
        f"PartitionName={name}",
        f"AllowGroups=ALL AllowAccounts={','.join(cluster.pools[name]['teams']) or 'ALL'} AllowQos=ALL",
        f"AllocNodes=ALL Default={'YES' if name == next(iter(cluster.pools)) else 'NO'} QoS=N/A",
        f"DefaultTime={duration(longest) if longest else 'NONE'} DisableRootJobs=NO ExclusiveUser=NO GraceTime=0 "
        "Hidden=NO",
        f"MaxNodes=UNLIMITED MaxTime={duration(longest)} MinNodes=0 LLN=NO MaxCPUsPerNode=UNLIMITED",
        f"Nodes={hostlists.compress(node.name for node in nodes) or NULL}",
        "PriorityJobFactor=1 PriorityTier=1 RootOnly=NO ReqResv=NO OverSubscribe=NO",
        "OverTimeLimit=NONE PreemptMode=OFF",
        f"State={state} TotalCPUs={cpus} TotalNodes={len(nodes)} SelectTypeParameters=NONE",
        f"JobDefaults={NULL}",
        "DefMemPerNode=UNLIMITED MaxMemPerNode=UNLIMITED",
        f"TRES={','.join(resources(cpus, memory, gpus, len(nodes)))}",
    ]


def _settings(cluster: ServerState) -> dict[str, object]:
    """Return the slurm.conf settings that tools read, with the values that would make Slurm behave as Rota does."""
    pool = next(iter(cluster.pools.values()))
    return {
        "AccountingStorageTRES": "cpu,mem,node,billing,gres/gpu",
        "AccountingStorageType": "accounting_storage/slurmdbd",
        "ClusterName": CLUSTER,
        "GresTypes": "gpu",
        "JobRequeue": 1,
        "MaxArraySize": MAX_TASKS,
        "MinJobAge": f"{MIN_JOB_AGE} sec",
        "MpiDefault": "none",
        "PriorityType": "priority/basic" if pool["order"] == "fifo" else "priority/multifactor",
        "SchedulerType": "sched/builtin" if pool["backfill"] == "none" else "sched/backfill",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_CORE_MEMORY",
        "SLURM_VERSION": VERSION.split()[1],
    }
