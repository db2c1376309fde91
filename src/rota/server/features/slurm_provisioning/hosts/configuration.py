"""Writes the text of the files in /etc/slurm and of the settings for systemd, which are the same on every host."""

import re
from collections.abc import Iterator

from rota.model.pools import Backfill, Pool, QueueOrder
from rota.model.units import MIB
from rota.server.features.slurm_provisioning.model import Card, Host, OwnCluster
from rota.wire.pools import Role

_HEADING = "# Rota writes this file, and undoes changes to it.\n"
_FOR_JOBS = 0.9  # of a node's memory

_CGROUP = """\
CgroupPlugin=autodetect
ConstrainCores=yes
ConstrainDevices=yes
ConstrainRAMSpace=yes
ConstrainSwapSpace=yes
"""
_JOB_CONTAINER = """\
AutoBasePath=true
BasePath=/run/slurm-jobs
Dirs=/dev/shm
Shared=true
"""
_PRIVATE_SHM = {"JobContainerType": "job_container/tmpfs", "PrologFlags": "Contain"}
# The database knows slurmdbd by its uid, so there is no password.
DATABASE = f"""{_HEADING}\
AuthType=auth/munge
DbdHost=localhost
SlurmUser=slurm
PidFile=/run/slurmdbd.pid
LogFile=/var/log/slurm/slurmdbd.log
StorageType=accounting_storage/mysql
StorageHost=localhost
StorageUser=slurm
StorageLoc=rota_slurm
"""
# Debian's units never restart a daemon, even one that gave up at boot because another was late.
_RESTART = f"""{_HEADING}\
[Unit]
StartLimitIntervalSec=0
[Service]
Restart=on-failure
RestartSec=10
"""
# slurmd gives up if a card's device file is missing, and nothing makes those until the driver is first used.
_NODE = """\
[Unit]
After=nvidia-persistenced.service
RequiresMountsFor={shared}
[Service]
ExecStartPre=-/bin/sh -c '! command -v nvidia-smi || nvidia-smi --list-gpus'
"""
# Slurm's jobs are in no login session, so logind would delete their shared memory when their owner logs out.
_LOGIND = f"{_HEADING}[Login]\nRemoveIPC=no"
_FIXED = {
    "AuthType": "auth/munge",
    "SlurmUser": "slurm",
    "StateSaveLocation": "/var/lib/slurm/slurmctld",
    "SlurmdSpoolDir": "/var/lib/slurm/slurmd",
    "SlurmctldPidFile": "/run/slurmctld.pid",
    "SlurmdPidFile": "/run/slurmd.pid",
    "SlurmctldLogFile": "/var/log/slurm/slurmctld.log",
    "SlurmdLogFile": "/var/log/slurm/slurmd.log",
    "MailProg": "/bin/true",
    "MpiDefault": "none",
    "ProctrackType": "proctrack/cgroup",
    "TaskPlugin": "task/cgroup,task/affinity",
    "JobAcctGatherType": "jobacct_gather/cgroup",
    "SelectType": "select/cons_tres",
    "SelectTypeParameters": "CR_Core_Memory",
    "GresTypes": "gpu",
    "SchedulerType": "sched/backfill",
    "PriorityType": "priority/multifactor",
    "JobRequeue": "1",
    "ReturnToService": "2",
    "SlurmdTimeout": "120",
    "AccountingStorageType": "accounting_storage/slurmdbd",
    "AccountingStorageEnforce": "associations,limits,qos",
    "AccountingStorageTRES": "gres/gpu",
}
# With no weight at all, jobs start in order of arrival.
_ORDERS = {
    QueueOrder.FIFO: {},
    QueueOrder.FAIRSHARE: {"PriorityWeightFairshare": "100000"},
    QueueOrder.RESPONSIVE: {
        "PriorityWeightAge": "10000",
        "PriorityWeightJobSize": "10000",
        "PriorityFavorSmall": "YES",
        "PriorityMaxAge": "1-0",
    },
}


def files(cluster: OwnCluster, pool: Pool, half_life: float) -> dict[str, str]:
    """Return the text of slurm.conf and the files beside it, under the names of slurm.sh's variables."""
    nodes = [host for host in cluster.having(Role.COMPUTE) if host.topology]
    settings = {
        "ClusterName": cluster.name,
        "SlurmctldHost": f"{cluster.scheduler.name}({cluster.scheduler.address})",
        "AccountingStorageHost": cluster.scheduler.address,
        **_FIXED,
        **(_PRIVATE_SHM if cluster.private_shm else {}),
        **({"CommunicationParameters": "EnableIPv6"} if any(":" in host.address for host in cluster.hosts) else {}),
        "DefMemPerCPU": str(min((_memory(host) // host.cpus for host in nodes), default=1024)),
        "SchedulerParameters": "bf_interval=-1" if pool.backfill is Backfill.NONE else f"bf_max_job_test={pool.depth}",
        "PriorityDecayHalfLife": str(max(round(half_life / 60), 1)),
        **_ORDERS[pool.order],
    }
    replaced = {key.lower() for key in cluster.settings}
    settings = {key: text for key, text in settings.items() if key.lower() not in replaced} | dict(cluster.settings)
    # Fair share then goes by GPUs, where there are any.
    billing = ' TRESBillingWeights="CPU=1,GRES/gpu=100"' if any(host.cards for host in nodes) else ""
    lines = [
        *(f"{key}={text}" for key, text in settings.items()),
        *map(_node, nodes),
        f"PartitionName={cluster.name} Nodes=ALL Default=YES MaxTime=INFINITE State=UP{billing}",
    ]
    return {
        "slurm_conf": _HEADING + "\n".join(lines),
        "gres_conf": _HEADING + "\n".join(line for host in nodes for line in _devices(host)),
        "cgroup_conf": _HEADING + _CGROUP,
        "job_container_conf": _HEADING + _JOB_CONTAINER,
    }


def units(cluster: OwnCluster) -> dict[str, str]:
    """Return the text of the drop-ins for systemd, under the names of slurm.sh's variables."""
    return {"daemon_unit": _RESTART, "slurmd_unit": _RESTART + _NODE.format(shared=cluster.shared), "logind": _LOGIND}


def _node(host: Host) -> str:
    types = [_type(card) for card in host.cards]
    gres = " Gres=" + ",".join(f"gpu:{each}:{types.count(each)}" for each in dict.fromkeys(types)) if types else ""
    return f"NodeName={host.name} NodeAddr={host.address} {host.topology} RealMemory={_memory(host)}{gres}"


def _devices(host: Host) -> Iterator[str]:
    for card in sorted(host.cards, key=lambda card: card.minor):
        yield f"NodeName={host.name} Name=gpu Type={_type(card)} File=/dev/nvidia{card.minor}"


def _type(card: Card) -> str:
    return "_".join(word for word in re.findall("[a-z0-9]+", card.model.lower()) if word != "nvidia") or "gpu"


def _memory(host: Host) -> int:
    return int(host.memory * _FOR_JOBS) // MIB
