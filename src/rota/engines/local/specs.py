"""Turns a launch into a supervisor's spool."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from rota.dialect import patterns
from rota.engines.local.devices import gpu_files
from rota.engines.local.isolation import Isolation
from rota.engines.local.leases import Lease
from rota.engines.local.machine import Machine
from rota.engines.local.nvml import Gpu
from rota.engines.protocol import Launch, Rejected, Unreachable
from rota.engines.variables import slurm_variables
from rota.engines.zipapp import with_commands
from rota.model.units import whole_cores
from rota.supervisor.channel import encode
from rota.supervisor.spool import EarlySignal, Files, Identity, Node, Spec, Spool

# Marks a job's processes, so that they can be found should their supervisor die where there are no cgroups.
MARK = "ROTA_SPOOL"

_PROCESSES_PER_CORE, _LEAST_PROCESSES = 1024, 4096


def write_spool(
    spool: Spool,
    launch: Launch,
    lease: Lease,
    machine: Machine,
    isolation: Isolation,
    processes: int | None,
    zipapp: Path,
) -> None:
    request, shape = launch.request, launch.grant.shape
    if missing := [uuid for uuid in lease.slots if uuid not in machine.gpus]:
        raise Unreachable(f"GPU {missing[0]} is no longer there")
    gpus = [machine.gpus[uuid] for uuid in lease.slots]
    allowed = {device for gpu in gpus for device in gpu.devices}
    known = {device for gpu in machine.gpus.values() for device in gpu.devices}.union(gpu_files().values())
    known = known.union(*(gpu.neighbours for gpu in gpus))
    alone = isolation.hides_gpus and all(gpu.separable for gpu in gpus)
    identity = _identity(launch)

    _make_folder(spool.path)
    spool.write("lease", encode(lease))
    spool.write("token", launch.token.encode(), identity)
    command = list(request.command)
    if script := launch.script:
        _make_folder(spool.file("script"))
        spool.write(f"script/{script.name}", os.fsencode(script.text), identity, 0o700)
        command = [*script.interpreter, spool.file(f"script/{script.name}"), *command]
    numbers = sorted(gpu.slot.index for gpu in gpus)
    environment = {
        **_rendezvous(machine.name, lease.port, len(gpus)),
        **launch.environment,
        **slurm_variables(launch, [machine.name], 0, numbers),
        **_visible(gpus, alone, machine.cuda_order),
        "ROTA_TOKEN_FILE": spool.file("token"),
        MARK: spool.path,
    }
    early = request.early_signal
    spool.prepare(
        Spec(
            name=str(launch.attempt),
            command=command,
            folder=request.folder or launch.account.home,
            environment=environment | with_commands(zipapp, environment, _logs_in(command)),
            umask=request.umask,
            identity=identity,
            attachment=request.attachment,
            window=list(request.window),
            time=launch.grant.time,
            grace=launch.grace,
            memory=shape.memory,
            processes=processes or max(_PROCESSES_PER_CORE * whole_cores(shape.millicpus), _LEAST_PROCESSES),
            cores=lease.cores,
            cgroups=isolation.cgroups,
            denied_devices=[list(device) for device in sorted(known - allowed)],
            sandbox=isolation.sandbox(allowed),
            files=_files(launch, environment),
            early_signal=EarlySignal(early.number, early.seconds, "batch" if early.batch else "steps")
            if early
            else None,
            nodes=[Node(machine.name, whole_cores(shape.millicpus), numbers)],
        )
    )


def _logs_in(command: Sequence[str]) -> bool:
    """Whether it looks like `bash -l`. A wrong guess of yes does no harm."""
    return any(re.search(r"(?:^| )(?:--login|-[a-z]*l[a-z]*)(?: |$)", word) for word in command[1:4])


def _files(launch: Launch, environment: Mapping[str, str]) -> Files | None:
    if not (redirects := launch.request.redirects):
        return None
    names = (redirects.stdin, redirects.stdout, redirects.stderr)
    stdin, stdout, stderr = (name and patterns.expand(name, environment) for name in names)
    return Files(stdin, stdout, stderr, redirects.append or launch.attempt.number > 1)


def _make_folder(path: str) -> None:
    """The job's owner can pass through it, but neither list nor change it."""
    Path(path).mkdir()
    Path(path).chmod(0o711)


def _identity(launch: Launch) -> Identity | None:
    account = launch.account
    if os.geteuid() == 0:
        return Identity(account.uid, account.gid, list(account.groups))
    if account.uid != os.geteuid():
        raise Rejected(f"Only a root server can run a job as {account.name}.")
    return None


def _rendezvous(node: str, port: int, gpus: int) -> dict[str, str]:
    # A machine's own name often does not resolve, and one node needs no more than loopback.
    address = "127.0.0.1"
    return {
        "ROTA_NODES": node,
        "ROTA_NODE_RANK": "0",
        "MASTER_ADDR": address,
        "MASTER_PORT": str(port),
        "PET_NNODES": "1",
        "PET_NODE_RANK": "0",
        "PET_MASTER_ADDR": address,
        "PET_MASTER_PORT": str(port),
        "PET_NPROC_PER_NODE": str(gpus or 1),
    }


def _visible(gpus: Sequence[Gpu], alone: bool, cuda_order: bool) -> dict[str, str]:
    """Integers wherever they are sure, since some programs cannot read a UUID.

    CUDA numbers only the devices that it can open, so those of a job that is `alone` with its own start from 0.
    """
    slots = sorted((gpu.slot for gpu in gpus), key=lambda slot: slot.index)
    instances = any(slot.kind.profile for slot in slots)
    if alone and not (instances and len(slots) > 1):
        names = [str(place) for place in range(len(slots))]
    elif cuda_order and not instances:
        names = [str(slot.index) for slot in slots]
    else:
        names = [slot.uuid for slot in slots]
    real = [slot.uuid for slot in slots if not slot.simulated]
    return {
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        "CUDA_VISIBLE_DEVICES": ",".join(names),
        "NVIDIA_VISIBLE_DEVICES": ",".join(real) or "void",
        "ROTA_SLOTS": ",".join(slot.uuid for slot in slots),
    }
