"""The options that ask Slurm for what a run asked for, and those that run a command in an image.

What a run leaves open is left to the site, so its grant is only an estimate of what it will get.
An image is run by Apptainer or Pyxis, whichever the site has. The supervisor stays outside it.
"""

import math
import re
from collections.abc import Sequence

from rota.engines.protocol import Launch, Rejected
from rota.engines.slurm.nodes import Nodes
from rota.engines.slurm.settings import Settings, Site
from rota.model.errors import quoted
from rota.model.requests import Request, Sizing
from rota.model.storage.images import registry_reference
from rota.model.storage.registries import DOCKER_HUB, DOCKER_HUB_API, repository_of
from rota.model.units import CORE, MIB, whole_cores
from rota.node.spool import Bind
from rota.slurm_syntax import hostlists
from rota.slurm_syntax.values import account_for

_LEAST_FOR_BUCKETS, _MOST_FOR_BUCKETS = 2 * 60, 30 * 60
_MEMORY_OPTIONS = ("mem", "mem-per-cpu", "mem-per-gpu")


def options_for(launch: Launch, settings: Settings, nodes: Nodes, site: Site) -> list[str]:
    """Return sbatch's options for a launch.

    The last of a kind wins, so the pool's come first, then those that are passed on, and then those that Rota counts.
    """
    request, grant = launch.request, launch.grant
    partitions = _partitions(launch, settings, nodes)
    kind = nodes.gpu_type(grant.shape.gpus, partitions, grant.choice) if grant.shape.gpus.count else None
    split = nodes.with_mig(partitions, grant.choice) if grant.shape.gpus.count and not kind else []
    memory = _memory(request)
    own = {
        "job-name": request.name,
        "comment": request.comment,
        "partition": ",".join(partitions),
        "account": account_for(grant.team) if settings.teams_are_accounts else request.account or settings.account,
        "qos": request.qos or settings.qos,
        "time": _time(launch),
        **_nodes(launch, nodes, split),
        **_tasks(launch, site, partitions),
        **_gpus(launch, kind),
        **memory,
        **_features(launch, settings),
    }
    sizing = request.sizing or Sizing()
    flags = {"--exclusive": sizing.whole_nodes, "--overcommit": sizing.overcommit}
    return [
        *(word for word in settings.sbatch if not (memory and word.partition("=")[0][2:] in _MEMORY_OPTIONS)),
        *(word for word in request.passed_on if not is_pyxis_option(word)),
        *(f"--{name}={value}" for name, value in own.items() if value),
        *(flag for flag, given in flags.items() if given),
    ]


def time_limit(seconds: float, with_buckets: bool) -> float:
    """Return the time limit to ask Slurm for, with a margin for stage-out if the job has buckets.

    Slurm would end a stage-out along with its job. --time-min is no help, since backfill then gives only that.
    """
    return seconds + min(max(seconds / 10, _LEAST_FOR_BUCKETS), _MOST_FOR_BUCKETS) if with_buckets else seconds


def _time(launch: Launch) -> str | None:
    """Return the minutes to ask for. A limit that the run did not ask for is left to its supervisor."""
    request, seconds = launch.request, launch.grant.time
    if not (request.time or request.unlimited_time):
        return None
    return str(math.ceil(time_limit(seconds, bool(launch.buckets)) / 60) if seconds else 0)


def _partitions(launch: Launch, settings: Settings, nodes: Nodes) -> Sequence[str]:
    """Return the partitions to ask for. A run names a pool, a partition of one, or several partitions."""
    typed = launch.request.pool or ""
    named = [name for name in map(str.strip, typed.split(",")) if name in nodes.partitions]
    if settings.partitions and (typed == launch.grant.pool or not named):
        return settings.partitions
    return named or list(filter(None, [nodes.partition_for(launch.grant.shape, launch.grant.choice)]))


def _nodes(launch: Launch, nodes: Nodes, unsuitable: Sequence[str]) -> dict[str, str | int | None]:
    """Return the options that say how many nodes the job gets, and which.

    A job with GPUs is held to the number that was admitted, since on more it could have more than its owner may.
    """
    request, shape = launch.request, launch.grant.shape
    sizing, excluded = request.sizing or Sizing(), {*request.avoid_nodes, *unsuitable}
    count: str | int | None = shape.nodes
    if sizing.most_nodes > request.nodes and not shape.gpus.count:
        count = f"{request.nodes}-{sizing.most_nodes}" if sizing.node_range else None
    listed = request.only_nodes
    if len(listed) > shape.nodes:  # any of them will do, and before 23.02 --nodelist asks for them all
        excluded, listed = excluded | set(nodes.names).difference(listed), ()
    return {
        "nodes": count,
        "nodelist": hostlists.compress(listed),
        "exclude": hostlists.compress(name for name in nodes.names if name in excluded),
    }


def _features(launch: Launch, settings: Settings) -> dict[str, str]:
    """Add the run's node selector to --constraint, and to --prefer, which replaces it.

    Slurm reads features from left to right, so what comes last binds the whole.
    """
    if not (features := dict.fromkeys(value for _, value in launch.grant.choice.selector)):
        return {}
    given = _by_name([*settings.sbatch, *launch.request.passed_on])
    names = ["constraint", "prefer"] if given.get("prefer") else ["constraint"]
    return {name: "&".join(filter(None, [given.get(name), *features])) for name in names}


def _tasks(launch: Launch, site: Site, partitions: Sequence[str]) -> dict[str, int | None]:
    """Return the options for tasks and CPUs. No task count is made up, since SLURM_NTASKS changes what programs do.

    In Rota's own terms a GPU comes with its share of the node's CPUs, unless the site has a rule for that.
    """
    request, shape = launch.request, launch.grant.shape
    tasks, sizing = request.tasks, request.sizing or Sizing()
    layout = {"ntasks": tasks.count, "ntasks-per-node": tasks.per_node, "ntasks-per-gpu": sizing.tasks_per_gpu}
    gets_share = shape.gpus.count and not request.is_slurm_job and site.cpus_per_gpu_in.isdisjoint(partitions)
    if request.millicpus or gets_share:
        caps = [site.most_cpus[name] for name in partitions if name in site.most_cpus and not request.millicpus]
        on_node = min([whole_cores(shape.millicpus), *caps])
        on_each = tasks.per_node or (sizing.tasks_per_gpu or 0) * shape.gpus.count or 1
        cpus = max(on_node // (-(-tasks.count // shape.nodes) if tasks.count else on_each), 1)
        return layout | {"cpus-per-task": min(tasks.cpus or cpus, cpus)}
    cpus_per = {"cpus-per-gpu": sizing.cpus_per_gpu} if sizing.cpus_per_gpu else {"cpus-per-task": tasks.cpus}
    return layout | cpus_per | {"mincpus": sizing.least_millicpus // CORE}


def _gpus(launch: Launch, kind: str | None) -> dict[str, str]:
    """Return the options for GPUs of that type, each in the form that it was written in."""
    request, prefix = launch.request, f"{kind}:" if kind else ""
    counts = dict(request.sizing.gpu_options if request.sizing else ())
    if request.gpus.count and not counts:
        counts = {"gres": launch.grant.shape.gpus.count}
    options = {name: f"{prefix}{count}" for name, count in counts.items()}
    if "gres" in options:  # it replaces the one that is passed on, which has the other generic resources
        options["gres"] = ",".join(filter(None, [f"gpu:{options['gres']}", _by_name(request.passed_on).get("gres")]))
    return options


def _memory(request: Request) -> dict[str, str]:
    """Return the option for memory. A run that asks for none gets the site's default."""
    sizing = request.sizing or Sizing()
    for name, size in zip(_MEMORY_OPTIONS, (request.memory, sizing.memory_per_cpu, sizing.memory_per_gpu), strict=True):
        if size:
            return {name: f"{-(-size // MIB)}M"}
    return {"mem": "0"} if sizing.all_memory else {}


def _by_name(words: Sequence[str]) -> dict[str, str]:
    return {name: value for name, _, value in (word[2:].partition("=") for word in words)}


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
    if image and (login := launch.image_login) and login.host == DOCKER_HUB:  # Enroot finds a login by a named host
        path = (repository_of(image) or "").removeprefix(DOCKER_HUB)
        version = registry_reference(image)[1]
        image = f"{DOCKER_HUB_API}{path}{'@' if ':' in version else ':'}{version}"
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
