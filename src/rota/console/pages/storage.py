"""Workspaces, volumes and buckets."""

from starlette.responses import Response

from rota.api.volumes import volume_view
from rota.console.visits import Routes, Visit
from rota.model.volumes import volume_name, volume_size

routes = Routes()


@routes.get("/storage")
async def storage(visit: Visit) -> Response:
    control, principal = visit.control, visit.principal
    return visit.page(
        "storage.html",
        workspaces=control.workspaces.listed(principal),
        volumes=[volume_view(visit, volume) for volume in control.volumes.listed(principal)],
        buckets=control.buckets.listed(principal),
        pools=[state.pool.name for state in control.pools],
    )


@routes.post("/volumes/create")
async def create_volume(visit: Visit) -> Response:
    form = visit.form
    name, size = volume_name(form["name"]), volume_size(form["size"])
    await visit.control.volumes.create(visit.principal, name, size, form["pool"] or None, form["team"] or None)
    return visit.done(f"Volume {name} is made. Give a run `--volume {name}:/data`.")


@routes.post("/volumes/resize")
async def resize_volume(visit: Visit) -> Response:
    volume = await visit.control.volumes.resize(visit.principal, visit.form["name"], volume_size(visit.form["size"]))
    return visit.done(f"Volume {volume.name} is resized.")


@routes.post("/volumes/{name}/remove")
async def remove_volume(visit: Visit) -> Response:
    await visit.control.volumes.remove(visit.principal, visit.name, False)
    return visit.done(f"Volume {visit.name} is removed.")


@routes.post("/buckets/{name}/remove")
async def remove_bucket(visit: Visit) -> Response:
    await visit.control.buckets.remove(visit.principal, visit.name)
    return visit.done(f"Bucket {visit.name} is removed. What is in the store stays.")
