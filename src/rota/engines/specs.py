"""The parts of a supervisor's spec that are the same on every engine."""

import re
from collections.abc import Sequence

from rota.dialect import ulimits
from rota.engines.protocol import Launch
from rota.model.mounts import MountKind
from rota.supervisor.spool import Bind, EarlySignal, Files


def files_of(launch: Launch) -> Files | None:
    """Their names are still patterns."""
    if not (redirects := launch.request.redirects):
        return None
    return Files(redirects.stdin, redirects.stdout, redirects.stderr, redirects.append or launch.attempt.number > 1)


def binds_of(launch: Launch) -> list[Bind]:
    """Where a volume is a folder of the node's."""
    folders = (mount for mount in launch.mounts if mount.kind is not MountKind.BUCKET)
    return [Bind(launch.source_of(each), each.target, each.read_only, each.standard) for each in folders]


def early_signal_of(launch: Launch) -> EarlySignal | None:
    early = launch.request.early_signal
    return EarlySignal(early.number, early.seconds, "batch" if early.batch else "steps") if early else None


def limits_of(launch: Launch, *, local: bool) -> list[list[int]]:
    """Return the submitter's soft limits that apply on the job's node.

    Only a Slurm job takes them to another machine. MEMLOCK stays that machine's, since RDMA fails under a desktop's.
    """
    limits = dict(launch.request.ulimits) if local or launch.request.is_slurm_job else {}
    if launch.request.is_slurm_job:  # scripts read their memory from `ulimit -m`, which Linux does not enforce
        limits["RSS"] = launch.grant.shape.memory
    return ulimits.numbered({name: soft for name, soft in limits.items() if local or name != "MEMLOCK"})


def logs_in(command: Sequence[str]) -> bool:
    """Whether it looks like `bash -l`. A wrong guess of yes does no harm."""
    return any(re.search(r"(?:^| )(?:--login|-[a-z]*l[a-z]*)(?: |$)", word) for word in command[1:4])
