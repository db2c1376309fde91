"""Checks hosts before anything is changed on them, and says what would be."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from rota.clusters.members import Roster
from rota.clusters.shells import HostFault, Shells, on_each
from rota.clusters.surveys import Survey, obstacles, survey
from rota.model.own_clusters import Host, OwnCluster, Role
from rota.model.words import counted, format_size, listed


@dataclass(frozen=True)
class Plan:
    cluster: OwnCluster  # as it will be
    targets: tuple[str, ...]  # the hosts to install on
    lines: tuple[str, ...]


async def plan(shells: Shells, cluster: OwnCluster, roles: Mapping[str, tuple[Role, ...]], roster: Roster) -> Plan:
    """For giving those hosts those roles. Raises HostFault with all that stands in the way."""
    surveys = await on_each(roles, lambda target: survey(shells, target, cluster.shared, roster.members))
    found = dict(zip(roles, surveys, strict=True))
    before = {host.target: host for host in cluster.hosts}
    users = {member.name for member in roster.members if not member.admin}
    joining = {
        target: replace(each.as_host(target, roles[target]), sudoers=tuple(sorted(users & set(each.sudoers))))
        for target, each in found.items()
    }
    for target in joining.keys() & before.keys():  # it stays in service meanwhile
        joining[target] = replace(joining[target], installed=before[target].installed, topology=before[target].topology)
    cluster = replace(cluster, hosts=tuple((before | joining).values()))
    if scheduler := found.get(cluster.scheduler.target):
        cluster = replace(cluster, slurm_version=scheduler.slurm_release)
    faults = [
        f"{target}: {obstacle}."
        for target, host in joining.items()
        for obstacle in obstacles(cluster, host, found[target], roster.members)
    ]
    if faults:
        raise HostFault("\n".join(faults))
    if not cluster.exported:
        await require_shared(shells, cluster, list(roles))
    return Plan(cluster, tuple(roles), tuple(_lines(cluster, list(joining.values()), found, roster)))


async def require_shared(shells: Shells, cluster: OwnCluster, targets: Sequence[str]) -> bool:
    """A file is shown to each host and removed, since mounts' names prove nothing. True if this machine saw it too."""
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
    cards = [f"{count} x {model}" for model, count in Counter(card.model for card in host.cards).items()]
    return ", ".join([counted(host.cpus, "CPU"), f"{format_size(host.memory)} of memory", *(cards or ["no GPUs"])])


def _lines(cluster: OwnCluster, hosts: Sequence[Host], found: Mapping[str, Survey], roster: Roster) -> Iterator[str]:
    for host in hosts:
        yield f"{host.name} ({host.address}) is for {', '.join(host.roles)}. It has {hardware(host)}."
    database = " The scheduler gets MariaDB too." if cluster.scheduler in hosts else ""
    yield f"Each gets Slurm {cluster.slurm_version} and munge.{database}"
    how = f"{cluster.scheduler.name} exports over NFS" if cluster.exported else "is shared already"
    yield f"Home folders go in {cluster.shared}, which {how}."
    yield f"Accounts: {listed((member.name for member in roster.members), 20)}."
    if admins := [member.name for member in roster.members if member.admin and member.local.uid]:
        yield f"With sudo and SSH on every host: {listed(admins, 20)}."
    if closed := [host.name for host in hosts if Role.LOGIN not in host.roles]:
        yield f"Rota's other users cannot SSH to {listed(closed, 20)}, even if they can today."
    yield from (f"Left out: {reason}." for reason in roster.left_out)
    for host in hosts:
        homes = found[host.target].homes
        if local := [name for name, home in homes.items() if not home.startswith(f"{cluster.shared}/")]:
            yield f"On {host.name}, these keep the home that they have, beside their shared folder: {listed(local)}."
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
    elif Role.LOGIN in host.roles and Role.COMPUTE in host.roles:
        yield f"shells on {host.name}, the login node, share its CPUs and memory with jobs. --compute can leave it out."
