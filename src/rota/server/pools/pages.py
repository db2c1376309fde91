"""The console's admin page for pools, nodes and computes."""

import time

from starlette.responses import Response

from rota.model.pools import DEFAULT_COMPUTES
from rota.server.features.manifests.formats.documents import write_documents
from rota.server.features.manifests.formats.files import Formats
from rota.server.features.manifests.model import Type
from rota.server.features.manifests.service import Resources
from rota.server.http.console.requests import PageRequest, Routes
from rota.server.pools.registry import Pools
from rota.server.pools.service import PoolAdmin
from rota.server.runs.pages import slots
from rota.server.runs.submit.fields import one_line

routes = Routes(admin=True)


@routes.get("/admin/pools")
async def pools(request: PageRequest) -> Response:
    core = request.core
    documents = map(core[Formats].as_document, core[Resources].get(request.principal, Type.COMPUTE, None))
    return request.page(
        "admin/pools.html",
        pools=list(core[Pools]),
        fixed=core[Pools].built_in,
        machines=slots.machines(core, time.time()),
        built_in=[each.name for each in DEFAULT_COMPUTES],
        computes=[(each, write_documents([each])) for each in documents],
    )


@routes.post("/admin/pools/add")
async def add_pool(request: PageRequest) -> Response:
    form = request.form
    state = await request.core[PoolAdmin].add(
        request.principal, form["name"], form["engine"], form.settings("settings")
    )
    return request.done(f"Pool {form['name']} is added. {state.engine.abilities.caution}".strip())


@routes.post("/admin/pools/change")
async def change_pool(request: PageRequest) -> Response:
    name = request.form["name"]
    await request.core[PoolAdmin].change(request.principal, name, request.form.settings("settings"))
    return request.done(f"Pool {name} is changed.")


@routes.post("/admin/pools/{name}/remove")
async def remove_pool(request: PageRequest) -> Response:
    await request.core[PoolAdmin].remove(request.principal, request.name)
    return request.done(f"Pool {request.name} is removed. Its history and logs stay.")


@routes.post("/admin/nodes/drain")
async def drain(request: PageRequest) -> Response:
    form = request.form
    await request.core[PoolAdmin].drain(
        request.principal, form["node"], form.read("reason", one_line) or "", form["pool"]
    )
    return request.done(f"Nothing new will start on {form['node']}. Running work goes on.")


@routes.post("/admin/nodes/resume")
async def resume(request: PageRequest) -> Response:
    await request.core[PoolAdmin].resume(request.principal, request.form["node"], request.form["pool"])
    return request.done(f"{request.form['node']} takes runs again.")


@routes.post("/admin/computes/{name}/delete")
async def delete_compute(request: PageRequest) -> Response:
    await request.core[Resources].delete(request.principal, [(Type.COMPUTE, request.name)])
    return request.done(f"Compute {request.name} is deleted.")
