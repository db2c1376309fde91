"""The clusters that Rota made."""

from starlette.responses import Response

from rota.server.features.slurm_provisioning.model import Wish, wish_for
from rota.server.features.slurm_provisioning.routes import cluster_view
from rota.server.features.slurm_provisioning.service import OwnClusters
from rota.server.http.console.forms import Fields
from rota.server.http.console.requests import PageRequest, Routes

routes = Routes(admin=True)


@routes.get("/admin/clusters")
async def clusters(visit: PageRequest) -> Response:
    keepers = visit.core[OwnClusters].listed(visit.principal)
    return visit.page("admin/clusters.html", clusters=[cluster_view(visit, keeper) for keeper in keepers])


@routes.post("/admin/clusters/create")
async def create(visit: PageRequest) -> Response:
    await visit.core[OwnClusters].create(visit.principal, _wish(visit.form), dry_run=False)
    return visit.done("The hosts are being set up.")


@routes.post("/admin/clusters/create/plan")
async def plan_cluster(visit: PageRequest) -> Response:
    plan = await visit.core[OwnClusters].create(visit.principal, _wish(visit.form), dry_run=True)
    return visit.page("admin/cluster_plan.html", plan=plan)


@routes.post("/admin/clusters/add-node")
async def add_node(visit: PageRequest) -> Response:
    await visit.core[OwnClusters].add_nodes(visit.principal, visit.form["name"], visit.form["hosts"], dry_run=False)
    return visit.done("The hosts are being set up.")


@routes.post("/admin/clusters/add-node/plan")
async def plan_node(visit: PageRequest) -> Response:
    form = visit.form
    plan = await visit.core[OwnClusters].add_nodes(visit.principal, form["name"], form["hosts"], dry_run=True)
    return visit.page("admin/cluster_plan.html", plan=plan)


@routes.post("/admin/clusters/remove-node")
async def remove_node(visit: PageRequest) -> Response:
    form = visit.form
    await visit.core[OwnClusters].remove_node(visit.principal, form["name"], form["node"], "force" in form)
    return visit.done(f"{form['node']} is being drained and removed.")


@routes.post("/admin/clusters/restart")
async def restart(visit: PageRequest) -> Response:
    await visit.core[OwnClusters].restart(visit.principal, visit.form["name"])
    return visit.done("Slurm is being restarted. Jobs go on.")


@routes.post("/admin/clusters/delete")
async def delete(visit: PageRequest) -> Response:
    await visit.core[OwnClusters].delete(visit.principal, visit.form["name"], "force" in visit.form)
    return visit.done(f"Cluster {visit.form['name']} is being deleted. Home folders and Rota's history stay.")


def _wish(form: Fields) -> Wish:
    roles = form["login"], form["scheduler"], form["compute"]
    return wish_for(form["name"], form["hosts"], *roles, form["shared"], form.settings("settings"))
