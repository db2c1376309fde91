"""The clusters that Rota made."""

from starlette.responses import Response

from rota.api.clusters import cluster_view
from rota.console.fields import Fields
from rota.console.visits import Routes, Visit
from rota.model.own_clusters import Wish, wish_for

routes = Routes(admin=True)


@routes.get("/admin/clusters")
async def clusters(visit: Visit) -> Response:
    keepers = visit.control.own_clusters.listed(visit.principal)
    return visit.page("admin/clusters.html", clusters=[cluster_view(visit, keeper) for keeper in keepers])


@routes.post("/admin/clusters/create")
async def create(visit: Visit) -> Response:
    await visit.control.own_clusters.create(visit.principal, _wish(visit.form), rehearse=False)
    return visit.done("The hosts are being set up.")


@routes.post("/admin/clusters/create/plan")
async def plan_cluster(visit: Visit) -> Response:
    plan = await visit.control.own_clusters.create(visit.principal, _wish(visit.form), rehearse=True)
    return visit.page("admin/cluster_plan.html", plan=plan)


@routes.post("/admin/clusters/add-node")
async def add_node(visit: Visit) -> Response:
    await visit.control.own_clusters.add_nodes(visit.principal, visit.form["name"], visit.form["hosts"], rehearse=False)
    return visit.done("The hosts are being set up.")


@routes.post("/admin/clusters/add-node/plan")
async def plan_node(visit: Visit) -> Response:
    form = visit.form
    plan = await visit.control.own_clusters.add_nodes(visit.principal, form["name"], form["hosts"], rehearse=True)
    return visit.page("admin/cluster_plan.html", plan=plan)


@routes.post("/admin/clusters/remove-node")
async def remove_node(visit: Visit) -> Response:
    form = visit.form
    await visit.control.own_clusters.remove_node(visit.principal, form["name"], form["node"], "force" in form)
    return visit.done(f"{form['node']} is being drained and removed.")


@routes.post("/admin/clusters/restart")
async def restart(visit: Visit) -> Response:
    await visit.control.own_clusters.restart(visit.principal, visit.form["name"])
    return visit.done("Slurm is being restarted. Jobs go on.")


@routes.post("/admin/clusters/delete")
async def delete(visit: Visit) -> Response:
    await visit.control.own_clusters.delete(visit.principal, visit.form["name"], "force" in visit.form)
    return visit.done(f"Cluster {visit.form['name']} is being deleted. Home folders and Rota's history stay.")


def _wish(form: Fields) -> Wish:
    roles = form["login"], form["scheduler"], form["compute"]
    return wish_for(form["name"], form["hosts"], *roles, form["shared"], form.settings("settings"))
