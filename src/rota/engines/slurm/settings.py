"""The settings of a Slurm pool, and those of its site that Rota must not override."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from rota.model.errors import BadInput, quoted
from rota.model.pools import KEYS, Pool
from rota.model.units import parse_span
from rota.slurm_syntax import ulimits

RUNTIMES = ("apptainer", "singularity", "pyxis")

_NAME = r"\w[\w.@+-]{0,127}"
_PATH = r"[^\x00-\x1f|]{1,1000}"
_OPTION = r"--(?!(?:array|clusters|hold|signal|test-only|wait|wrap)(?:[= ]|$))\w[\w-]*(?:=[^\x00-\x20]{1,1000})?"
# Each with what it must match, and an example.
_FORMS = {
    "host": (r"\w[\w.@:/\[\]-]{0,254}", "login.example.edu, me@login or a Host of ~/.ssh/config"),
    "user": (_NAME, "alice"),
    "contact": (_NAME, "alice"),
    "partition": (rf"{_NAME}(?: *, *{_NAME})*", "gpu or gpu,batch"),
    "account": (_NAME, "physics"),
    "accounts": ("teams", "teams, which asks for each run's team as its account"),
    "qos": (_NAME, "normal"),
    "sbatch": (rf"{_OPTION}(?: +{_OPTION})*", "--constraint=gpu --time=60, with long options that Slurm alone obeys"),
    "folder": (_PATH, "/scratch/$USER/rota"),
    "shared": (r"/[^,\x00-\x1f]*(?:, */[^,\x00-\x1f]*)*|nothing", "/home,/data or nothing"),
    "python": (_PATH, "/usr/bin/python3.11"),
    "containers": ("|".join(RUNTIMES), ", ".join(RUNTIMES)),
    "poll": (r".{1,20}", "30s"),
}


@dataclass(frozen=True, slots=True)
class Settings:
    contact: str | int  # the local account through which the nodes are watched
    host: str | None  # None is this machine
    user: str | None  # the one local account that all jobs go through
    partitions: tuple[str, ...]
    account: str | None
    qos: str | None
    folder: str
    shared: tuple[str, ...]
    python: str | None
    containers: str | None
    poll: float
    teams_are_accounts: bool = False
    sbatch: tuple[str, ...] = ()  # options for every job, which a run's own replace

    @property
    def least_gap(self) -> float:
        """The least time between two calls of squeue, or of sinfo."""
        return self.poll / 10

    @property
    def heartbeat(self) -> float:
        """How often a supervisor touches its status file."""
        return min(self.poll, 30)


def read_settings(pool: Pool) -> Settings:
    for key, text in pool.options.items():
        if key not in _FORMS:
            raise BadInput(f"{key[:60]}: no such key. A Slurm pool's are {', '.join(_FORMS)}, image, setup, {KEYS}.")
        if not re.fullmatch(_FORMS[key][0], text):
            raise BadInput(f"{key}: {quoted(text)} cannot be used. Write it like {_FORMS[key][1]}.")
    get = pool.options.get
    contact = get("user") or get("contact") or pool.added_by
    if contact is None:
        raise BadInput("Rota does not log in as root unasked. Say whose login watches the nodes, as in contact=alice.")
    shared = get("shared", "nothing" if get("host") or get("user") else "/")
    return Settings(
        host=get("host"),
        user=get("user"),
        contact=contact,
        partitions=_listed(get("partition", "")),
        account=get("account"),
        qos=get("qos"),
        folder=get("folder", ".rota"),
        shared=() if shared == "nothing" else _listed(shared),
        python=get("python"),
        containers=get("containers"),
        poll=_poll(get("poll", "30s")),
        teams_are_accounts=bool(get("accounts")),
        sbatch=tuple(get("sbatch", "").split()),
    )


@dataclass(frozen=True, slots=True)
class Site:
    """What a cluster's own configuration decides for each job."""

    cpus_per_gpu_in: frozenset[str] = frozenset()  # the partitions that DefCpuPerGPU applies to
    ulimits: tuple[str, ...] = ulimits.NAMES  # those of the submitter's that a job gets
    most_cpus: Mapping[str, int] = field(default_factory=dict)  # MaxCPUsPerNode, by partition


def read_site(shown: str) -> Site:
    """Parse the output of `scontrol show config` and `scontrol show partition`."""

    def limits(key: str) -> list[str]:
        found = re.search(rf"(?m)^{key} *= *(\S+)", shown)
        return found[1].upper().replace("ALL", ",".join(ulimits.NAMES)).split(",") if found else []

    only, but = limits("PropagateResourceLimits"), limits("PropagateResourceLimitsExcept")
    everything = only in ([], ["(NULL)"])
    names = tuple(name for name in ulimits.NAMES if (everything or name in only) and name not in but)
    config, *parts = re.split(r"(?m)^PartitionName=(\S+)", shown)
    partitions = dict(zip(parts[::2], parts[1::2], strict=True))
    ruled = frozenset(name for name, text in partitions.items() if "DefCpuPerGPU=" in config + text)
    caps = {name: int(cap[1]) for name, text in partitions.items() if (cap := re.search(r"MaxCPUsPerNode=(\d+)", text))}
    return Site(ruled, names, caps)


def _listed(text: str) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, text.split(","))))


def _poll(text: str) -> int:
    try:
        return parse_span(text)
    except BadInput as error:
        raise BadInput(f"poll: {error}") from None
