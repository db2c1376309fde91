"""Workspaces, volumes and buckets."""

from starlette.responses import Response

from rota.api.buckets import NewBucket
from rota.api.volumes import volume_view
from rota.console.fields import checked
from rota.console.visits import Routes, Visit
from rota.control.permissions import require_admin
from rota.model.buckets import Location
from rota.model.credentials import credentials_in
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


@routes.post("/buckets/add")
async def add_bucket(visit: Visit) -> Response:
    """One with no credentials is public, and so is only read."""
    require_admin(visit.principal, "add buckets")
    form = visit.form
    provider, pasted = Location.parse(form["url"]).provider, form["credentials"]
    new = checked(
        NewBucket,
        **form.given("name", "url", "endpoint", "region"),
        **{name: form[name].replace(",", " ").split() for name in ("teams", "users")},
        credentials=credentials_in(provider, pasted, "What was pasted") if pasted else {},
        read_only="read_only" in form or not pasted,
        copied="copied" in form,
        key_exposed="key_exposed" in form,
    )
    ways = {"anew": "replace" in form, "check": "untried" not in form}
    await visit.control.buckets.add(visit.principal, new.read(), new.credentials, **ways)
    return visit.done(f"Bucket {new.name} is added. Give a run `--bucket {new.name}:/data`.")


@routes.post("/buckets/{name}/remove")
async def remove_bucket(visit: Visit) -> Response:
    await visit.control.buckets.remove(visit.principal, visit.name)
    return visit.done(f"Bucket {visit.name} is removed. What is in the store stays.")
