"""Workspaces, volumes and buckets."""

from starlette.responses import Response

from rota.model.errors import BadInput
from rota.model.storage.buckets import Location, credentials_in
from rota.model.storage.volumes import volume_name, volume_size
from rota.server.core.permissions import require_admin
from rota.server.features.buckets.routes import NewBucket, add
from rota.server.features.buckets.service import Buckets
from rota.server.features.disk.pages import disk_use
from rota.server.features.volumes.routes import volume_view
from rota.server.features.volumes.service import Volumes
from rota.server.features.workspaces.service import Workspaces
from rota.server.http.console.forms import checked
from rota.server.http.console.requests import PageRequest, Routes
from rota.server.pools.registry import Pools

routes = Routes()

_LIFTED_BY = {"read_only": "writable", "copied": "mounted", "key_exposed": "key_guarded"}  # these checkboxes


@routes.get("/storage")
async def storage(visit: PageRequest) -> Response:
    core, principal = visit.core, visit.principal
    return visit.page(
        "storage.html",
        disk_use=await disk_use(visit),
        workspaces=core[Workspaces].listed(principal),
        volumes=[volume_view(visit, volume) for volume in core[Volumes].listed(principal)],
        buckets=core[Buckets].listed(principal),
        pools=[state.pool.name for state in core[Pools]],
    )


@routes.post("/volumes/create")
async def create_volume(visit: PageRequest) -> Response:
    form = visit.form
    name, size = volume_name(form["name"]), volume_size(form["size"])
    await visit.core[Volumes].create(visit.principal, name, size, form["pool"] or None, form["team"] or None)
    return visit.done(f"Volume {name} is made. Give a run `--volume {name}:/data`.")


@routes.post("/volumes/resize")
async def resize_volume(visit: PageRequest) -> Response:
    volume = await visit.core[Volumes].resize(visit.principal, visit.form["name"], volume_size(visit.form["size"]))
    return visit.done(f"Volume {volume.name} is resized.")


@routes.post("/volumes/{name}/remove")
async def remove_volume(visit: PageRequest) -> Response:
    await visit.core[Volumes].remove(visit.principal, visit.name, False)
    return visit.done(f"Volume {visit.name} is removed.")


@routes.post("/buckets/add")
async def add_bucket(visit: PageRequest) -> Response:
    """One with no credentials is public, and so is only read."""
    require_admin(visit.principal, "add buckets")
    form = visit.form
    provider, pasted = Location.parse(form["url"]).provider, form["credentials"]
    lifted: dict[str, object] = {name: False for name, box in _LIFTED_BY.items() if box in form}
    lifted |= {"teams": [], "users": []} if "everyone" in form else {}
    given: dict[str, object] = {name: True for name in _LIFTED_BY if name in form}
    given |= {name: names for name in ("teams", "users") if (names := form[name].replace(",", " ").split())}
    given |= {} if pasted else {"read_only": True}
    if given.keys() & lifted.keys():
        raise BadInput("The form both sets and lifts the same option. Choose one.")
    new = checked(
        NewBucket,
        **form.given("name", "url", "endpoint", "region"),
        **(lifted | given),
        credentials=credentials_in(provider, pasted, "What was pasted") if pasted else {},
        replace="replace" in form,
        check="untried" not in form,
    )
    await add(visit, new)
    return visit.done(f"Bucket {new.name} is added. Give a run `--bucket {new.name}:/data`.")


@routes.post("/buckets/{name}/remove")
async def remove_bucket(visit: PageRequest) -> Response:
    await visit.core[Buckets].remove(visit.principal, visit.name)
    return visit.done(f"Bucket {visit.name} is removed. What is in the store stays.")
