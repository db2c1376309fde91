"""Brings a cluster's hosts to where its record says that they should be. Every step may be repeated.

Each member's own key to a cluster's login node, with which the server runs their jobs. Nobody need set up ssh.
"""

import os
import re
import shutil
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from rota.model.people import Account
from rota.model.pools import Pool
from rota.server.features.slurm_provisioning.hosts import configuration, members
from rota.server.features.slurm_provisioning.hosts.members import ClusterMembers, Member
from rota.server.features.slurm_provisioning.hosts.shells import HostFault, Shells, on_each
from rota.server.features.slurm_provisioning.hosts.surveys import nfs_source
from rota.server.features.slurm_provisioning.model import Host, OwnCluster, Role


class Keyring:
    def __init__(self, home: Path, cluster: str) -> None:
        self._folder = home / "clusters" / cluster
        self.alias = f"{cluster}.rota-cluster"  # the pool's host

    def public_key(self, member: Member) -> str:
        """Made when first asked for. Only its owner can read the private half, and only the server write this one."""
        private, public = self._path(member), self._path(member).with_suffix(".pub")
        if not (private.exists() and public.exists()):
            from cryptography.hazmat.primitives import serialization as forms
            from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

            key = Ed25519PrivateKey.generate()
            secret = key.private_bytes(forms.Encoding.PEM, forms.PrivateFormat.OpenSSH, forms.NoEncryption())
            self._write(private, secret, 0o400)
            os.chown(private, member.local.uid, -1)
            self._write(public, key.public_key().public_bytes(forms.Encoding.OpenSSH, forms.PublicFormat.OpenSSH))
        return f"restrict {public.read_text()}"

    def open_to(self, members: Sequence[Member], login: Host) -> None:
        """The server's own ssh configuration includes what this writes."""
        self._write(self._folder / "known_hosts", f"{self.alias} {login.key}\n".encode())
        lines = [
            f"Host {self.alias}",
            f"HostName {login.address.replace('%', '%%')}",
            f"Port {login.port}",
            f"HostKeyAlias {self.alias}",
            f"UserKnownHostsFile {_quoted(self._folder / 'known_hosts')}",
            "StrictHostKeyChecking yes",
            "UpdateHostKeys no",
            "IdentitiesOnly yes",
            "ProxyJump none",
            "ControlPath none",
        ]
        for member in members:
            match = f"Match originalhost {self.alias} localuser {member.local.name}"
            lines += [match, f"User {member.name}", f"IdentityFile {_quoted(self._path(member))}"]
        self._write(self._folder / "ssh_config", "\n".join([*lines, ""]).encode())

    def discard(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _path(self, member: Member) -> Path:
        return self._folder / f"key-{member.local.uid}{member.local.suffix}"

    def _write(self, path: Path, data: bytes, mode: int = 0o644) -> None:
        if mode == 0o644 and path.exists() and path.read_bytes() == data:
            return
        for folder in (self._folder.parent, self._folder):
            folder.mkdir(exist_ok=True)
            folder.chmod(0o711 if folder == self._folder else 0o755)
        draft = path.with_name(f".{path.name}")
        draft.unlink(missing_ok=True)
        draft.touch(0o600)
        draft.write_bytes(data)
        draft.chmod(mode)
        draft.replace(path)


def _quoted(path: Path) -> str:
    return f'"{str(path).replace("%", "%%")}"'


_PACKAGES = {
    Role.LOGIN: [],
    Role.SCHEDULER: ["slurmctld", "slurmdbd", "mariadb-server"],
    Role.COMPUTE: ["slurmd", "dbus"],  # Slurm asks systemd for its cgroups
}
_TOPOLOGY = re.compile(r"CPUs=\d+ Boards=\d+ SocketsPerBoard=\d+ CoresPerSocket=\d+ ThreadsPerCore=\d+")


class Works:
    def __init__(self, home: Path, name: str, operator: Account) -> None:
        self.shells, self.keyring = Shells(home, name, operator), Keyring(home, name)
        self.say: Callable[[str], object] = lambda _: None
        self.faults: dict[str, str] = {}  # by target: why it was passed over
        self.remarks: dict[str, list[str]] = {}  # by target: whom it could give no account
        self._done: dict[tuple[str, str], object] = {}  # what each step was last given, on each host
        self._roster: ClusterMembers | None = None  # that Slurm has
        self._orders: set[str] = set()  # that gave it that
        self._munge_key = ""

    def forget(self) -> None:
        """Takes nothing for done, and no host for lost."""
        self._done, self._roster, self._orders, self._munge_key = {}, None, set(), ""
        self.faults.clear()

    async def install(self, cluster: OwnCluster, targets: Sequence[str]) -> OwnCluster:
        async def install(host: Host) -> Host:
            if host.target not in targets:
                return host
            self.say(f"{host.name}: installing Slurm.")
            packages = ["munge", "slurm-client", *(name for role in host.roles for name in _PACKAGES[role])]
            if cluster.exported:
                packages.append("nfs-kernel-server" if host == cluster.scheduler else "nfs-common")
            said = await self.shells.script(host.target, "install", identity=cluster.identity, packages=packages)
            if not (topology := _TOPOLOGY.search(said)) and Role.COMPUTE in host.roles:
                raise HostFault(f"{host.target}: `slurmd -C` did not describe its CPUs.")
            self.say(f"{host.name}: Slurm is installed.")
            return replace(host, installed=True, topology=topology[0] if topology else "")

        return replace(cluster, hosts=tuple(await on_each(cluster.hosts, install)))

    async def converge(
        self, cluster: OwnCluster, roster: ClusterMembers, pool: Pool, half_life: float, needed: Sequence[str] = ()
    ) -> None:
        """Asks nothing of a host that is up to date. One that fails is noted in `faults`, unless it is needed."""
        scheduler, files = cluster.scheduler, configuration.files(cluster, pool, half_life)

        async def bring_up(host: Host) -> None:
            await self._withdraw(cluster, host, roster)
            await self._share(cluster, host)
            await self._enrol(cluster, host, roster)
            await self._start_slurm(cluster, host, files)

        async def try_to(work: Callable[[Host], Awaitable[None]], host: Host) -> None:
            try:
                await work(host)
                self.faults.pop(host.target, None)
            except HostFault as fault:
                self.faults[host.target] = str(fault)
                if host.target in needed:
                    raise
                self.say(f"{fault} It is passed over, and tried again later.")

        passed_over = {scheduler.target, *self.faults.keys() - set(needed)}
        others = [each for each in cluster.hosts if each.installed and each.target not in passed_over]
        try:
            await bring_up(scheduler)
        except HostFault:  # nothing can be given without it, but what was given can be taken away
            with suppress(HostFault):
                await on_each(others, partial(try_to, lambda host: self._withdraw(cluster, host, roster)))
            raise
        self.faults.pop(scheduler.target, None)
        await on_each(others, partial(try_to, bring_up))
        await self._associate(scheduler, roster)
        self.keyring.open_to(roster.members, cluster.login)  # last, since it lets their jobs through

    async def restart(self, cluster: OwnCluster) -> None:
        """At the next `converge`."""

        async def mark(host: Host) -> None:
            try:
                await self.shells.script(host.target, "stale")
                self._done.pop((host.target, "slurm"), None)
            except HostFault as fault:
                self.faults[host.target] = str(fault)
                self.say(f"{fault} It is passed over.")

        await on_each(cluster.hosts, mark)

    async def as_root(self, cluster: OwnCluster, *command: str) -> str:
        return await self.shells.script(cluster.scheduler.target, "command", command=command)

    async def strip(self, cluster: OwnCluster, host: Host, script: str, force: bool, unmount: bool = False) -> None:
        self.say(f"{host.name}: removing Slurm.")
        mount = cluster.shared if unmount and cluster.exported else ""
        try:
            await self.shells.script(host.target, script, identity=cluster.identity, roles=host.roles, mount=mount)
        except HostFault as fault:
            if not force:
                raise HostFault(f"{fault} With --force it is left as it is.") from None
            self.say(f"{fault} It is left as it is.")

    async def _share(self, cluster: OwnCluster, host: Host) -> None:
        if not cluster.exported:
            return
        if host == cluster.scheduler:
            clients = [each.address for each in cluster.hosts if each != host]
            where = {"shared": cluster.shared, "mount": host.mount}
            await self._step(cluster, host, "export", "exporting the home folders", clients=clients, **where)
        else:
            source = nfs_source(cluster)
            await self._step(cluster, host, "mount", "mounting the home folders", shared=cluster.shared, source=source)

    async def _withdraw(self, cluster: OwnCluster, host: Host, roster: ClusterMembers) -> None:
        people = self._people(host, roster)
        if self._done.get((host.target, "withdraw")) != {"people": people}:
            self._done.pop((host.target, "people"), None)
        await self._step(cluster, host, "withdraw", None, people=people)

    async def _enrol(self, cluster: OwnCluster, host: Host, roster: ClusterMembers) -> None:
        said = await self._step(
            cluster,
            host,
            "people",
            "making accounts",
            shared=cluster.shared,
            mount=host.mount,
            roles=host.roles,
            sudoers=host.sudoers,
            people=self._people(host, roster),
        )
        if said is not None:
            self.remarks[host.target] = said.splitlines()

    def _people(self, host: Host, roster: ClusterMembers) -> list[str]:
        def entry(member: Member) -> str:
            keys = [*member.keys, *[self.keyring.public_key(member)] * (Role.LOGIN in host.roles)]
            kind = "rota-admins" if member.admin and member.local.uid else "rota-users"
            return "\n".join([" ".join(map(str, (member.name, member.uid, *member.own_group, kind))), *keys])

        return list(map(entry, roster.members))

    async def _start_slurm(self, cluster: OwnCluster, host: Host, files: dict[str, str]) -> None:
        self._munge_key = self._munge_key or await self.as_root(cluster, "base64", "/etc/munge/munge.key")
        await self._step(
            cluster,
            host,
            "slurm",
            "starting Slurm",
            name=cluster.name,
            roles=host.roles,
            munge_key=self._munge_key,
            addresses=[f"{each.address} {each.name}" for each in cluster.hosts],
            slurmdbd_conf=configuration.DATABASE,
            **files,
        )

    async def _associate(self, scheduler: Host, roster: ClusterMembers) -> None:
        if self._roster == roster:
            return
        existing = members.read_associations(await self.shells.run(scheduler.target, members.LISTING))
        orders, given = list(members.orders(roster, existing)), self._orders
        self._roster, self._orders = None, set()
        self.say(f"{scheduler.name}: giving Slurm the teams and limits.")
        await self.shells.script(
            scheduler.target, "associations", orders=[each for each in orders if each not in given]
        )
        self._roster, self._orders = roster, set(orders)

    async def _step(
        self, cluster: OwnCluster, host: Host, script: str, doing: str | None, /, **values: str | Sequence[str]
    ) -> str | None:
        if self._done.get((host.target, script)) == values:
            return None
        if doing:
            self.say(f"{host.name}: {doing}.")
        self._done.pop((host.target, script), None)
        said = await self.shells.script(host.target, script, identity=cluster.identity, **values)
        self._done[host.target, script] = values
        return said
