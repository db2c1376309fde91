"""Builds the spec that a supervisor runs: its common fields, its buckets and mounts, and its SLURM_* variables.

Only a Slurm job has SLURM_* in its environment, since libraries take them to mean that srun has started their workers.
Any other run's are kept in its spec, for the tasks of an `srun` that it may call.
"""

import re
import socket
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from rota.engines.protocol import Launch
from rota.model.storage.mounts import MountKind, of_kind
from rota.model.units import MIB, whole_cores
from rota.node.buckets.plans import BucketPlan
from rota.node.spool import Bind, EarlySignal, Files, Identity, Spec, Spool
from rota.slurm_syntax import CLUSTER, hostlists, ulimits
from rota.storage.space import Resource, room_for_runs, space


def build_spec(launch: Launch, command: list[str], environment: Mapping[str, str], *, local: bool) -> Spec:
    """Return the spec that a launch has on any engine. Each engine adds its own fields with `replace`.

    `local` is whether the job runs on the server's machine. The names of its log files are still patterns.
    """
    request, redirects, early = launch.request, launch.request.redirects, launch.request.early_signal
    files = None
    if redirects:
        append = redirects.append or launch.attempt.number > 1
        files = Files(redirects.stdin, redirects.stdout, redirects.stderr, append)
    return Spec(
        name=str(launch.attempt),
        command=command,
        folder=request.folder,
        environment=dict(environment),
        umask=request.umask,
        limits=_limits(launch, local=local),
        attachment=request.attachment,
        window=list(request.window),
        time=launch.grant.time,
        grace=launch.grace,
        needs_gpu=bool(launch.grant.shape.gpus.count),
        files=files,
        early_signal=EarlySignal(early.number, early.seconds, "batch" if early.batch else "steps") if early else None,
    )


def command_of(launch: Launch, spool: Spool) -> list[str]:
    """Return the job's command line. The caller writes its script, if it has one, to `script/NAME` in the spool."""
    script, words = launch.script, launch.request.command
    return [*script.interpreter, spool.file(f"script/{script.name}"), *words] if script else list(words)


def binds_of(launch: Launch) -> list[Bind]:
    """Return the bind mounts for all but the launch's buckets, on an engine whose volumes are folders of the node."""
    folders = (mount for mount in launch.mounts if mount.kind is not MountKind.BUCKET)
    return [Bind(launch.source_of(each), each.target, each.read_only, each.standard) for each in folders]


def is_login_shell(command: Sequence[str]) -> bool:
    """Return whether the command looks like `bash -l`. A wrong guess of yes does no harm."""
    return any(re.search(r"(?:^| )(?:--login|-[a-z]*l[a-z]*)(?: |$)", word) for word in command[1:4])


def bucket_plan(
    launch: Launch,
    folder: str,
    programs: Sequence[str],
    owner: Identity | None = None,
    *,
    kept: bool = False,
    copied: bool = False,
    spread: bool = False,
) -> BucketPlan:
    """Return the plan by which the mounter puts the launch's buckets in `folder`.

    With `copied`, every bucket is copied and not mounted. So it is with `spread`, where several nodes share the folder.
    """
    buckets = [replace(each, copied=each.copied or copied or spread) for each in launch.buckets]
    # Only a root server's own machine has an owner to change to, and there the disk is the database's too.
    keep_free = _space_to_keep_free(Path(folder).parents[1]) if owner else 0
    return BucketPlan(folder, buckets, list(programs), owner, kept, spread, keep_free)


def with_buckets_placed(launch: Launch, plan: BucketPlan) -> Launch:
    """Return the launch with each bucket mount turned into a mount of that bucket's folder on the node."""
    placed = {
        mount: replace(mount, kind=MountKind.PATH, source=f"{plan.folder}/{launch.in_buckets[mount.target]}")
        for mount in of_kind(MountKind.BUCKET, launch.mounts)
    }
    return replace(launch, mounts=tuple(placed.get(mount, mount) for mount in launch.mounts))


def split_slurm_variables(launch: Launch, variables: dict[str, str]) -> tuple[dict[str, str], dict[str, str]]:
    """Return the SLURM_* variables for the job's environment, and those for its spec. One of the two is empty."""
    return (variables, {}) if launch.request.is_slurm_job else ({}, variables)


def slurm_variables(launch: Launch, nodes: Sequence[str], rank: int, gpu_numbers: Sequence[int]) -> dict[str, str]:
    """Return the SLURM_* variables for the node at `rank`.

    Old and new spellings are both set, and what was not asked for is left out.
    """
    request, grant, account = launch.request, launch.grant, launch.account
    tasks, cpus, count = request.tasks, whole_cores(grant.shape.millicpus), _task_count(launch)
    per_cpu, per_gpu = (request.sizing.memory_per_cpu, request.sizing.memory_per_gpu) if request.sizing else (0, 0)
    each, extra = divmod(count or len(nodes), len(nodes))
    variables = {
        ("JOB_ID", "JOBID"): launch.attempt.run,
        ("JOB_NODELIST", "NODELIST"): hostlists.compress(nodes),
        ("JOB_NUM_NODES", "NNODES"): len(nodes),
        # Lightning starts no workers of its own once it sees this.
        ("NTASKS", "NPROCS"): count,
        ("GTIDS", "LOCALID", "PROCID"): 0,
    }
    singles = {
        "CLUSTER_NAME": CLUSTER,
        "CPUS_ON_NODE": cpus,
        "CPUS_PER_TASK": tasks.cpus,
        "GPUS_ON_NODE": len(gpu_numbers) or None,
        "JOB_ACCOUNT": grant.team or request.account,
        "JOB_CPUS_PER_NODE": hostlists.repeats([cpus] * len(nodes)),
        "JOB_GID": account.gid,
        "JOB_GPUS": ",".join(map(str, gpu_numbers)) or None,
        "JOB_NAME": request.name,
        "JOB_PARTITION": grant.pool,
        "JOB_QOS": request.qos or "normal",
        "JOB_UID": account.uid,
        "JOB_USER": account.name,
        "MEM_PER_CPU": per_cpu // MIB if per_cpu else None,
        "MEM_PER_GPU": per_gpu // MIB if per_gpu else None,
        "MEM_PER_NODE": None if per_cpu or per_gpu else grant.shape.memory // MIB,
        "NODEID": rank,
        "NODE_ALIASES": "(null)",
        "NTASKS_PER_NODE": tasks.per_node,
        "SUBMIT_DIR": request.submitted_in or request.folder or account.home,
        "SUBMIT_HOST": socket.gethostname(),
        "TASKS_PER_NODE": hostlists.repeats(each + (at < extra) for at in range(len(nodes))),
        "TOPOLOGY_ADDR": nodes[rank],
        "TOPOLOGY_ADDR_PATTERN": "node",
    }
    named = singles | {name: value for names, value in variables.items() for name in names}
    return _with_prefix(named) | run_variables(launch) | {"SLURMD_NODENAME": nodes[rank], "HOSTNAME": nodes[rank]}


def run_variables(launch: Launch) -> dict[str, str]:
    """Return the SLURM_* variables that even a real Slurm cannot know, since each attempt is a new job to it."""
    return _with_prefix({"RESTART_COUNT": int(launch.environment.get("ROTA_RESTARTS", 0)) or None, **_array(launch)})


def _limits(launch: Launch, *, local: bool) -> list[list[int]]:
    """Return the submitter's soft limits that apply on the job's node.

    Only a Slurm job takes them to another machine. MEMLOCK stays that machine's, since RDMA fails under a desktop's.
    """
    limits = dict(launch.request.ulimits) if local or launch.request.is_slurm_job else {}
    if launch.request.is_slurm_job:  # scripts read their memory from `ulimit -m`, which Linux does not enforce
        limits["RSS"] = launch.grant.shape.memory
    return ulimits.numbered({name: soft for name, soft in limits.items() if local or name != "MEMLOCK"})


def _space_to_keep_free(home: Path) -> int:
    return space(home, Resource.BYTES).free - room_for_runs(home)


def _with_prefix(named: Mapping[str, object]) -> dict[str, str]:
    return {f"SLURM_{name}": str(value) for name, value in named.items() if value is not None}


def _task_count(launch: Launch) -> int | None:
    tasks, sizing, shape = launch.request.tasks, launch.request.sizing, launch.grant.shape
    per_gpu = (sizing.tasks_per_gpu or 0) if sizing else 0
    per_node = tasks.per_node or per_gpu * shape.gpus.count
    return tasks.count or per_node * shape.nodes or None


def _array(launch: Launch) -> dict[str, object]:
    if not (indices := launch.array):
        return {}
    return {
        "ARRAY_JOB_ID": launch.environment["ROTA_ARRAY_ID"],
        "ARRAY_TASK_ID": launch.environment["ROTA_ARRAY_INDEX"],
        "ARRAY_TASK_COUNT": len(indices),
        "ARRAY_TASK_MIN": indices.first,
        "ARRAY_TASK_MAX": indices.last,
        "ARRAY_TASK_STEP": indices.spans[0][2] if len(indices.spans) == 1 else 1,
    }
