"""The console's admin page for pools, nodes and computes."""

import time
from functools import partial

from starlette.responses import Response

from rota.model.pools import DEFAULT_POOL, Pool, default_setting
from rota.server.core.permissions import passes
from rota.server.features.manifests.formats.files import Formats
from rota.server.features.manifests.model import Type
from rota.server.features.manifests.service import Resources
from rota.server.http.console.forms import Fields, write_settings
from rota.server.http.console.requests import PageRequest, Routes
from rota.server.pools.computes import Computes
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
        pools={state.pool.name: state for state in core[Pools]},
        settings={state.pool.name: _settings(state.pool) for state in core[Pools]},
        write_settings=write_settings,
        can_remove=lambda name: passes(core[PoolAdmin].require_unused, name),
        machines=slots.machines(core, time.time()),
        can_delete=lambda name: passes(core[Computes].require_unused, name),
        computes=list(documents),
    )


@routes.post("/admin/pools/add")
async def add_pool(request: PageRequest) -> Response:
    form = request.form
    added = await request.core[PoolAdmin].add(
        request.principal, form["name"], form["engine"], form.settings("settings")
    )
    result = f"is added, but {added.state.error}" if added.state.error else "is ready."
    return request.done(f"Pool {form['name']} {result}", warnings=added.warnings)


@routes.post("/admin/pools/change")
async def change_pool(request: PageRequest) -> Response:
    form, pool = request.form, request.core[Pools][request.form["name"]].pool
    if not (changed := _changes(form, pool)):
        return request.unchanged()
    typed = {key: text or default_setting(key) for key, text in changed.items()}
    result = await request.core[PoolAdmin].change(request.principal, pool.name, typed, partial(_changes, form))
    return request.done(f"Pool {pool.name} is changed.", warnings=result.warnings)


def _changes(form: Fields, pool: Pool) -> dict[str, str]:
    lines, long = _settings(pool)
    return form.changed_settings("settings", lines) | form.changes(long)


def _settings(pool: Pool) -> tuple[dict[str, str], dict[str, str]]:
    """Return a pool's settings that take a line each, and those that may take several and so have their own fields."""
    settings = pool.settings_with_defaults()
    long = {key: text for key, text in settings.items() if "\n" in text}
    if pool.engine != DEFAULT_POOL:
        long["setup"] = pool.setup or ""
    return {key: text for key, text in settings.items() if key not in long}, long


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
    warnings = await request.core[PoolAdmin].resume(request.principal, request.form["node"], request.form["pool"])
    return request.done(f"{request.form['node']} is no longer drained.", warnings=warnings)


@routes.post("/admin/computes/{name}/delete")
async def delete_compute(request: PageRequest) -> Response:
    await request.core[Resources].delete(request.principal, [(Type.COMPUTE, request.name)])
    return request.done(f"Compute {request.name} is deleted.")
