"""Pools, nodes and computes."""

import time

from starlette.responses import Response

from rota.model.computes import DEFAULT_COMPUTES
from rota.server.features.manifests.formats.documents import write_documents
from rota.server.features.manifests.formats.files import as_document
from rota.server.features.manifests.model import Type
from rota.server.features.manifests.service import Resources
from rota.server.http.console.requests import PageRequest, Routes
from rota.server.pools.registry import Pools
from rota.server.pools.service import PoolAdmin
from rota.server.runs.pages import board
from rota.server.runs.submit.fields import one_line

routes = Routes(admin=True)


@routes.get("/admin/pools")
async def pools(visit: PageRequest) -> Response:
    core = visit.core
    documents = map(as_document, core[Resources].get(visit.principal, Type.COMPUTE, None))
    return visit.page(
        "admin/pools.html",
        pools=list(core[Pools]),
        fixed=core[Pools].built_in,
        machines=board.machines(core, time.time()),
        built_in=[each.name for each in DEFAULT_COMPUTES],
        computes=[(each, write_documents([each])) for each in documents],
    )


@routes.post("/admin/pools/add")
async def add_pool(visit: PageRequest) -> Response:
    form = visit.form
    state = await visit.core[PoolAdmin].add(visit.principal, form["name"], form["engine"], form.settings("settings"))
    return visit.done(f"Pool {form['name']} is added. {state.engine.abilities.caution}".strip())


@routes.post("/admin/pools/change")
async def change_pool(visit: PageRequest) -> Response:
    name = visit.form["name"]
    await visit.core[PoolAdmin].change(visit.principal, name, visit.form.settings("settings"))
    return visit.done(f"Pool {name} is changed.")


@routes.post("/admin/pools/{name}/remove")
async def remove_pool(visit: PageRequest) -> Response:
    await visit.core[PoolAdmin].remove(visit.principal, visit.name)
    return visit.done(f"Pool {visit.name} is removed. Its history and logs stay.")


@routes.post("/admin/nodes/drain")
async def drain(visit: PageRequest) -> Response:
    form = visit.form
    await visit.core[PoolAdmin].drain(visit.principal, form["node"], form.read("reason", one_line) or "", form["pool"])
    return visit.done(f"Nothing new will start on {form['node']}. Running work goes on.")


@routes.post("/admin/nodes/resume")
async def resume(visit: PageRequest) -> Response:
    await visit.core[PoolAdmin].resume(visit.principal, visit.form["node"], visit.form["pool"])
    return visit.done(f"{visit.form['node']} takes runs again.")


@routes.post("/admin/computes/{name}/delete")
async def delete_compute(visit: PageRequest) -> Response:
    await visit.core[Resources].delete(visit.principal, [(Type.COMPUTE, visit.name)])
    return visit.done(f"Compute {visit.name} is deleted.")
