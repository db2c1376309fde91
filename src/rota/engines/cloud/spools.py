"""All that one machine is sent before its supervisor starts."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from rota.dialect.shims import COMMANDS, shim
from rota.engines.buckets import plan_of, with_buckets_placed
from rota.engines.peers import gang_nodes, gang_variables, on_each_node
from rota.engines.protocol import Launch
from rota.engines.remote_specs import RemoteSpool
from rota.engines.specs import binds_of, files_of, logs_in
from rota.engines.variables import slurm_or_spec, slurm_variables
from rota.engines.zipapp import PROFILE, commands_folder, login_profile, with_commands
from rota.model import workspaces
from rota.model.mounts import MountKind, of_kind
from rota.supervisor.buckets.plans import PLAN
from rota.supervisor.channel import encode
from rota.supervisor.pods import BUCKETS, OUTPUTS, PYTHON, RCLONE, SCRATCH, SPOOL, TOP, ZIPAPP
from rota.supervisor.spool import Spool

SHIPPED = f"{TOP}/run/folder"

_COMMANDS = commands_folder(Path(ZIPAPP))
_OF_THE_LOGIN = ("SSH_", "XDG_", "DBUS_", "SHLVL", "OLDPWD")  # which ends long before the job does


def as_rented(launch: Launch, mounts_buckets: bool) -> Launch:
    """A workspace that would end with its machine would lose work unseen, so it has none unless that is a bucket."""
    moved = launch.moved_to(SHIPPED if launch.parcel else OUTPUTS)
    mounts = tuple(of_kind(MountKind.BUCKET, launch.mounts)) if mounts_buckets else ()
    unset = [name for target, name in workspaces.VARIABLES.items() if target not in (each.target for each in mounts)]
    environment = {name: value for name, value in moved.environment.items() if name not in unset}
    return replace(moved, mounts=mounts, buckets=launch.buckets if mounts else (), environment=environment)


def files_for(
    launch: Launch, rank: int, login: Mapping[str, str], addresses: Sequence[str], secret: str
) -> dict[str, bytes]:
    """By their paths on the machine. `login` is the environment that it gives a login."""
    remote, names, cards = (
        RemoteSpool(launch, Spool(SPOOL)),
        [each.node for each in launch.shares],
        launch.grant.shape.gpus.count,
    )
    command, plan = remote.command(), plan_of(launch, BUCKETS, [RCLONE, "rclone"], kept=True)
    slurm, for_srun = slurm_or_spec(launch, slurm_variables(launch, names, rank, range(cards)))
    environment = {
        **{name: value for name, value in login.items() if not name.startswith(_OF_THE_LOGIN)},
        **gang_variables(launch, rank, addresses[0], cards),
        **remote.environment(),
        **slurm,
        workspaces.VARIABLES[workspaces.OUTPUTS]: OUTPUTS,
        workspaces.VARIABLES[workspaces.SCRATCH]: SCRATCH,
    }
    environment |= with_commands(Path(ZIPAPP), environment, logs_in(command))
    logs = files_of(launch)
    files = remote.finish(
        [] if rank else on_each_node(launch, remote.after_setup(command)),
        environment,
        files=logs.expanded(environment) if logs and not rank else None,
        binds=binds_of(with_buckets_placed(launch, plan)),
        nodes=gang_nodes(launch, addresses),
        entry=remote.entry(),
        slurm_variables=for_srun,
        rank=rank,
        secret=secret,
        **({"time": None, "early_signal": None, "attachment": "none"} if rank else {}),
    )
    files |= {f"{_COMMANDS}/{name}": shim(name, PYTHON, ZIPAPP) for name in COMMANDS}
    files[f"{_COMMANDS}/{PROFILE}"] = login_profile(_COMMANDS)
    return files | ({f"{SPOOL}/{PLAN}": encode(plan)} if launch.buckets else {})
