"""Routes for the Slurm clusters that Rota provisions.

A change is answered as soon as it has been validated. The cluster's `operation` then shows its progress.
"""

from typing import Annotated

from pydantic import Field

from rota.model.nodes import Node
from rota.server.features.slurm_provisioning.controller import ClusterController, Operation
from rota.server.features.slurm_provisioning.hosts.surveys import hardware
from rota.server.features.slurm_provisioning.model import Host, parse_cluster_spec
from rota.server.features.slurm_provisioning.service import OwnClusters
from rota.server.http.context import Body, Call, Context, Line, Name
from rota.server.http.replies import Json
from rota.server.http.routing import api_router
from rota.server.pools.registry import Pools
from rota.wire.pools import ClusterView, HostView, OperationView, Role

router = api_router("clusters")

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
    return Json([cluster_view(call, controller) for controller in call.core[OwnClusters].listed(call.principal)])


@router.post("/clusters", status_code=202, response_model=list[str])
async def create_cluster(call: Call, new: NewCluster) -> Json:
    """Start provisioning a cluster, and return the plan."""
    wanted = parse_cluster_spec(new.name, new.hosts, new.login, new.scheduler, new.compute, new.shared, new.settings)
    return Json((await call.core[OwnClusters].create(call.principal, wanted, new.dry_run)).lines, 202)


@router.post("/clusters/{name}/nodes", status_code=202, response_model=list[str])
async def add_nodes(call: Call, name: str, new: NewNodes) -> Json:
    """Start adding nodes to a cluster, and return the plan."""
    return Json((await call.core[OwnClusters].add_nodes(call.principal, name, new.hosts, new.dry_run)).lines, 202)


@router.delete("/clusters/{name}/nodes", status_code=204)
async def remove_node(call: Call, name: str, node: Name, force: bool = False) -> None:
    """Drain a node and remove it. With `force` its jobs are requeued, and it need not be reachable."""
    await call.core[OwnClusters].remove_node(call.principal, name, node, force)


@router.post("/clusters/{name}/restart", status_code=204)
async def restart_cluster(call: Call, name: str) -> None:
    await call.core[OwnClusters].restart(call.principal, name)


@router.delete("/clusters/{name}", status_code=204)
async def delete_cluster(call: Call, name: str, force: bool = False) -> None:
    """Start deleting a cluster, which stays listed until that is done. `force` skips unreachable hosts."""
    await call.core[OwnClusters].delete(call.principal, name, force)


def cluster_view(call: Context, controller: ClusterController) -> ClusterView:
    cluster, operation, pools = controller.cluster, controller.operation, call.core[Pools]
    pool = next((state for state in pools if state.pool.name == cluster.name), None)
    nodes = {node.name: node for node in pool.inventory.nodes} if pool else {}
    hosts = [_host_view(controller, host, nodes.get(host.name)) for host in cluster.hosts]
    error = controller.error or (pool.error if pool else None)
    if operation and not operation.done:
        state = "busy"
    elif not cluster.whole:
        state = "unfinished"
    else:
        state = "degraded" if error or any(host["state"] != "up" for host in hosts) else "up"
    return {
        "name": cluster.name,
        "state": state,
        "trouble": error,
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


def _host_view(controller: ClusterController, host: Host, node: Node | None) -> HostView:
    fault, closed = controller.provisioner.faults.get(host.target), node.trouble if node else None
    joined = controller.cluster.whole and host.installed and (host.topology or Role.COMPUTE not in host.roles)
    if fault:
        state = "error"
    elif closed:
        state = "closed"
    else:
        state = "up" if joined else "pending"
    return {
        "name": host.name,
        "target": host.target,
        "address": host.address,
        "roles": list(host.roles),
        "hardware": hardware(host),
        "state": state,
        "notes": [
            *filter(None, (fault, closed and f"{closed}.")),
            *controller.provisioner.remarks.get(host.target, ()),
        ],
    }
