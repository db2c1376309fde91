"""The console's storage page: workspaces, volumes, buckets and disk use."""

from contextlib import suppress

from starlette.responses import Response

from rota.model.errors import BadInput, Unavailable
from rota.model.requests import RunRef
from rota.model.storage.buckets import Location, credentials_in
from rota.model.storage.volumes import volume_name, volume_size
from rota.model.words import counted, format_size
from rota.server.core.permissions import require_admin
from rota.server.features.buckets.routes import NewBucket, add
from rota.server.features.buckets.service import Buckets
from rota.server.features.disk.logs import LogRemoval
from rota.server.features.disk.routes import storage_view
from rota.server.features.disk.usage import StorageUsage
from rota.server.features.volumes.routes import volume_view
from rota.server.features.volumes.service import Volumes
from rota.server.features.workspaces.service import Workspaces
from rota.server.http.console.forms import checked
from rota.server.http.console.requests import PageRequest, Routes
from rota.server.pools.registry import Pools
from rota.wire.storage import StorageView

routes = Routes()

_SURVEY_TIMEOUT = 2


async def disk_use(request: PageRequest) -> list[StorageView]:
    """Return the rows of disk use that the caller may see. There are none until the first survey ends."""
    with suppress(Unavailable):
        return list(
            map(storage_view, await request.core[StorageUsage].shares(request.principal, timeout=_SURVEY_TIMEOUT))
        )
    return []


@routes.post("/logs/remove")
async def remove_log(request: PageRequest) -> Response:
    removed = await request.core[LogRemoval].of_run(request.principal, RunRef.parse(request.form["run"]))
    return request.done(f"Removed the logs of {counted(removed.runs, 'run')}, {format_size(removed.bytes)}.")


_LIFTED_BY = {"read_only": "writable", "copied": "mounted", "key_exposed": "key_guarded"}  # checkboxes that clear them


@routes.get("/storage")
async def storage(request: PageRequest) -> Response:
    core, principal = request.core, request.principal
    return request.page(
        "storage.html",
        disk_use=await disk_use(request),
        workspaces=core[Workspaces].listed(principal),
        volumes=[volume_view(request, volume) for volume in core[Volumes].listed(principal)],
        buckets=core[Buckets].listed(principal),
        pools=[state.pool.name for state in core[Pools]],
    )


@routes.post("/volumes/create")
async def create_volume(request: PageRequest) -> Response:
    form = request.form
    name, size = volume_name(form["name"]), volume_size(form["size"])
    await request.core[Volumes].create(request.principal, name, size, form["pool"] or None, form["team"] or None)
    return request.done(f"Volume {name} is made. Give a run `--volume {name}:/data`.")


@routes.post("/volumes/resize")
async def resize_volume(request: PageRequest) -> Response:
    volume = await request.core[Volumes].resize(
        request.principal, request.form["name"], volume_size(request.form["size"])
    )
    return request.done(f"Volume {volume.name} is resized.")


@routes.post("/volumes/{name}/remove")
async def remove_volume(request: PageRequest) -> Response:
    await request.core[Volumes].remove(request.principal, request.name, False)
    return request.done(f"Volume {request.name} is removed.")


@routes.post("/buckets/add")
async def add_bucket(request: PageRequest) -> Response:
    """Add a bucket. One with no credentials is public, and so is read-only."""
    require_admin(request.principal, "add buckets")
    form = request.form
    provider, pasted = Location.parse(form["url"]).provider, form["credentials"]
    lifted: dict[str, object] = {name: False for name, box in _LIFTED_BY.items() if box in form}
    if "everyone" in form:
        lifted |= {"teams": [], "users": []}
    given: dict[str, object] = {name: True for name in _LIFTED_BY if name in form}
    given |= {name: names for name in ("teams", "users") if (names := form[name].replace(",", " ").split())}
    if not pasted:
        given["read_only"] = True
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
    await add(request, new)
    return request.done(f"Bucket {new.name} is added. Give a run `--bucket {new.name}:/data`.")


@routes.post("/buckets/{name}/remove")
async def remove_bucket(request: PageRequest) -> Response:
    await request.core[Buckets].remove(request.principal, request.name)
    return request.done(f"Bucket {request.name} is removed. What is in the store stays.")
