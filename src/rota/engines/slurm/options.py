"""The options that ask Slurm for what Rota has granted, and those that run a command in an image.

An image is run by Apptainer or Pyxis, whichever the site has. The supervisor stays outside it.
"""

import math
import re
from collections.abc import Sequence

from rota.engines.protocol import Launch, Rejected
from rota.engines.slurm.cluster import Nodes
from rota.engines.slurm.settings import Settings
from rota.model.errors import quoted
from rota.model.requests import Request, Sizing
from rota.model.units import MIB, whole_cores
from rota.node.spool import Bind
from rota.slurm_syntax import hostlists
from rota.slurm_syntax.values import account_for

_LEAST_FOR_BUCKETS, _MOST_FOR_BUCKETS = 2 * 60, 30 * 60


def options_for(launch: Launch, settings: Settings, nodes: Nodes) -> list[str]:
    """Return sbatch's options for a launch.

    The last of a kind wins, so those that are passed on come first and can undo nothing.
    """
    request, grant = launch.request, launch.grant
    partitions = _partitions(launch, settings, nodes)
    own = {
        "job-name": request.name,
        "comment": request.comment,
        "partition": ",".join(partitions),
        "account": account_for(grant.team) if settings.teams_are_accounts else request.account or settings.account,
        "qos": request.qos or settings.qos,
        "time": grant.time and math.ceil(time_limit(grant.time, bool(launch.buckets)) / 60),
        "nodes": grant.shape.nodes,
        "exclude": hostlists.compress(_excluded(launch, nodes)),
        **_tasks(request, whole_cores(grant.shape.millicpus), grant.shape.nodes),
        **_gpus(launch, nodes.gpu_type(grant.shape.gpus, partitions, grant.choice)),
        **_features(launch),
    }
    return [
        *(word for word in request.passed_on if not is_pyxis_option(word)),
        *(f"--{name}={value}" for name, value in own.items() if value),
        *_memory_and_sharing(request.sizing or Sizing(), grant.shape.memory),
    ]


def time_limit(seconds: float, with_buckets: bool) -> float:
    """Return the time limit to ask Slurm for, with a margin for stage-out if the job has buckets.

    Slurm would end a stage-out along with its job. --time-min is no help, since backfill then gives only that.
    """
    return seconds + min(max(seconds / 10, _LEAST_FOR_BUCKETS), _MOST_FOR_BUCKETS) if with_buckets else seconds


def site_options(settings: Settings) -> list[str]:
    named = {"partition": ",".join(settings.partitions), "account": settings.account, "qos": settings.qos}
    return [f"--{name}={value}" for name, value in named.items() if value]


def _partitions(launch: Launch, settings: Settings, nodes: Nodes) -> Sequence[str]:
    """Return the partitions to ask for. A run names a pool, a partition of one, or several partitions."""
    typed = launch.request.pool or ""
    named = [name for name in map(str.strip, typed.split(",")) if name in nodes.partitions]
    if settings.partitions and (typed == launch.grant.pool or not named):
        return settings.partitions
    return named or list(filter(None, [nodes.partition_for(launch.grant.shape, launch.grant.choice)]))


def _excluded(launch: Launch, nodes: Nodes) -> list[str]:
    """Return the nodes to exclude. A grant lists the nodes that would do, but --nodelist would ask for all of them."""
    allowed = set(launch.grant.nodes)
    return [name for name in nodes.names if name not in allowed] if allowed else []


def _features(launch: Launch) -> dict[str, str]:
    """Add the run's node selector to --constraint, and to --prefer, which replaces it.

    Slurm reads features from left to right, so what comes last binds the whole.
    """
    if not (features := dict.fromkeys(value for _, value in launch.grant.choice.selector)):
        return {}
    given = {name: value for name, _, value in (word[2:].partition("=") for word in launch.request.passed_on)}
    names = ["constraint", "prefer"] if given.get("prefer") else ["constraint"]
    return {name: "&".join(filter(None, [given.get(name), *features])) for name in names}


def _tasks(request: Request, cores: int, nodes: int) -> dict[str, int | None]:
    """Return the options for tasks and CPUs.

    No task count is made up, since SLURM_NTASKS changes what programs do. --mincpus would not allocate the CPUs.
    """
    tasks, per_gpu = request.tasks, request.sizing.tasks_per_gpu if request.sizing else None
    per_node = tasks.per_node or (per_gpu * request.gpus.count if per_gpu and not tasks.count else None)
    on_each = -(-tasks.count // nodes) if tasks.count else per_node or 1
    cpus = max(cores // on_each, 1)
    return {
        "ntasks": tasks.count,
        "ntasks-per-node": per_node,
        "cpus-per-task": min(tasks.cpus or cpus, cpus) if tasks.cpus or cpus > 1 else None,
    }


def _gpus(launch: Launch, kind: str | None) -> dict[str, str]:
    tasks, count, prefix = launch.request.tasks, launch.grant.shape.gpus.count, f"{kind}:" if kind else ""
    on_each = -(-tasks.count // launch.grant.shape.nodes) if tasks.count else tasks.per_node
    if tasks.gpus and on_each and tasks.gpus * on_each >= count:
        return {"gpus-per-task": f"{prefix}{tasks.gpus}"}
    return {"gres": f"gpu:{prefix}{count}"} if count else {}


def _memory_and_sharing(sizing: Sizing, memory: int) -> list[str]:
    # Steps that run side by side divide the memory only if it was asked for by the CPU.
    size = f"--mem-per-cpu={sizing.memory_per_cpu // MIB}" if sizing.memory_per_cpu else f"--mem={-(-memory // MIB)}"
    options = [f"{size}M"]
    if sizing.whole_nodes:
        options.append("--exclusive")
    if sizing.overcommit:
        options.append("--overcommit")
    return options


def is_pyxis_option(word: str) -> bool:
    """Return whether it is an option of Pyxis. Given to sbatch, one would put the supervisor in the container."""
    return word.startswith(("--container-", "--no-container-"))


def in_apptainer(program: str, launch: Launch, folders: Sequence[str | Bind], command: Sequence[str]) -> list[str]:
    image = launch.grant.image or ""
    source = image if _is_file(image) or "://" in image else f"docker://{image}"
    mounts = [
        f"--mount=type=bind,{_field('src', each.source)},{_field('dst', each.target)}{',ro' if each.read_only else ''}"
        for each in _binds(folders)
    ]
    gpus = ["--nv"] if launch.grant.shape.gpus.count else []
    return [program, "--quiet", "exec", *gpus, *mounts, f"--pwd={launch.request.folder}", "--", source, *command]


def pyxis_options(launch: Launch, folders: Sequence[str | Bind], with_image: bool) -> list[str]:
    """Return Pyxis's options for srun. There are none for a job that has no use for Pyxis."""
    theirs = list(filter(is_pyxis_option, launch.request.passed_on))
    image = launch.grant.image if with_image else None
    if not (theirs or image):
        return []
    paths = (path for each in _binds(folders) for path in (each.source, each.target))
    if awkward := next((path for path in paths if re.search("[,:]", path)), None):
        raise Rejected(f"Pyxis cannot mount {quoted(awkward)}, which has a comma or a colon in its path.")
    mounts = [word.partition("=")[2] for word in theirs if word.startswith("--container-mounts=")]
    mounts += [f"{each.source}:{each.target}{':ro' if each.read_only else ''}" for each in _binds(folders)]
    ours = {"image": image and _for_enroot(image), "workdir": launch.request.folder}
    named = {word.partition("=")[0]: word for word in theirs}
    options = {f"--container-{name}": f"--container-{name}={value}" for name, value in ours.items() if value} | named
    return [*(options | {"--container-mounts": f"--container-mounts={','.join(mounts)}"}).values()]


def _binds(folders: Sequence[str | Bind]) -> list[Bind]:
    """Return one bind for each target, where the later of two wins. A bare path is mounted at itself."""
    binds = (Bind(each, each) if isinstance(each, str) else each for each in folders)
    return list({bind.target: bind for bind in binds}.values())


def _field(key: str, path: str) -> str:
    escaped = path.replace('"', '""')
    return f'"{key}={escaped}"'


def _is_file(image: str) -> bool:
    return image.startswith("/") or image.endswith((".sif", ".sqsh"))


def _for_enroot(image: str) -> str:
    """Write an image's name as Enroot does, with # between the registry and the rest."""
    if _is_file(image):
        return image if image.startswith("/") else f"./{image}"
    return re.sub(r"^(localhost|[^/#]*[.:][^/#]*)/", r"\1#", image.removeprefix("docker://"))
