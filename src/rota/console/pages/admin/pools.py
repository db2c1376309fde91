"""Pools, nodes and computes."""

import time

from starlette.responses import Response

from rota.console import board
from rota.console.visits import Routes, Visit
from rota.formats.fields import one_line
from rota.formats.manifests.documents import write_documents
from rota.formats.manifests.files import as_document
from rota.model.computes import DEFAULT_COMPUTES
from rota.model.manifests import Type

routes = Routes(admin=True)


@routes.get("/admin/pools")
async def pools(visit: Visit) -> Response:
    control = visit.control
    documents = map(as_document, control.resources.get(visit.principal, Type.COMPUTE, None))
    return visit.page(
        "admin/pools.html",
        pools=list(control.pools),
        fixed=control.pools.built_in,
        machines=board.machines(control, time.time()),
        built_in=[each.name for each in DEFAULT_COMPUTES],
        computes=[(each, write_documents([each])) for each in documents],
    )


@routes.post("/admin/pools/add")
async def add_pool(visit: Visit) -> Response:
    form = visit.form
    state = await visit.control.sites.add(visit.principal, form["name"], form["engine"], form.settings("settings"))
    return visit.done(f"Pool {form['name']} is added. {state.engine.abilities.caution}".strip())


@routes.post("/admin/pools/change")
async def change_pool(visit: Visit) -> Response:
    name = visit.form["name"]
    await visit.control.sites.change(visit.principal, name, visit.form.settings("settings"))
    return visit.done(f"Pool {name} is changed.")


@routes.post("/admin/pools/{name}/remove")
async def remove_pool(visit: Visit) -> Response:
    await visit.control.sites.remove(visit.principal, visit.name)
    return visit.done(f"Pool {visit.name} is removed. Its history and logs stay.")


@routes.post("/admin/nodes/drain")
async def drain(visit: Visit) -> Response:
    form = visit.form
    await visit.control.sites.drain(visit.principal, form["node"], form.read("reason", one_line) or "", form["pool"])
    return visit.done(f"Nothing new will start on {form['node']}. Running work goes on.")


@routes.post("/admin/nodes/resume")
async def resume(visit: Visit) -> Response:
    await visit.control.sites.resume(visit.principal, visit.form["node"], visit.form["pool"])
    return visit.done(f"{visit.form['node']} takes runs again.")


@routes.post("/admin/computes/{name}/delete")
async def delete_compute(visit: Visit) -> Response:
    await visit.control.resources.delete(visit.principal, [(Type.COMPUTE, visit.name)])
    return visit.done(f"Compute {visit.name} is deleted.")
