"""Admins' actions on clusters. Each is checked at once, and then goes on as an operation that can be followed."""

import asyncio
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from rota.model.errors import NotFound, Refused, quoted
from rota.model.limits import Scope
from rota.model.people import Account, Principal
from rota.model.pools import HUB, Pool
from rota.model.runs import Run
from rota.model.states import State
from rota.model.words import counted, listed
from rota.server.attempts.service import Spawn
from rota.server.core.audit import Audit
from rota.server.core.live import LiveRuns
from rota.server.core.permissions import require_admin
from rota.server.core.store.collection import Collection
from rota.server.core.store.store import Store
from rota.server.features.slurm_provisioning.controller import (
    POLL,
    ClusterController,
    ControllerContext,
    MemberLists,
    Operation,
)
from rota.server.features.slurm_provisioning.hosts import surveys
from rota.server.features.slurm_provisioning.hosts.provisioner import Provisioner
from rota.server.features.slurm_provisioning.hosts.shells import HostFault, Shells, is_this_machine, on_each
from rota.server.features.slurm_provisioning.hosts.surveys import HostPlan
from rota.server.features.slurm_provisioning.model import (
    DEFAULT_SHARED,
    MAX_HOSTS,
    ClusterSpec,
    Host,
    OwnCluster,
    parse_targets,
)
from rota.server.features.slurm_provisioning.native_jobs import NativeJobs
from rota.server.people.accounts import look_up, own_account
from rota.server.people.directory import Directory
from rota.server.pools.ownership import GpuOwnership
from rota.server.pools.registry import Pools
from rota.server.pools.service import PoolAdmin
from rota.wire.pools import Role


class OwnClusters:
    def __init__(
        self,
        home: Path,
        store: Store,
        live: LiveRuns,
        directory: Directory,
        pools: Pools,
        pool_admin: PoolAdmin,
        ownership: GpuOwnership,
        member_lists: MemberLists,
        native: NativeJobs,
        audit: Audit,
        half_life: float,
        spawn: Spawn,
    ) -> None:
        self._home, self._live, self._directory = home, live, directory
        self._pools, self._pool_admin, self._audit = pools, pool_admin, audit
        self._records: Collection[str, OwnCluster] = Collection(store, OwnCluster)
        self._context = ControllerContext(
            self._records, pools, member_lists, native, half_life, self._has_work, spawn, ownership
        )
        self._controllers: dict[str, ClusterController] = {}
        live.observe(self._on_change)

    def keeps_server_up(self) -> bool:
        """Return whether there is a cluster. A server that exited would miss the jobs that people submit to it."""
        return bool(self._records)

    async def restore(self) -> None:
        for cluster in list(self._records.values()):
            with suppress(Refused):
                await self._start_controller(cluster.name, cluster.operator)

    def blocks_removal(self, scope: Scope) -> list[str]:
        """Name the cluster that keeps its pool from being removed."""
        cluster = self._records.get(scope.name) if scope.kind == "pool" else None
        return [f"cluster {cluster.name}"] if cluster and cluster.whole else []

    def with_this_machine(self) -> list[str]:
        """Name the clusters that compute on this machine's GPUs, from when they are begun until they are gone."""
        return [
            cluster.name
            for cluster in self._records.values()
            if any(host.cards and is_this_machine(host) for host in cluster.having(Role.COMPUTE))
        ]

    def wake(self) -> None:
        for controller in self._controllers.values():
            controller.wake()

    def listed(self, principal: Principal) -> list[ClusterController]:
        require_admin(principal, "see clusters")
        return [controller for name, controller in sorted(self._controllers.items()) if name in self._records]

    def controller(self, principal: Principal, name: str) -> ClusterController:
        require_admin(principal, "manage clusters")
        if name not in self._records:
            raise NotFound(f"There is no cluster {quoted(name)}. `rota cluster status` lists them.")
        if name not in self._controllers:
            raise Refused(f"The account that made cluster {name} is gone. Run `rota cluster create {name}` again.")
        return self._controllers[name]

    async def create(self, principal: Principal, spec: ClusterSpec, dry_run: bool) -> HostPlan:
        """Create a cluster, or with `dry_run` only return the plan.

        For one that exists, this finishes or repairs it, and the caller's ssh reaches its hosts from then on.
        """
        require_admin(principal, "create clusters")
        if not (operator := await own_account(principal.person)):
            raise Refused(f"{principal.person.name} has no Unix account whose ssh could reach the hosts.")
        name, earlier = spec.name, self._records.get(spec.name)
        cluster = replace(self._draft(spec), operator=operator.uid, settings=spec.settings)
        plan = await self._plan(cluster, spec.roles)
        if self._records.get(name, cluster).identity != cluster.identity:
            raise Refused(f"Someone else has just created cluster {name}.")
        if not dry_run:
            if name in self._controllers:
                self._controllers[name].require_free()
            if name not in self._controllers or (earlier and earlier.operator != operator.uid):
                await self._start_controller(name, operator.uid)
            await self._begin_install(principal, plan, "create", "it is being created")
        return plan

    async def add_nodes(self, principal: Principal, name: str, hosts: str, dry_run: bool) -> HostPlan:
        cluster = self._ready_controller(principal, name).cluster
        known = {host.target: host for host in cluster.hosts} | {host.name: host for host in cluster.hosts}
        roles: dict[str, tuple[Role, ...]] = {}
        for target in parse_targets(hosts):
            host = known.get(target)
            roles[host.target if host else target] = tuple(dict.fromkeys([*(host.roles if host else ()), Role.COMPUTE]))
        if len({host.target for host in cluster.hosts} | set(roles)) > MAX_HOSTS:
            raise Refused(f"A cluster has at most {MAX_HOSTS} hosts.")
        plan = await self._plan(cluster, roles)
        if self._ready_controller(principal, name).cluster.hosts != cluster.hosts:
            raise Refused(f"Cluster {name} changed while the hosts were checked. Try again.")
        if not dry_run:
            await self._begin_install(principal, plan, "add-node", f"{listed(roles)} is being added")
        return plan

    async def remove_node(self, principal: Principal, name: str, node: str, force: bool) -> None:
        """Drain a compute node and remove it. With `force` its jobs are requeued, and it need not answer."""
        controller = self._ready_controller(principal, name)
        nodes = controller.cluster.having(Role.COMPUTE)
        if not (host := next((each for each in nodes if node in (each.name, each.target)), None)):
            raise NotFound(f"Cluster {name} has no node {quoted(node)}. It has {listed(each.name for each in nodes)}.")
        if not any(each.topology for each in nodes if each != host):
            raise Refused(f"{host.name} is the last compute node. `rota cluster delete {name}` removes the cluster.")
        controller.begin(f"{host.name} is being removed", partial(self._remove_node, controller, host, force))
        await self._audit.record(principal, "cluster remove-node", name, {"node": host.name, "force": force or None})

    async def restart(self, principal: Principal, name: str) -> None:
        controller = self._ready_controller(principal, name)

        async def restart(_: Operation) -> None:
            async with controller.lock:
                await controller.provisioner.restart(controller.cluster)
                await controller.converge()
            await self._pools.refresh()

        controller.begin("it is being restarted", restart)
        await self._audit.record(principal, "cluster restart", name)

    async def delete(self, principal: Principal, name: str, force: bool) -> None:
        """Remove a cluster's pool, and Slurm from its hosts.

        With `force`, a host that does not answer is left alone.
        """
        controller = self.controller(principal, name)
        controller.require_free()
        if name in self._pools and (
            users := [each for each in self._pool_admin.users_of(name) if each != f"cluster {name}"]
        ):
            raise Refused(f"Cluster {name} cannot be deleted while it is in use by {listed(users)}.")
        controller.begin("it is being deleted", partial(self._delete, principal, controller, force))
        await self._audit.record(principal, "cluster delete", name, {"force": force or None})

    def _draft(self, spec: ClusterSpec) -> OwnCluster:
        """Return a new cluster's record with no hosts yet, or the existing record if the request matches it."""
        name, shared = spec.name, spec.shared or DEFAULT_SHARED
        if not (cluster := self._records.get(name)):
            if name == HUB or name in self._pools:
                raise Refused(f"The cluster's pool would be called {name}, and that name is taken.")
            identity = f"{name}-{os.urandom(8).hex()}"
            return OwnCluster(name, identity, 0, (), shared, not spec.shared, "", read_until=time.time())
        roles = {host.target: set(host.roles) for host in cluster.hosts}
        if shared != cluster.shared or any(roles.get(target) != set(each) for target, each in spec.roles.items()):
            raise Refused(
                f"Cluster {name} has other hosts, roles or storage, which `rota cluster status {name}` shows.\n"
                "Give the same again, use `rota cluster add-node`, or delete it first."
            )
        return cluster

    async def _plan(self, cluster: OwnCluster, roles: Mapping[str, tuple[Role, ...]]) -> HostPlan:
        shells = Shells(self._home, cluster.name, await self._account(cluster.operator))
        try:
            wanted = await self._context.member_lists.of(Pool(cluster.name), cluster.accounts)
            return await surveys.plan(shells, cluster, roles, wanted)
        except HostFault as fault:
            raise Refused(f"{fault}\nNothing was changed.") from None
        finally:
            await shells.close()

    async def _begin_install(self, principal: Principal, plan: HostPlan, action: str, title: str) -> None:
        controller = self._controllers[plan.cluster.name]
        controller.begin(title, partial(self._build, principal, controller, plan))
        self._records.put(plan.cluster)
        await self._audit.record(principal, f"cluster {action}", controller.name, {"hosts": ",".join(plan.targets)})

    async def _build(self, principal: Principal, controller: ClusterController, plan: HostPlan, _: Operation) -> None:
        await self._audit.saved()  # no host bears the mark of a cluster that a crash could lose
        async with controller.lock:
            self._records.put(await controller.provisioner.install(controller.cluster, plan.targets))
            await controller.converge(needed=plan.targets)
            if controller.name not in self._pools:
                await self._add_pool(principal, controller)
            self._records.put(replace(controller.cluster, whole=True))
        await self._audit.saved()
        await self._pools.refresh()

    async def _add_pool(self, principal: Principal, controller: ClusterController) -> None:
        cluster = controller.cluster
        seen_here = await surveys.require_shared(
            controller.provisioner.shells, cluster, [host.target for host in cluster.hosts]
        )
        settings = {
            "host": controller.provisioner.keyring.alias,
            "contact": (await self._account(os.geteuid())).name,
            "folder": f"{cluster.shared}/$USER/.rota",
            "shared": cluster.shared if seen_here else "nothing",
            "accounts": "teams",
            "poll": POLL,
        }
        await self._pool_admin.add(principal, cluster.name, "slurm", settings)

    async def _remove_node(self, controller: ClusterController, host: Host, force: bool, operation: Operation) -> None:
        operation.lines.append(f"{host.name}: what jobs have left in its /tmp and containers is not copied anywhere.")
        if host.topology:
            await self._drain(controller, host, force, operation)
        async with controller.lock:
            cluster, roles = controller.cluster, tuple(role for role in host.roles if role is not Role.COMPUTE)
            await controller.provisioner.uninstall(
                cluster, host, "retire" if roles else "remove", force, unmount=not roles
            )
            hosts = (replace(each, roles=roles) if each.target == host.target else each for each in cluster.hosts)
            self._records.put(replace(cluster, hosts=tuple(each for each in hosts if each.roles)))
            await self._audit.saved()
            await controller.converge()
        await self._pools.refresh()

    async def _drain(self, controller: ClusterController, host: Host, force: bool, operation: Operation) -> None:
        state = "DOWN" if force else "DRAIN"
        change = f"NodeName={host.name}", f"State={state}", "Reason=it is being removed"
        await controller.provisioner.as_root(controller.cluster, "scontrol", "update", *change)
        command = ["squeue", "--noheader", "--all", "--format=%i", f"--nodelist={host.name}"]
        while not force and (
            jobs := (await controller.provisioner.shells.run(controller.cluster.scheduler.target, command)).split()
        ):
            if not operation.draining:
                operation.lines.append(f"{host.name}: draining. It is waiting for {counted(len(jobs), 'job')} to end.")
            operation.draining = True
            await asyncio.sleep(controller.poll)
        operation.draining = False

    async def _delete(self, principal: Principal, controller: ClusterController, force: bool, _: Operation) -> None:
        async with controller.lock:
            cluster = controller.cluster
            if cluster.name in self._pools:
                try:
                    await controller.read_accounts()  # what has run is charged before its record goes
                except HostFault:
                    if not force:
                        raise
                self._records.put(replace(cluster, whole=False))
                try:
                    await self._pool_admin.remove(principal, cluster.name)
                except Refused:
                    self._records.put(cluster)
                    raise
                with suppress(HostFault):  # one that waits must not start while its node is being uninstalled
                    await controller.provisioner.as_root(cluster, "scancel", f"--partition={cluster.name}")
            await on_each(cluster.hosts, lambda host: controller.provisioner.uninstall(cluster, host, "remove", force))
            controller.provisioner.keyring.discard()
            self._records.discard(cluster.name)
            self._controllers.pop(cluster.name).dismiss()
        await self._audit.saved()

    def _ready_controller(self, principal: Principal, name: str) -> ClusterController:
        """Return the controller of a cluster that is fully created and not busy."""
        controller = self.controller(principal, name)
        controller.require_free()
        if not controller.cluster.whole:
            raise Refused(f"Cluster {name} is unfinished. Run `rota cluster create` again, or delete it.")
        return controller

    async def _start_controller(self, name: str, operator: int) -> None:
        provisioner = Provisioner(self._home, name, await self._account(operator))
        if name in self._controllers:
            self._controllers[name].dismiss()
        self._controllers[name] = ClusterController(name, provisioner, self._context)

    async def _account(self, uid: int) -> Account:
        """Return the account with a uid. If the user directory is down, take it from the clusters' records."""
        known = (each for cluster in self._records.values() for each, _ in cluster.accounts if each.uid == uid)
        if not (account := await look_up(uid) or next(known, None)):
            raise Refused(f"This machine has no account with uid {uid}, whose ssh reaches the hosts.")
        return account

    def _has_work(self, uid: int, pool: str) -> bool:
        person = self._directory.with_uid(uid)
        return bool(person and any(run.owner == person.id and run.grant.pool == pool for run in self._live))

    def _on_change(self, before: Run | None, run: Run) -> None:
        asked = run.state is State.STOPPING or (run.cancelled_by and before and before.unadmitted)
        if run.slurm_job and asked and (controller := self._controllers.get(run.grant.pool)):
            controller.cancel(run.slurm_job)
