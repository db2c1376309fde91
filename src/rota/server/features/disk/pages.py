"""The console's storage page: workspaces, volumes, buckets and disk use."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from starlette.responses import Response

from rota.model.errors import Unavailable
from rota.model.requests import RunRef
from rota.model.storage.buckets import Bucket, credentials_in
from rota.model.storage.volumes import Volume, volume_name, volume_size
from rota.model.words import counted, format_size
from rota.server.core.permissions import passes, require_admin
from rota.server.features.buckets.routes import NewBucket
from rota.server.features.buckets.service import Buckets
from rota.server.features.disk.logs import LogRemoval
from rota.server.features.disk.routes import storage_view
from rota.server.features.disk.usage import StorageUsage
from rota.server.features.volumes.routes import volume_view
from rota.server.features.volumes.service import Volumes
from rota.server.features.workspaces.service import Workspaces
from rota.server.http.console.forms import Fields, checked
from rota.server.http.console.rendering import is_refresh
from rota.server.http.console.requests import PageRequest, Routes
from rota.server.people.lost_access import LostAccess
from rota.server.pools.registry import Pools
from rota.wire.storage import StorageView

routes = Routes()

_SURVEY_TIMEOUT = 2.0
_SURVEY_TIMEOUT_AT_VISIT = 0.12  # a slower survey reaches the page when that refreshes itself
_SURVEY_EVERY = 10  # seconds, while the page is open
_BUCKET_TICKS = ("read_only", "copied", "key_exposed")
_BUCKET_FIELDS = ("url", "endpoint", "region", "teams", "users", *_BUCKET_TICKS)


async def disk_use(request: PageRequest) -> list[StorageView]:
    """Return the rows of disk use that the caller may see. There are none until the first survey ends."""
    with suppress(Unavailable):
        if is_refresh(request.http):
            timeout, max_age = _SURVEY_TIMEOUT, _SURVEY_EVERY
        else:
            timeout, max_age = _SURVEY_TIMEOUT_AT_VISIT, 0
        rows = await request.core[StorageUsage].shares(request.principal, None, timeout, max_age)
        return list(map(storage_view, rows))
    return []


@routes.post("/logs/remove")
async def remove_log(request: PageRequest) -> Response:
    removed = await request.core[LogRemoval].of_run(request.principal, RunRef.parse(request.form["run"]))
    return request.done(f"Removed the logs of {counted(removed.runs, 'run')}, {format_size(removed.bytes)}.")


@routes.get("/storage")
async def storage(request: PageRequest) -> Response:
    core, principal = request.core, request.principal
    volumes, buckets = core[Volumes], core[Buckets]
    return request.page(
        "storage.html",
        disk_use=await disk_use(request),
        workspaces=core[Workspaces].listed(principal),
        teams_by_workspace=core[Workspaces].reached_by(principal.person),
        volumes=[volume_view(request, volume) for volume in volumes.listed(principal)],
        buckets=[(bucket, _bucket_fields(bucket)) for bucket in buckets.listed(principal)],
        pools=[state.pool.name for state in core[Pools] if state.pool.open_to_member_of(principal.person.teams)],
        may_resize=lambda name: passes(volumes.resizable, principal, name),
        may_remove_volume=lambda name: passes(volumes.removable, principal, name),
        may_browse=lambda name: passes(buckets.usable, principal.person, name),
        may_remove_bucket=lambda name: passes(buckets.require_removable, principal, name),
        is_live=core.live.get,
    )


@routes.post("/volumes/create")
async def create_volume(request: PageRequest) -> Response:
    form = request.form
    name, size = volume_name(form["name"]), volume_size(form["size"])
    volume = await request.core[Volumes].create(
        request.principal, name, size, form["pool"] or None, form["team"] or None
    )
    return _report(request, volume, f"is made. Give a run `--volume {name}:/data`.")


@routes.post("/volumes/resize")
async def resize_volume(request: PageRequest) -> Response:
    volume = await request.core[Volumes].resize(
        request.principal, request.form["name"], volume_size(request.form["size"])
    )
    return _report(request, volume, "is resized.")


def _report(request: PageRequest, volume: Volume, outcome: str) -> Response:
    view = volume_view(request, volume)
    cost = f" It costs {view['monthly_cost']:g} credits a month." if view["monthly_cost"] else ""
    return request.done(f"Volume {volume.name} {outcome}{cost}", warnings=[view["note"]])


@routes.post("/volumes/{name}/remove")
async def remove_volume(request: PageRequest) -> Response:
    await request.core[Volumes].remove(request.principal, request.name, confirmed=request.confirmed)
    return request.done(f"Volume {request.name} is removed.")


@routes.post("/buckets/add")
async def add_bucket(request: PageRequest) -> Response:
    """Add a bucket. One with no credentials is public, and so is read-only."""
    require_admin(request.principal, "add buckets")
    form = request.form
    bucket, credentials = _read_bucket(form, {name: form[name] for name in _BUCKET_FIELDS})
    bucket = replace(bucket, read_only=bucket.read_only or not credentials)
    await request.core[Buckets].add(request.principal, bucket, credentials, anew=False, check=not form["untried"])
    return request.done(f"Bucket {bucket.name} is added. Give a run `--bucket {bucket.name}:/data`.")


@routes.post("/buckets/change")
async def change_bucket(request: PageRequest) -> Response:
    require_admin(request.principal, "change buckets")
    form, old = request.form, request.core[Buckets][request.form["name"]]
    bucket, credentials = _read_bucket(form, _bucket_fields(old) | form.changes(_bucket_fields(old)))
    kills = request.core[LostAccess].warning_for_bucket(old, bucket)
    if (old.teams or old.users) and not (bucket.teams or bucket.users):
        request.confirm(f"With no teams or people, bucket {old.name} is open to everyone. {kills}".strip(), "Open it")
    elif kills:
        request.confirm(kills, "Save and kill")
    check = bool(credentials or bucket.location != old.location) and not form["untried"]
    await request.core[Buckets].change(request.principal, bucket, credentials, check)
    return request.done(f"Bucket {old.name} is changed.")


def _bucket_fields(bucket: Bucket) -> dict[str, str]:
    """Return what a bucket's form shows for it."""
    where = {"url": bucket.location.url, "endpoint": bucket.location.endpoint, "region": bucket.location.region}
    who = {"teams": ", ".join(bucket.teams), "users": ", ".join(bucket.users)}
    ticks = {name: "on" if getattr(bucket, name) else "" for name in _BUCKET_TICKS}
    return {name: text or "" for name, text in where.items()} | who | ticks


def _read_bucket(form: Fields, fields: Mapping[str, str]) -> tuple[Bucket, dict[str, str]]:
    """Return the bucket that the fields describe, and the credentials that were pasted into the form."""
    bucket = checked(
        NewBucket,
        **form.given("name"),
        **{name: fields[name] for name in ("url", "endpoint", "region")},
        **{name: fields[name].replace(",", " ").split() for name in ("teams", "users")},
        **{name: bool(fields[name]) for name in _BUCKET_TICKS},
    ).read()
    pasted = form["credentials"]
    return bucket, credentials_in(bucket.location.provider, pasted, "What was pasted") if pasted else {}


@routes.post("/buckets/{name}/remove")
async def remove_bucket(request: PageRequest) -> Response:
    await request.core[Buckets].remove(request.principal, request.name, request.confirmed)
    return request.done(f"Bucket {request.name} is removed. What is in the store stays.")
