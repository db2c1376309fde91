"""The console's page of the clusters that Rota installed."""

from starlette.responses import Response

from rota.server.features.slurm_provisioning.model import ClusterSpec, parse_cluster_spec
from rota.server.features.slurm_provisioning.routes import cluster_view
from rota.server.features.slurm_provisioning.service import OwnClusters
from rota.server.http.console.forms import Fields
from rota.server.http.console.requests import PageRequest, Routes

routes = Routes(admin=True)


@routes.get("/admin/clusters")
async def clusters(request: PageRequest) -> Response:
    controllers = request.core[OwnClusters].listed(request.principal)
    return request.page(
        "admin/clusters.html", clusters=[cluster_view(request, controller) for controller in controllers]
    )


@routes.post("/admin/clusters/create")
async def create(request: PageRequest) -> Response:
    await request.core[OwnClusters].create(request.principal, _cluster_spec(request.form), dry_run=False)
    return request.done("The hosts are being set up.")


@routes.post("/admin/clusters/create/plan")
async def plan_cluster(request: PageRequest) -> Response:
    plan = await request.core[OwnClusters].create(request.principal, _cluster_spec(request.form), dry_run=True)
    return request.page("admin/cluster_plan.html", plan=plan)


@routes.post("/admin/clusters/add-node")
async def add_node(request: PageRequest) -> Response:
    await request.core[OwnClusters].add_nodes(
        request.principal, request.form["name"], request.form["hosts"], dry_run=False
    )
    return request.done("The hosts are being set up.")


@routes.post("/admin/clusters/add-node/plan")
async def plan_node(request: PageRequest) -> Response:
    form = request.form
    plan = await request.core[OwnClusters].add_nodes(request.principal, form["name"], form["hosts"], dry_run=True)
    return request.page("admin/cluster_plan.html", plan=plan)


@routes.post("/admin/clusters/remove-node")
async def remove_node(request: PageRequest) -> Response:
    form = request.form
    await request.core[OwnClusters].remove_node(request.principal, form["name"], form["node"], "force" in form)
    return request.done(f"{form['node']} is being drained and removed.")


@routes.post("/admin/clusters/restart")
async def restart(request: PageRequest) -> Response:
    await request.core[OwnClusters].restart(request.principal, request.form["name"])
    return request.done("Slurm is being restarted. Jobs go on.")


@routes.post("/admin/clusters/delete")
async def delete(request: PageRequest) -> Response:
    await request.core[OwnClusters].delete(request.principal, request.form["name"], "force" in request.form)
    return request.done(f"Cluster {request.form['name']} is being deleted. Home folders and Rota's history stay.")


def _cluster_spec(form: Fields) -> ClusterSpec:
    roles = form["login"], form["scheduler"], form["compute"]
    return parse_cluster_spec(form["name"], form["hosts"], *roles, form["shared"], form.settings("settings"))
