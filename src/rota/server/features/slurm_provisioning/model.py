"""The record of a Slurm cluster that Rota installed, and the parsing of an admin's request for one."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from rota.model.errors import BadInput, quoted
from rota.model.people import Account
from rota.server.core.store.records import setting
from rota.wire.pools import Role

MAX_HOSTS = 64
DEFAULT_SHARED = "/srv/rota"

_TARGET = r"(?:ssh://)?(?:\w[\w.-]{0,31}@)?\w[\w.-]{0,252}(?::[0-9]{1,5})?"


@dataclass(frozen=True, slots=True)
class Card:
    model: str
    minor: int  # as in /dev/nvidia0


@dataclass(frozen=True, slots=True)
class Host:
    target: str  # as ssh takes it
    name: str  # its host name, which is also its Slurm node's name
    address: str
    port: int
    key: str  # its sshd's host key
    roles: tuple[Role, ...]
    cpus: int
    memory: int
    cards: tuple[Card, ...] = ()
    installed: bool = False
    topology: str = ""  # as `slurmd -C` prints it, once slurmd is installed
    mount: str = ""  # the mount point that the shared folder was under when it was checked
    sudoers: tuple[str, ...] = ()  # users whose own sudo there an admin has seen in a plan


@dataclass(frozen=True, slots=True)
class Outage:
    """A time for which a cluster's scheduler was off."""

    began: float  # when it was last seen
    ended: float  # when it booted


@setting("own cluster", key="name")
@dataclass(frozen=True, slots=True)
class OwnCluster:
    name: str
    identity: str  # marks its hosts
    operator: int  # the uid whose ssh reaches them
    hosts: tuple[Host, ...]
    shared: str
    exported: bool  # by the scheduler, over NFS that Rota set up
    slurm_version: str
    settings: Mapping[str, str] = field(default_factory=dict)  # an admin's own, for slurm.conf
    whole: bool = False  # its creation has finished, and its deletion has not begun
    read_until: float = 0  # the time up to which sacct has been read
    accounts: tuple[tuple[Account, str], ...] = ()  # its members' on the server's machine, with their groups' names
    private_shm: bool = False  # each job has its own /dev/shm. Changing this would break the jobs that are running.
    seen_at: float = 0  # when its scheduler last answered, to the minute
    outage: Outage | None = None  # the latest

    def having(self, role: Role) -> list[Host]:
        return [host for host in self.hosts if role in host.roles]

    @property
    def scheduler(self) -> Host:
        return self.having(Role.SCHEDULER)[0]

    @property
    def login(self) -> Host:
        return self.having(Role.LOGIN)[0]


@dataclass(frozen=True, slots=True)
class ClusterSpec:
    """A cluster as an admin asked for it."""

    name: str
    roles: Mapping[str, tuple[Role, ...]]  # by target
    shared: str | None
    settings: Mapping[str, str]


def parse_cluster_spec(
    name: str, hosts: str, login: str, scheduler: str, compute: str, shared: str, settings: Mapping[str, str]
) -> ClusterSpec:
    """Parse an admin's request for a cluster.

    By default the first host is login node and scheduler, and all compute.
    """
    if not re.fullmatch(r"[a-z][a-z0-9_]{0,31}", name):
        raise BadInput(f"{quoted(name)} cannot name a cluster. Use up to 32 small letters, digits and _, as in lab.")
    targets = parse_targets(hosts)
    chosen = {
        Role.LOGIN: _among(targets, login) or targets[:1],
        Role.SCHEDULER: _among(targets, scheduler) or targets[:1],
        Role.COMPUTE: _among(targets, compute) or targets,
    }
    if len(chosen[Role.LOGIN]) > 1 or len(chosen[Role.SCHEDULER]) > 1:
        raise BadInput("A cluster has one login node and one scheduler.")
    roles = {target: tuple(role for role in Role if target in chosen[role]) for target in targets}
    if idle := next((target for target in targets if not roles[target]), None):
        raise BadInput(f"{idle} has no role. Give it one, or leave it out of the hosts.")
    return ClusterSpec(name, roles, _folder(shared.strip()) if shared.strip() else None, _slurm_settings(settings))


def parse_targets(text: str) -> list[str]:
    targets = list(dict.fromkeys(map(_target, text.replace(",", " ").split())))
    if not 0 < len(targets) <= MAX_HOSTS:
        raise BadInput(f"Name from 1 to {MAX_HOSTS} hosts, with commas between.")
    return targets


def _target(text: str) -> str:
    if not re.fullmatch(_TARGET, text, re.ASCII):
        raise BadInput(f"{quoted(text)} is not a host. Write it like gpu1, me@gpu1 or me@gpu1:2222.")
    bare = text.removeprefix("ssh://")
    return f"ssh://{bare}" if ":" in bare else bare  # ssh takes a port only in a URL


def _among(targets: Sequence[str], text: str) -> list[str]:
    """Return the targets that `text` names. A host may be named without its user and port."""
    found = []
    for named in parse_targets(text) if text.strip() else ():
        matches = [each for each in targets if named in (each, re.sub(r"^ssh://(.*@)?|^.*@|:\d+$", "", each))]
        if len(matches) != 1:
            raise BadInput(f"{named} is not one of the hosts, which are {', '.join(targets)}.")
        found += matches
    return found


def _folder(text: str) -> str:
    if len(text) > 200 or not re.fullmatch(r"(?:/\w[\w.-]*)+/?", text, re.ASCII):
        raise BadInput(f"{quoted(text)} cannot be the shared folder. Give a full path with no spaces, as in /mnt/lab.")
    return text.rstrip("/")


def _slurm_settings(settings: Mapping[str, str]) -> dict[str, str]:
    for key, text in settings.items():
        if not (re.fullmatch(r"[A-Za-z]{1,64}", key) and re.fullmatch(r"[\w.,:=/@%+-]{1,1000}", text, re.ASCII)):
            raise BadInput(f"{quoted(f'{key}={text}')} is not a line of slurm.conf. Write it like SlurmdTimeout=60.")
        if key.lower() in ("clustername", "slurmctldhost", "nodename", "partitionname", "include"):
            raise BadInput(f"{key} follows from the cluster's name and hosts, and cannot be set.")
    return dict(settings)
