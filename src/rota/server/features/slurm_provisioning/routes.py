"""Routes for the clusters that Rota makes. A change is answered once it is checked, and `operation` follows it."""

from typing import Annotated

from fastapi import APIRouter
from pydantic import Field

from rota.model.nodes import Node
from rota.server.features.slurm_provisioning.controller import ClusterController, Operation
from rota.server.features.slurm_provisioning.hosts.surveys import hardware
from rota.server.features.slurm_provisioning.model import Host, Role, wish_for
from rota.server.features.slurm_provisioning.service import OwnClusters
from rota.server.http.context import Body, Call, Context, Json, Line, Name
from rota.server.http.routing import LazyRoute
from rota.server.pools.registry import Pools
from rota.wire.pools import ClusterView, HostView, OperationView
from rota.wire.pools import Role as WireRole

router = APIRouter(tags=["clusters"], route_class=LazyRoute)

Hosts = Annotated[str, Field(max_length=20_000, description="As ssh takes them, with commas between.")]


class NewNodes(Body):
    hosts: Hosts
    dry_run: bool = False


class NewCluster(NewNodes):
    name: Name
    login: Hosts = ""
    scheduler: Hosts = ""
    compute: Hosts = ""
    shared: Line = Field("", description="A folder that the hosts share. Without one, NFS is set up.")
    settings: dict[Line, str] = Field({}, max_length=100, description="For slurm.conf.")


@router.get("/clusters", response_model=list[ClusterView])
async def clusters(call: Call) -> Json:
    return Json([cluster_view(call, keeper) for keeper in call.core[OwnClusters].listed(call.principal)])


@router.post("/clusters", status_code=202, response_model=list[str])
async def create_cluster(call: Call, new: NewCluster) -> Json:
    """Gives the plan."""
    wish = wish_for(new.name, new.hosts, new.login, new.scheduler, new.compute, new.shared, new.settings)
    return Json((await call.core[OwnClusters].create(call.principal, wish, new.dry_run)).lines, 202)


@router.post("/clusters/{name}/nodes", status_code=202, response_model=list[str])
async def add_nodes(call: Call, name: str, new: NewNodes) -> Json:
    """Gives the plan."""
    return Json((await call.core[OwnClusters].add_nodes(call.principal, name, new.hosts, new.dry_run)).lines, 202)


@router.delete("/clusters/{name}/nodes", status_code=204)
async def remove_node(call: Call, name: str, node: Name, force: bool = False) -> None:
    """It is drained first. With `force` its jobs are requeued, and it need not answer."""
    await call.core[OwnClusters].remove_node(call.principal, name, node, force)


@router.post("/clusters/{name}/restart", status_code=204)
async def restart_cluster(call: Call, name: str) -> None:
    await call.core[OwnClusters].restart(call.principal, name)


@router.delete("/clusters/{name}", status_code=204)
async def delete_cluster(call: Call, name: str, force: bool = False) -> None:
    """It leaves the list when that is done. With `force`, a host that does not answer is left as it is."""
    await call.core[OwnClusters].delete(call.principal, name, force)


def cluster_view(call: Context, keeper: ClusterController) -> ClusterView:
    cluster, operation, pools = keeper.cluster, keeper.operation, call.core[Pools]
    site = next((state for state in pools if state.pool.name == cluster.name), None)
    nodes = {node.name: node for node in site.inventory.nodes} if site else {}
    hosts = [_host_view(keeper, host, nodes.get(host.name)) for host in cluster.hosts]
    trouble = keeper.trouble or (site.trouble if site else None)
    if operation and not operation.done:
        state = "busy"
    elif not cluster.whole:
        state = "unfinished"
    else:
        state = "degraded" if trouble or any(host["state"] != "up" for host in hosts) else "up"
    return {
        "name": cluster.name,
        "state": state,
        "trouble": trouble,
        "slurm_version": cluster.slurm_version,
        "shared": cluster.shared,
        "hosts": hosts,
        "operation": _operation_view(operation) if operation else None,
    }


def _operation_view(operation: Operation) -> OperationView:
    return {
        "title": operation.title,
        "lines": list(operation.lines),
        "done": operation.done,
        "error": operation.error,
        "draining": operation.draining,
    }


def _host_view(keeper: ClusterController, host: Host, node: Node | None) -> HostView:
    fault, closed = keeper.works.faults.get(host.target), node.trouble if node else None
    joined = keeper.cluster.whole and host.installed and (host.topology or Role.COMPUTE not in host.roles)
    return {
        "name": host.name,
        "target": host.target,
        "address": host.address,
        "roles": list(map(WireRole, host.roles)),
        "hardware": hardware(host),
        "state": "error" if fault else "closed" if closed else "up" if joined else "pending",
        "notes": [*filter(None, (fault, closed and f"{closed}.")), *keeper.works.remarks.get(host.target, ())],
    }
