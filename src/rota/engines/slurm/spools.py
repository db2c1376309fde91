"""Writes an attempt's spool on the cluster, and decides where its folders are and what is mounted for it."""

import json
import os
import re
import shlex
from contextlib import suppress
from dataclasses import replace

from rota.engines.protocol import Abilities, Launch, Rejected
from rota.engines.remote.connection import checked
from rota.engines.remote.spec import RemoteSpool
from rota.engines.slurm.buckets import plan_for
from rota.engines.slurm.cluster import SlurmCommands
from rota.engines.slurm.options import in_apptainer, is_pyxis_option, pyxis_options
from rota.engines.slurm.settings import Settings
from rota.engines.slurm.wrappers import RANKS, TASK_PROLOG, unset_slurm_variables
from rota.engines.spec import (
    binds_of,
    build_spec,
    is_login_shell,
    run_variables,
    split_slurm_variables,
    with_buckets_placed,
)
from rota.engines.zipapp import commands_folder, with_commands
from rota.model.runs import AttemptId
from rota.model.storage.buckets import VARIABLE_PREFIX
from rota.model.storage.mounts import WORKSPACE
from rota.model.storage.registries import DOCKER_HUB, DOCKER_HUB_API
from rota.model.storage.workspaces import OUTPUTS, SCRATCH, VARIABLES, project_folder
from rota.node.buckets.plans import PLAN
from rota.node.channel import encode
from rota.node.remote.slurm import ALLOCATION, LOGIN_VARIABLES, Allocation
from rota.node.remote.supervisor import INBOX
from rota.node.spool import Bind
from rota.slurm_syntax import ulimits

_SAMPLE_EVERY = 30  # each sample is a write and a read on the cluster's shared filesystem
_LARGEST = Allocation(cpus=1 << 24, memory=1 << 55, gpus=1 << 20)
_SLURMS_OWN = ("SLURM_CONF", "SLURM_GPUS", "SLURM_CPUS", "SLURM_NTASKS", "SLURM_JOB_")


async def write_spool(cluster: SlurmCommands, launch: Launch, settings: Settings) -> None:
    spool, run = cluster.spool(launch.attempt), launch.attempt.run
    if launch.upload or not launch.request.folder:
        launch = launch.moved_to(shipped_folder(cluster, run) if launch.upload else cluster.surroundings.home)
    if settings.user:
        launch = _without_logins(launch)
    files = {}
    if launch.buckets:
        plan = plan_for(cluster, launch)
        launch, files = with_buckets_placed(launch, plan), {spool.file(PLAN): encode(plan)}
    remote, given = RemoteSpool(launch, spool), Folders(cluster, launch, settings)
    command = remote.command()
    environment = {name: value for name, value in remote.environment().items() if not name.startswith(_SLURMS_OWN)}
    if environment.get("TMPDIR") == "/tmp":  # every Slurm job's default, which Slurm sets unless its site has another
        del environment["TMPDIR"]
    environment |= with_commands(
        cluster.zipapp, {"PATH": cluster.surroundings.path} | environment, is_login_shell(command)
    )
    own = run_variables(launch) | {"SLURM_SUBMIT_DIR": launch.request.submitted_in or launch.request.folder}
    if cluster.runtime != "pyxis":  # which would look for it inside each step's container
        prolog = f"{commands_folder(cluster.zipapp)}/{TASK_PROLOG}"
        own["SLURM_TASK_PROLOG"] = environment.get("SLURM_TASK_PROLOG", prolog)
    slurm, for_srun = split_slurm_variables(launch, own)
    environment |= slurm | given.variables
    if not settings.user:  # in an account that all share, anyone could read it
        environment["ROTA_TOKEN_FILE"] = remote.add("token", launch.token)
    environment |= _login_for_image(cluster, launch, remote)
    mounted = [Bind(path, path) for path in (launch.request.folder, spool.path, *given.variables.values())]
    mounted += given.binds
    command = command and _placed(cluster, launch, remote, mounted, command)
    entry = remote.entry(_into_image(cluster, launch, mounted))
    spec = build_spec(launch, remote.after_setup(command), environment, local=False)
    spec = replace(spec, binds=given.without_image, entry=entry, sample_every=_SAMPLE_EVERY, slurm_variables=for_srun)
    # An exclusive job is granted its node's GPUs, and may have no use for them.
    spec = replace(spec, needs_gpu=spec.needs_gpu and bool(launch.request.gpus.count))
    spec = replace(spec, heartbeat=settings.heartbeat, limits=_propagated(spec.limits, cluster))
    remote.add(LOGIN_VARIABLES, json.dumps({name: cluster.login_variables.get(name) for name in environment}))
    files |= remote.finish(spec)
    folders = {*map(os.path.dirname, files), spool.file(INBOX), *given.to_make}
    await cluster.connection.put(files, sorted(folders), 0o700)
    if launch.upload:
        await cluster.ship(launch.upload, spool)


def _without_logins(launch: Launch) -> Launch:
    """Return the launch for an account that all share, where anyone could read a password or a cached image."""
    if launch.built_image:
        raise Rejected("The jobs of its pool share one account, where anyone could read its image. Use a public one.")
    return replace(launch, logins={})


def _login_for_image(cluster: SlurmCommands, launch: Launch, remote: RemoteSpool) -> dict[str, str]:
    """Return the variables that give the cluster's runtime the login for the job's image."""
    if not ((login := launch.image_login) and cluster.runtime):
        return {}
    if cluster.runtime != "pyxis":  # neither of the others passes its own variables into the container
        prefix = f"{cluster.runtime.upper()}_DOCKER"
        return {f"{prefix}_USERNAME": login.username, f"{prefix}_PASSWORD": login.password}
    # Enroot looks for the registry's line, and curl gives `default` to its token service. Enroot would hand a shell
    # any password that began with $ on the same line.
    host = DOCKER_HUB_API if login.host == DOCKER_HUB else login.host.partition(":")[0]
    password = json.dumps(login.password, ensure_ascii=False) if re.search(r'[\s"]', login.password) else login.password
    entries = (f"{machine} login {login.username}\npassword {password}\n" for machine in (f"machine {host}", "default"))
    return {"ENROOT_CONFIG_PATH": os.path.dirname(remote.add("enroot/.credentials", "".join(entries)))}


def _propagated(limits: list[list[int]], cluster: SlurmCommands) -> list[list[int]]:
    """Return the soft limits that the site lets a job inherit. Slurm sets RSS itself, from the memory that it gives."""
    allowed = {number for number, _ in ulimits.numbered({name: 0 for name in cluster.site.ulimits if name != "RSS"})}
    return [limit for limit in limits if limit[0] in allowed]


async def read_allocation(cluster: SlurmCommands, attempt: AttemptId) -> Allocation:
    """Return what Slurm gave an attempt that has started. It is empty if the file is missing or spoiled."""
    if piece := await cluster.connection.read(cluster.spool(attempt).file(ALLOCATION), most=1024):
        with suppress(ValueError, RecursionError):
            given = checked(Allocation, json.loads(piece.data))
            if all(0 <= amount <= most for amount, most in zip(given, _LARGEST, strict=True)):
                return given
    return Allocation()


def shipped_folder(cluster: SlurmCommands, run: int) -> str:
    return f"{cluster.run_folder(run)}/folder"


class Folders:
    """Where a job's workspace, outputs and scratch space are on the cluster, and the variables that name them."""

    def __init__(self, cluster: SlurmCommands, launch: Launch, settings: Settings) -> None:
        self._cluster, self._launch, self._settings = cluster, launch, settings
        self.binds = list(map(self._on_cluster, binds_of(launch)))
        own = {OUTPUTS: cluster.outputs(launch.attempt.run), SCRATCH: cluster.spool(launch.attempt).file("scratch")}
        places = {bind.target: bind.source for bind in self.binds if bind.target in VARIABLES} | own
        self.variables = {VARIABLES[target]: path for target, path in places.items()}
        # Steps are Slurm's, and have none of the supervisor's mounts. So a bucket's variable has its real place.
        real = {bind.target: bind.source for bind in self.binds if bind.target in launch.in_buckets}
        named = ((name, value) for name, value in launch.environment.items() if name.startswith(VARIABLE_PREFIX))
        self.variables |= {name: real[target] for name, target in named if target in real}
        self.to_make = [*own.values(), *(bind.source for bind in self.binds if bind not in binds_of(launch))]

    @property
    def without_image(self) -> list[Bind]:
        """The mounts that the supervisor must make itself.

        A user namespace is too high a price for /workspace alone.
        """
        if self._launch.grant.image or any(map(is_pyxis_option, self._launch.request.passed_on)):
            return []
        return [bind for bind in self.binds if not bind.standard and (bind.read_only or bind.source != bind.target)]

    def _on_cluster(self, bind: Bind) -> Bind:
        if not bind.standard or bind.target in self._launch.in_buckets or self._sees(bind.source):
            return bind
        launch = self._launch
        own = f"{self._cluster.surroundings.folder}/workspaces/{launch.account.name}{launch.account.suffix}"
        project = (launch.sharing.project or launch.grant.project) if bind.target == WORKSPACE else None
        return replace(bind, source=project_folder(own, project))

    def _sees(self, folder: str) -> bool:
        """Return whether the cluster sees the folder. A login node that shares `/` seldom shares the server's own."""
        is_servers = folder.startswith(f"{self._launch.environment.get('ROTA_HOME')}/workspaces/")
        shared = tuple(path for path in self._settings.shared if path != "/" or not is_servers)
        return Abilities(shared_paths=shared).sees(folder) and not self._settings.user


def _into_image(cluster: SlurmCommands, launch: Launch, folders: list[Bind]) -> list[str]:
    """Return the prefix that runs a command in the job's image.

    Pyxis works only through srun, so with Pyxis the exec endpoint leads to the bare node.
    """
    if not (launch.grant.image and (runtime := cluster.runtime)) or runtime == "pyxis":
        return []
    return in_apptainer(cluster.programs.get(runtime, runtime), launch, folders, [])


def _placed(
    cluster: SlurmCommands, launch: Launch, remote: RemoteSpool, folders: list[Bind], command: list[str]
) -> list[str]:
    """Wrap the command to run in its image, and on every node unless it is a Slurm script, which starts its steps."""
    runtime, shape = cluster.runtime, launch.grant.shape
    pyxis = pyxis_options(launch, folders, with_image=runtime == "pyxis")
    if launch.grant.image and not pyxis:
        if not runtime:
            raise Rejected("Its cluster has neither Apptainer nor Pyxis. Leave out --image, or set containers=NAME.")
        command = [*_into_image(cluster, launch, folders), *command]
    nodes = 1 if launch.request.sizing else shape.nodes
    if nodes == 1 and not pyxis:
        return command
    ranks = " ".join(f"{name}=$SLURM_NODEID" for name in RANKS)
    unset = "" if launch.request.is_slurm_job else unset_slurm_variables(launch.environment)
    # In a file, since srun would take a lone colon in the command for itself.
    task = remote.add("task", f"export {ranks}\n{unset}exec {shlex.join(command)}\n")
    layout = [f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1", "--kill-on-bad-exit", "--export=ALL"]
    # Without --overlap this step holds the whole job, and an srun in the command would wait for ever.
    return [f"{commands_folder(cluster.zipapp)}/srun", "--overlap", "--whole", *layout, *pyxis, "/bin/sh", task]
