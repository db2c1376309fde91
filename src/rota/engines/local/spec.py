"""Writes the spool of an attempt on this machine."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rota.engines.local.containers.containers import Sandbox
from rota.engines.local.containers.spec import contained, on_image
from rota.engines.local.gpus.slots import Gpu
from rota.engines.local.isolation import Isolation
from rota.engines.local.leases import Lease
from rota.engines.local.machine import Machine
from rota.engines.protocol import Launch, Rejected, Unreachable
from rota.engines.spec import (
    binds_of,
    bucket_plan,
    build_spec,
    command_of,
    is_login_shell,
    slurm_variables,
    split_slurm_variables,
    with_buckets_placed,
)
from rota.engines.zipapp import with_commands
from rota.model.units import whole_cores
from rota.node.buckets.plans import PLAN
from rota.node.channel import encode
from rota.node.gpus.vendor import VENDOR
from rota.node.rendezvous import rendezvous
from rota.node.spool import Bind, BuildPlan, Identity, Node, Spec, Spool

# Marks a job's processes, so that they can be found should their supervisor die where there are no cgroups.
MARK = "ROTA_SPOOL"

_PROCESSES_PER_CORE, _LEAST_PROCESSES = 1024, 4096
_SHARED_MEMORY = "/dev/shm/"


def write_spool(
    spool: Spool,
    launch: Launch,
    lease: Lease,
    machine: Machine,
    isolation: Isolation,
    processes: int | None,
    zipapp: Path,
    sandbox: Sandbox | None = None,
    build: BuildPlan | None = None,
) -> None:
    if launch.buckets:
        folder = f"{zipapp.parent}/buckets/{launch.attempt}"
        plan = bucket_plan(launch, folder, [launch.rclone or "rclone"], _identity(launch), kept=True)
        launch = with_buckets_placed(launch, plan)
    launch = on_image(launch, sandbox) if sandbox else launch
    request, shape = launch.request, launch.grant.shape
    gpus = gpus_of(machine, lease.slots)
    allowed = {device for gpu in gpus for device in gpu.devices}
    known = {device for gpu in machine.gpus.values() for device in gpu.devices}.union(VENDOR.device_files().values())
    known = known.union(*(gpu.neighbours for gpu in gpus))
    alone = bool(sandbox or isolation.hides_gpus) and all(gpu.separable for gpu in gpus)
    identity = _identity(launch)

    _make_folder(spool.path)
    spool.write("lease", encode(lease))
    if launch.buckets:
        spool.write(PLAN, encode(plan))
    spool.write("token", launch.token.encode(), identity)
    command = command_of(launch, spool)
    if script := launch.script:
        _make_folder(spool.file("script"))
        spool.write(f"script/{script.name}", os.fsencode(script.text), identity, 0o700)
    numbers = sorted(gpu.slot.index for gpu in gpus)
    slurm, for_srun = split_slurm_variables(launch, slurm_variables(launch, [machine.name], 0, numbers))
    environment = {
        **rendezvous([machine.name], lease.port, len(gpus), plain=not request.is_slurm_job),
        **launch.environment,
        **slurm,
        **_visible(gpus, alone, machine.in_pci_order),
        "ROTA_TOKEN_FILE": spool.file("token"),
        MARK: spool.path,
    }
    spec = build_spec(
        launch, command, environment | with_commands(zipapp, environment, is_login_shell(command)), local=True
    )
    spec = replace(
        spec,
        folder=request.folder or launch.account.home,
        slurm_variables=for_srun,
        identity=identity,
        memory=shape.memory,
        processes=processes or max(_PROCESSES_PER_CORE * whole_cores(shape.millicpus), _LEAST_PROCESSES),
        cores=lease.cores,
        needs_gpu=bool(gpus) and machine.has_kernel_module,
        cgroups=isolation.cgroups,
        denied_devices=[list(device) for device in sorted(known - allowed)],
        denied_files=isolation.denied_files(allowed),
        sandbox=isolation.sandbox(allowed),
        files=spec.files and spec.files.expanded(environment),
        nodes=[Node(machine.name, whole_cores(shape.millicpus), numbers)],
        binds=binds_of(launch),
        port_filter=isolation.port_filter(launch.account.uid, request.publish),
    )
    if build:
        context = spec.folder if launch.upload else None
        spec = replace(spec, build=replace(build, context=context), binds=[], sandbox=[])
    else:
        spec = contained(spec, launch, sandbox, zipapp, spool) if sandbox else _with_private_folders(spec, isolation)
    spool.prepare(spec)


def _with_private_folders(spec: Spec, isolation: Isolation) -> Spec:
    """Give a job outside a container its own TMPDIR and /dev/shm, but hide no folder that it must work in."""
    scratch = spec.environment.get("ROTA_SCRATCH", "")
    if scratch and "TMPDIR" not in spec.environment:
        spec = replace(spec, temporary_folder=f"{scratch}/.tmp")
    if _needs_machines_shared_memory(spec) or not isolation.separates_shared_memory(bool(spec.binds)):
        return spec
    kept = [Bind(spec.folder, spec.folder)] if f"{spec.folder}/".startswith(_SHARED_MEMORY) else []
    return replace(spec, shared_memory=spec.memory, binds=[*spec.binds, *kept])


def _needs_machines_shared_memory(spec: Spec) -> bool:
    """Return whether a /dev/shm of its own would hide the job's spool, scratch, folder, input or logs.

    A working folder below /dev/shm does not count, nor do the files in it, because that folder is mounted.
    """
    folder = os.path.join(os.path.normpath(spec.folder), "")
    streams = (spec.files.stdin, spec.files.stdout, spec.files.stderr) if spec.files else ()
    paths = [os.path.normpath(os.path.join(folder, name)) for name in streams if name]
    if folder.startswith(_SHARED_MEMORY):
        paths = [path for path in paths if not path.startswith(folder)]
    paths += [spec.environment.get("ROTA_SCRATCH", ""), spec.environment[MARK]]
    return folder == _SHARED_MEMORY or any(path.startswith(_SHARED_MEMORY) for path in paths)


def gpus_of(machine: Machine, slots: Sequence[str]) -> list[Gpu]:
    if missing := [uuid for uuid in slots if uuid not in machine.gpus]:
        raise Unreachable(f"GPU {missing[0]} is no longer there")
    return [machine.gpus[uuid] for uuid in slots]


def _make_folder(path: str) -> None:
    """Make a folder that the job's owner can pass through, but neither list nor change."""
    Path(path).mkdir()
    Path(path).chmod(0o711)


def _identity(launch: Launch) -> Identity | None:
    account = launch.account
    if os.geteuid() == 0:
        return Identity(account.uid, account.gid, list(account.groups))
    if account.uid != os.geteuid():
        raise Rejected(f"Only a root server can run a job as {account.name}.")
    return None


def _visible(gpus: Sequence[Gpu], alone: bool, in_pci_order: bool) -> dict[str, str]:
    """Return the variables that show a job its GPUs.

    They are integers wherever those are sure, since some programs cannot read a UUID. CUDA numbers only the devices
    that it can open, so those of a job that is `alone` with its own start from 0.
    """
    slots = sorted((gpu.slot for gpu in gpus), key=lambda slot: slot.index)
    instances = any(slot.kind.profile for slot in slots)
    if alone and not (instances and len(slots) > 1):
        names = [str(place) for place in range(len(slots))]
    elif in_pci_order and not instances:
        names = [str(slot.index) for slot in slots]
    else:
        names = [slot.uuid for slot in slots]
    real = [slot.uuid for slot in slots if not slot.simulated]
    return VENDOR.variables(names, real) | {"ROTA_SLOTS": ",".join(slot.uuid for slot in slots)}
