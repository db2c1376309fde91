"""The warnings and refusals of sbatch, srun and salloc for options that Rota cannot obey. None is silently ignored."""

from __future__ import annotations

import re

from rota.slurm_syntax import CLUSTER

NO_CONTAINERS = "the work would run outside the container that it expects"
CONTAINERS = ("container", "container-image", "image")
REFUSED = {**dict.fromkeys(("gid", "uid"), "a job runs as whoever submits it"), "nodefile": "use --nodelist"}
REFUSED_BY_SRUN = {
    **REFUSED,
    **dict.fromkeys((*CONTAINERS, "container-name"), NO_CONTAINERS),
    **dict.fromkeys(("epilog", "prolog", "task-epilog", "task-prolog"), "run it from the command itself"),
    "het-group": "a job has only one part",
    "multi-prog": "choose the program in a script, by $SLURM_PROCID",
    "no-allocate": "a step runs only inside a job",
    "test-only": "use sbatch --test-only",
}
LAYOUT_OPTIONS = ("distribution", "gpu-bind")
# Options that Rota obeys for a job, for a step, or for both. Any other gets a warning.
FOR_A_JOB = frozenset(
    """
    account array begin chdir comment cpus-per-gpu cpus-per-task dependency error exclude export gpus gpus-per-node
    gpus-per-task gres hold ignore-pbs immediate input job-name kill-on-invalid-dep mail-type mail-user mem mem-per-cpu
    mem-per-gpu mincpus no-bell no-requeue nodelist nodes ntasks ntasks-per-gpu ntasks-per-node open-mode output
    overcommit parsable partition propagate quiet requeue signal test-only time use-min-nodes verbose wait
    wait-all-nodes wrap
    """.split()  # noqa: SIM905
)
FOR_A_STEP = frozenset(
    """
    chdir cpus-per-task disable-status error exact exclude exclusive export gpus gpus-per-node gpus-per-task gres
    immediate input job-name jobid kill-on-bad-exit label nodelist nodes ntasks ntasks-per-gpu ntasks-per-node open-mode
    output overcommit overlap preserve-env propagate pty quiet quit-on-interrupt relative time unbuffered verbose wait
    """.split()  # noqa: SIM905
)
_NO_TOPOLOGY = "Rota counts CPUs, and not sockets, cores or threads"
_NO_PRIORITY = "jobs start in their pool's order, which `rota why` explains"
# For each of these, the values that ask for what Rota does anyway, and what to say of the others.
_PARTLY = {
    "clusters": (f"{CLUSTER}|all", f"there is one cluster, {CLUSTER}; choose a pool with --partition"),
    "cpu-bind": (r"((q|quiet|no|none|cores?|threads?)(,|$))+", "each task is bound to its own CPUs, or to none"),
    "distribution": (r"(block|cyclic|\*)(:\*)*", "tasks are numbered by block or cyclic over nodes, and no more"),
    "exclusive": ("", "other people's jobs may share the node; plain --exclusive takes all of it"),
    "gpu-bind": (r"(verbose,)?(none|closest|single:[1-9][0-9]{0,5})", "use --gpus-per-task"),
    "mpi": ("none", "tasks get no PMI, so start an MPI program with mpirun"),
    "nice": ("0", _NO_PRIORITY),
    "ntasks-per-core": ("1", _NO_TOPOLOGY),
    "qos": ("normal|", "it is only a label here, and changes no limit or priority"),
}
_REASONS = {
    **dict.fromkeys(("bb", "bbf"), "there are no burst buffers"),
    **dict.fromkeys(("constraint", "prefer"), "nodes have no features; name a GPU model as in --gres=gpu:a100:1"),
    **dict.fromkeys(
        ("core-spec", "cores-per-socket", "extra-node-info", "hint", "sockets-per-node", "thread-spec"), _NO_TOPOLOGY
    ),
    "bcast": "the program is not copied to other nodes",
    "deadline": "the job stays in the queue however late it is",
    "get-user-env": "use --export=NONE, which gives a login's environment",
    "licenses": "Rota does not count licences",
    "module": "load modules in the script",
    "no-kill": "a job is requeued when any of its nodes is lost",
    "ntasks-per-socket": "use --ntasks-per-node",
    "oversubscribe": "a job's CPUs and GPUs are its own",
    "priority": _NO_PRIORITY,
    "reservation": "there are no advance reservations",
    "threads-per-core": _NO_TOPOLOGY,
    "time-min": "a job waits until it can have all of --time",
    "tmp": "Rota does not count temporary disk space",
    "x11": "displays are not forwarded",
}


def why_ignored(name: str, value: str) -> str | None:
    """Return why an option that is not always obeyed is ignored, or None if this value asks for what Rota does."""
    if name in _PARTLY:
        obeyed, reason = _PARTLY[name]
        return None if re.fullmatch(obeyed, value) else reason
    return None if value.lower() == "none" else _REASONS.get(name, "Rota has nothing like it")
