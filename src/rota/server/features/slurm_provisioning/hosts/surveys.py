"""Checks hosts before anything is changed on them, and describes the changes that joining a cluster would make."""

import ipaddress
import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from rota.engines.remote.connection import checked
from rota.model.words import counted, format_size, listed
from rota.server.features.slurm_provisioning.hosts.members import ClusterMembers, Member
from rota.server.features.slurm_provisioning.hosts.shells import HostFault, Shells, is_this_machine, on_each, source_of
from rota.server.features.slurm_provisioning.model import Card, Host, OwnCluster
from rota.wire.pools import Role

_OLDEST_SLURM = "22.05"  # the first that knows cgroup v2
_PRIVATE_SHM_SINCE = "23.02"  # before that, Slurm would hide /tmp too
_NO_NODES_NAME = ("localhost", "default", "all")  # the last two are words of slurm.conf


@dataclass(frozen=True)
class Survey:
    """A description of a host, as scripts/survey.py prints it."""

    name: str
    address: str  # at which ssh reached it
    port: int
    key: str
    cpus: int
    memory: int
    slurm_version: str  # the one that it has, or else would get
    has_apt: bool = True
    has_mysql: bool = False
    sshd_includes: bool = True
    mark: str = ""  # the identity of the cluster that it is in
    slurm_traces: tuple[str, ...] = ()
    cards: tuple[Card, ...] = ()
    split_cards: int = 0  # those in MIG mode
    gpu_error: str = ""
    shared_exists: bool = True
    shared_has_files: bool = False
    shared_source: str = ""  # what is mounted there
    folder_owners: dict[str, int] = field(default_factory=dict)  # of people's folders in it
    uids: dict[str, int] = field(default_factory=dict)  # of the accounts with a member's name or uid
    homes: dict[str, str] = field(default_factory=dict)
    groups: dict[int, str] = field(default_factory=dict)  # those with a member's gid
    sudoers: tuple[str, ...] = ()  # among those accounts
    leftovers: tuple[str, ...] = ()  # Slurm's and munge's folders that have files
    shared_mount: str = ""  # the mount point that the shared folder is under
    unmounted: str = ""  # a mount point in /etc/fstab above the shared folder that is not mounted

    @property
    def slurm_release(self) -> str:
        found = re.search(r"\d\d\.\d\d", self.slurm_version)
        return found[0] if found else ""

    def as_host(self, target: str, roles: tuple[Role, ...]) -> Host:
        reach = self.name, self.address, self.port, self.key
        return Host(target, *reach, roles, self.cpus, self.memory, self.cards, mount=self.shared_mount)


async def survey(shells: Shells, target: str, shared: str, members: Sequence[Member]) -> Survey:
    wanted = [each.name for each in members], [each.uid for each in members], [each.own_group[1] for each in members]
    answer = await shells.python(target, source_of("survey.py"), shared, json.dumps(wanted))
    try:
        found = checked(Survey, json.loads(answer))
        _require_address(found.address)
    except ValueError:
        raise HostFault(f"{target}: its description of itself cannot be read.") from None
    return found


def _require_address(text: str) -> None:
    """Raise ValueError unless the text is a plain IP address.

    It goes in the server's ssh configuration, and `ipaddress` takes almost any text after a % as a zone.
    """
    ipaddress.ip_address(text)
    if not re.fullmatch(r"[\w.:%-]+", text, re.ASCII):
        raise ValueError(text)


def obstacles(cluster: OwnCluster, host: Host, found: Survey, members: Sequence[Member]) -> Iterator[str]:
    """Yield each reason why a host cannot join. `cluster` is as it would be with that host in it."""
    if not found.has_apt:
        yield "it is not Debian or Ubuntu"
        return
    yield from _system_obstacles(cluster, host, found)
    yield from _slurm_obstacles(cluster, found)
    yield from _storage_obstacles(cluster, host, found)
    for member in members:
        yield from _account_obstacles(cluster, found, member)


def _system_obstacles(cluster: OwnCluster, host: Host, found: Survey) -> Iterator[str]:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9-]{0,62}", host.name) or host.name.lower() in _NO_NODES_NAME:
        yield f"its host name, {host.name!r}, cannot name a node"
    for other in cluster.hosts[: cluster.hosts.index(host)]:
        if other.name == host.name or other.address == host.address:
            yield f"it has the same host name or address as {other.target}"
    if ipaddress.ip_address(host.address).is_loopback and len(cluster.hosts) > 1:
        yield f"the other hosts cannot reach it at {host.address}. Name it by its address on the network"
    if not (found.sshd_includes and re.fullmatch(r"[\w@.-]+ [\w+/=]+", found.key)):
        yield "its sshd must have a host key in /etc/ssh, and include /etc/ssh/sshd_config.d"
    if found.gpu_error and Role.COMPUTE in host.roles:
        yield f"nvidia-smi fails ({found.gpu_error.rstrip('.')})"
    if found.has_mysql and Role.SCHEDULER in host.roles:
        yield "it has MySQL, which the scheduler's MariaDB would replace. Choose another with --scheduler"


def _slurm_obstacles(cluster: OwnCluster, found: Survey) -> Iterator[str]:
    if found.mark and found.mark != cluster.identity:
        yield f"it is in another cluster, as its /etc/rota-cluster says ({found.mark[:60]})"
    elif found.slurm_traces and not found.mark:
        yield f"it has Slurm already ({found.slurm_traces[0]}). Use that with `rota pool add`, or purge it"
    elif found.leftovers and not found.mark:
        yield f"an earlier Slurm left files in {listed(found.leftovers)}, which a cluster takes over. Move them away"
    elif not found.slurm_release:
        yield "apt offers it no slurm-client. Check that `apt-get update` works there"
    elif found.slurm_release < _OLDEST_SLURM:
        yield f"it would get Slurm {found.slurm_release}, and {_OLDEST_SLURM} is needed (Debian 12, Ubuntu 24.04)"
    elif cluster.slurm_version and found.slurm_release != cluster.slurm_version:
        yield f"it would get Slurm {found.slurm_release}, and {cluster.scheduler.name} {cluster.slurm_version}"


def _storage_obstacles(cluster: OwnCluster, host: Host, found: Survey) -> Iterator[str]:
    if found.unmounted and (Role.SCHEDULER in host.roles or not cluster.exported):
        yield f"{found.unmounted} is in its /etc/fstab, and is not mounted. Mount it first"
    elif not cluster.exported:
        if not found.shared_exists:
            yield f"it has no {cluster.shared}. Mount it there, or leave out --shared to have NFS set up"
    elif found.shared_source != nfs_source(cluster):
        if ":" in found.shared_source:
            yield f"it mounts {cluster.shared} from {found.shared_source}. To use that, add --shared {cluster.shared}"
        elif found.shared_has_files and Role.SCHEDULER not in host.roles:
            yield f"it has files in {cluster.shared}, which NFS would hide. Move them, or make it the --scheduler"
        elif found.shared_source and Role.SCHEDULER not in host.roles:
            yield f"it has {found.shared_source} mounted at {cluster.shared}, where NFS must go. Mount that elsewhere"


def _account_obstacles(cluster: OwnCluster, found: Survey, member: Member) -> Iterator[str]:
    name, uid, (group, gid) = member.name, member.uid, member.own_group
    if found.uids.get(name, uid) != uid:
        yield f"{name} has uid {found.uids[name]} there, and {uid} on the server's machine"
    elif name not in found.uids:
        if other := next((each for each, taken in found.uids.items() if taken == uid), None):
            yield f"{name}'s uid, {uid}, is {other}'s there"
        elif found.groups.get(gid, group) != group:
            yield f"{name}'s gid, {gid}, is group {found.groups[gid]}'s there"
    if found.folder_owners.get(name, uid) != uid:
        yield f"{cluster.shared}/{name} belongs to uid {found.folder_owners[name]}, and {name} has {uid}"


def is_open_to_users(host: Host) -> bool:
    """Return whether users may ssh to a host. They need the server's machine too, to run `rota` there."""
    return Role.LOGIN in host.roles or is_this_machine(host)


def nfs_source(cluster: OwnCluster) -> str:
    address = cluster.scheduler.address
    return f"{f'[{address}]' if ':' in address else address}:{cluster.shared}"


@dataclass(frozen=True)
class HostPlan:
    """The changes that creating or growing a cluster would make."""

    cluster: OwnCluster  # as it will be
    targets: tuple[str, ...]  # the hosts to install on
    lines: tuple[str, ...]


async def plan(
    shells: Shells, cluster: OwnCluster, roles: Mapping[str, tuple[Role, ...]], people: ClusterMembers
) -> HostPlan:
    """Survey the hosts, and return the plan that gives them those roles. Raises HostFault with every obstacle."""
    surveys = await on_each(roles, lambda target: survey(shells, target, cluster.shared, people.members))
    found = dict(zip(roles, surveys, strict=True))
    before = {host.target: host for host in cluster.hosts}
    users = {member.name for member in people.members if not member.admin}
    joining = {
        target: replace(each.as_host(target, roles[target]), sudoers=tuple(sorted(users & set(each.sudoers))))
        for target, each in found.items()
    }
    for target in joining.keys() & before.keys():  # it stays in service meanwhile
        joining[target] = replace(joining[target], installed=before[target].installed, topology=before[target].topology)
    cluster = replace(cluster, hosts=tuple((before | joining).values()))
    if scheduler := found.get(cluster.scheduler.target):
        cluster = replace(cluster, slurm_version=scheduler.slurm_release)
    if not before:
        cluster = replace(cluster, private_shm=cluster.slurm_version >= _PRIVATE_SHM_SINCE)
    faults = [
        f"{target}: {obstacle}."
        for target, host in joining.items()
        for obstacle in obstacles(cluster, host, found[target], people.members)
    ]
    if faults:
        raise HostFault("\n".join(faults))
    if not cluster.exported:
        await require_shared(shells, cluster, list(roles))
    return HostPlan(cluster, tuple(roles), tuple(_lines(cluster, list(joining.values()), found, people)))


async def require_shared(shells: Shells, cluster: OwnCluster, targets: Sequence[str]) -> bool:
    """Raise HostFault unless the hosts share the cluster's folder. Return whether this machine shares it too.

    A file is written, looked for on each host and removed, since mounts' names prove nothing.
    """
    probe, scheduler = f"{cluster.shared}/.rota-probe-{os.urandom(8).hex()}", cluster.scheduler
    await shells.script(scheduler.target, "probe", action="leave", probe=probe, owner=scheduler.name)
    try:
        await on_each(
            targets, lambda each: shells.script(each, "probe", action="find", probe=probe, owner=scheduler.name)
        )
        return os.access(probe, os.F_OK)
    finally:
        with suppress(HostFault):
            await shells.script(scheduler.target, "probe", action="remove", probe=probe, owner=scheduler.name)


def hardware(host: Host) -> str:
    """Describe a host's CPUs, memory and GPUs."""
    cards = [f"{count} x {model}" for model, count in Counter(card.model for card in host.cards).items()]
    return ", ".join([counted(host.cpus, "CPU"), f"{format_size(host.memory)} of memory", *(cards or ["no GPUs"])])


def _lines(
    cluster: OwnCluster, hosts: Sequence[Host], found: Mapping[str, Survey], people: ClusterMembers
) -> Iterator[str]:
    for host in hosts:
        yield f"{host.name} ({host.address}) is for {', '.join(host.roles)}. It has {hardware(host)}."
    database = " The scheduler gets MariaDB too." if cluster.scheduler in hosts else ""
    yield f"Each gets Slurm {cluster.slurm_version} and munge.{database}"
    yield "For --image, each gets Apptainer or Singularity, if its apt offers one."
    how = f"{cluster.scheduler.name} exports over NFS" if cluster.exported else "is shared already"
    yield f"Home folders go in {cluster.shared}, which {how}."
    yield f"Accounts: {listed((member.name for member in people.members), 20)}."
    if admins := [member.name for member in people.members if member.admin and member.local.uid]:
        yield f"With sudo and SSH on every host: {listed(admins, 20)}."
    if closed := [host.name for host in hosts if not is_open_to_users(host)]:
        yield f"Rota's other users cannot SSH to {listed(closed, 20)}, even if they can today."
    yield from (f"Left out: {reason}." for reason in people.left_out)
    for host in hosts:
        homes = found[host.target].homes
        if local := [name for name, home in homes.items() if not home.startswith(f"{cluster.shared}/")]:
            yield f"On {host.name}, these keep the home that they have, beside their shared folder: {listed(local)}."
        if host.cards and Role.COMPUTE in host.roles and is_this_machine(host):
            yield (
                f"{host.name} is the server's machine, so its GPUs go from the local pool to pool {cluster.name}. "
                "Local runs that have GPUs go on, and Slurm starts nothing there until they have ended."
            )
        if split := found[host.target].split_cards:
            yield f"On {host.name}, Slurm is not given {counted(split, 'card')} in MIG mode."
    yield from (f"Warning: {warning}" for host in hosts for warning in _warnings(host))


def _warnings(host: Host) -> Iterator[str]:
    if host.sudoers:
        yield (
            f"on {host.name}, these are not admins and keep the sudo that they have: {listed(host.sudoers)}. "
            "Their keys in Rota will open those accounts, and root on one host can act as anyone on the cluster."
        )
    if Role.LOGIN in host.roles and host.cards:
        yield (
            f"a shell on {host.name}, the login node, can use its GPUs without Slurm, limits or charge. "
            "To prevent that, choose a --login that has none."
        )
    elif host.cards and is_this_machine(host):
        yield f"a shell on {host.name}, the server's machine, can use its GPUs without Slurm, limits or charge."
    elif Role.LOGIN in host.roles and Role.COMPUTE in host.roles:
        yield f"shells on {host.name}, the login node, share its CPUs and memory with jobs. --compute can leave it out."
