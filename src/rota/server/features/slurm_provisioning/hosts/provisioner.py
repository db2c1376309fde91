"""Brings a cluster's hosts to the state that its record describes. Every step is idempotent."""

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
from rota.server.features.slurm_provisioning.hosts.shells import HostFault, Shells, is_this_machine, on_each
from rota.server.features.slurm_provisioning.hosts.surveys import is_open_to_users, nfs_source
from rota.server.features.slurm_provisioning.model import Host, OwnCluster
from rota.wire.pools import Role

_PACKAGES = {
    Role.LOGIN: [],
    Role.SCHEDULER: ["slurmctld", "slurmdbd", "mariadb-server"],
    Role.COMPUTE: ["slurmd", "dbus"],  # Slurm asks systemd for its cgroups
}
_RUNTIMES = ["apptainer", "singularity-container"]  # Debian 13 has the first, and Ubuntu 24.04 the second
_TOPOLOGY = re.compile(r"CPUs=\d+ Boards=\d+ SocketsPerBoard=\d+ CoresPerSocket=\d+ ThreadsPerCore=\d+")


class Keyring:
    """Each member's own key to a cluster's login node, with which the server runs their jobs.

    Nobody need set up ssh.
    """

    def __init__(self, home: Path, cluster: str) -> None:
        self._folder = home / "clusters" / cluster
        self.alias = f"{cluster}.rota-cluster"  # the pool's host

    def public_key(self, member: Member) -> str:
        """Return a member's line for authorized_keys, making the key at first use.

        Only its owner can read the private half, and only the server can write the public one.
        """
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
        """Write the ssh configuration by which those members reach the login node. The server's own includes it."""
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


class Provisioner:
    """Installs, configures and removes Slurm on one cluster's hosts."""

    def __init__(self, home: Path, name: str, operator: Account) -> None:
        self.shells, self.keyring = Shells(home, name, operator), Keyring(home, name)
        self.report: Callable[[str], object] = lambda _: None
        self.gpus_in_use = False  # runs of another pool still hold GPUs of the server's machine
        self.faults: dict[str, str] = {}  # by target: why it was passed over
        self.remarks: dict[str, list[str]] = {}  # by target: whom it could give no account
        self._done: dict[tuple[str, str], object] = {}  # what each step was last given, on each host
        self._members: ClusterMembers | None = None  # those that Slurm has
        self._orders: set[str] = set()  # the sacctmgr calls that gave it those
        self._munge_key = ""

    def forget(self) -> None:
        """Forget which steps are done and which hosts have failed, so that everything is tried again."""
        self._done, self._members, self._orders, self._munge_key = {}, None, set(), ""
        self.faults.clear()

    async def install(self, cluster: OwnCluster, targets: Sequence[str]) -> OwnCluster:
        """Install Slurm's packages on the `targets`, and return the cluster's updated record."""

        async def install(host: Host) -> Host:
            if host.target not in targets:
                return host
            self.report(f"{host.name}: installing Slurm.")
            packages = ["munge", "slurm-client", *(name for role in host.roles for name in _PACKAGES[role])]
            if cluster.exported:
                packages.append("nfs-kernel-server" if host == cluster.scheduler else "nfs-common")
            output = await self.shells.script(
                host.target, "install", identity=cluster.identity, packages=packages, runtimes=_RUNTIMES
            )
            if not (topology := _TOPOLOGY.search(output)) and Role.COMPUTE in host.roles:
                raise HostFault(f"{host.target}: `slurmd -C` did not describe its CPUs.")
            self.report(f"{host.name}: Slurm is installed.")
            if "It runs images." not in output:
                self.report(f"{host.name}: apt offers neither Apptainer nor Singularity. --image needs one of them.")
            return replace(host, installed=True, topology=topology[0] if topology else "")

        return replace(cluster, hosts=tuple(await on_each(cluster.hosts, install)))

    async def converge(
        self, cluster: OwnCluster, wanted: ClusterMembers, pool: Pool, half_life: float, needed: Sequence[str] = ()
    ) -> None:
        """Bring every host up to date, asking nothing of one that already is.

        A host that fails is noted in `faults` and skipped, unless it is `needed`.
        """
        scheduler, files = cluster.scheduler, configuration.files(cluster, pool, half_life)

        async def bring_up(host: Host) -> None:
            await self._revoke_access(cluster, host, wanted)
            await self._share(cluster, host)
            await self._make_accounts(cluster, host, wanted)
            await self._start_slurm(cluster, host, files)

        async def try_to(work: Callable[[Host], Awaitable[None]], host: Host) -> None:
            try:
                await work(host)
                self.faults.pop(host.target, None)
            except HostFault as fault:
                self.faults[host.target] = str(fault)
                if host.target in needed:
                    raise
                self.report(f"{fault} It is passed over, and tried again later.")

        passed_over = {scheduler.target, *self.faults.keys() - set(needed)}
        others = [each for each in cluster.hosts if each.installed and each.target not in passed_over]
        try:
            await bring_up(scheduler)
        except HostFault:  # nothing can be given without it, but what was given can be taken away
            with suppress(HostFault):
                await on_each(others, partial(try_to, lambda host: self._revoke_access(cluster, host, wanted)))
            raise
        self.faults.pop(scheduler.target, None)
        await on_each(others, partial(try_to, bring_up))
        await self._set_associations(scheduler, wanted)
        self.keyring.open_to(wanted.members, cluster.login)  # last, since it lets their jobs through

    async def restart(self, cluster: OwnCluster) -> None:
        """Mark every host, so that the next `converge` restarts its daemons."""

        async def mark(host: Host) -> None:
            try:
                await self.shells.script(host.target, "stale")
                self._done.pop((host.target, "slurm"), None)
            except HostFault as fault:
                self.faults[host.target] = str(fault)
                self.report(f"{fault} It is passed over.")

        await on_each(cluster.hosts, mark)

    async def as_root(self, cluster: OwnCluster, *command: str) -> str:
        """Run a command as root on the scheduler's host, and return its output."""
        return await self.shells.script(cluster.scheduler.target, "command", command=command)

    async def uninstall(self, cluster: OwnCluster, host: Host, script: str, force: bool, unmount: bool = False) -> None:
        self.report(f"{host.name}: removing Slurm.")
        mount = cluster.shared if unmount and cluster.exported else ""
        try:
            await self.shells.script(host.target, script, identity=cluster.identity, roles=host.roles, mount=mount)
        except HostFault as fault:
            if not force:
                raise HostFault(f"{fault} With --force it is left as it is.") from None
            self.report(f"{fault} It is left as it is.")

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

    async def _revoke_access(self, cluster: OwnCluster, host: Host, wanted: ClusterMembers) -> None:
        people = self._people(host, wanted)
        if self._done.get((host.target, "withdraw")) != {"people": people}:
            self._done.pop((host.target, "people"), None)
        await self._step(cluster, host, "withdraw", None, people=people)

    async def _make_accounts(self, cluster: OwnCluster, host: Host, wanted: ClusterMembers) -> None:
        output = await self._step(
            cluster,
            host,
            "people",
            "making accounts",
            shared=cluster.shared,
            mount=host.mount,
            roles=host.roles,
            open_to_users="yes" if is_open_to_users(host) else "",
            sudoers=host.sudoers,
            people=self._people(host, wanted),
        )
        if output is not None:
            self.remarks[host.target] = output.splitlines()

    def _people(self, host: Host, wanted: ClusterMembers) -> list[str]:
        def entry(member: Member) -> str:
            server_key = self.keyring.public_key(member)
            keys = [*member.keys, server_key] if Role.LOGIN in host.roles else member.keys
            kind = "rota-admins" if member.admin and member.local.uid else "rota-users"
            return "\n".join([" ".join(map(str, (member.name, member.uid, *member.own_group, kind))), *keys])

        return list(map(entry, wanted.members))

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
            gpus_in_use="yes" if self.gpus_in_use and is_this_machine(host) else "",
            slurmdbd_conf=configuration.DATABASE,
            **configuration.units(cluster),
            **files,
        )

    async def _set_associations(self, scheduler: Host, wanted: ClusterMembers) -> None:
        if self._members == wanted:
            return
        existing = members.read_associations(await self.shells.run(scheduler.target, members.LISTING))
        orders, given = list(members.orders(wanted, existing)), self._orders
        self._members, self._orders = None, set()
        self.report(f"{scheduler.name}: giving Slurm the teams and limits.")
        await self.shells.script(
            scheduler.target, "associations", orders=[each for each in orders if each not in given]
        )
        self._members, self._orders = wanted, set(orders)

    async def _step(
        self, cluster: OwnCluster, host: Host, script: str, doing: str | None, /, **values: str | Sequence[str]
    ) -> str | None:
        """Run a script on a host and return its output. Return None if it last ran with the same values."""
        if self._done.get((host.target, script)) == values:
            return None
        if doing:
            self.report(f"{host.name}: {doing}.")
        self._done.pop((host.target, script), None)
        output = await self.shells.script(host.target, script, identity=cluster.identity, **values)
        self._done[host.target, script] = values
        return output
