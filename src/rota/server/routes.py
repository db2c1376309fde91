"""Routes about the server itself."""

import os
import socket
from dataclasses import asdict

from fastapi import APIRouter
from typing_extensions import TypedDict

import rota
from rota.model.checks import Check
from rota.server.core.permissions import require_admin
from rota.server.doctor import config_check, examine, unrecorded_checks
from rota.server.http.context import Call, Id, Json, Name, PageSize
from rota.server.http.routing import LazyRoute
from rota.server.runs.views import timestamp

router = APIRouter(tags=["server"], route_class=LazyRoute)


class ServerView(TypedDict):
    host: str
    pid: int
    url: str
    home: str
    version: str
    shared: bool
    user: str
    admin: bool
    live_runs: int
    config_changed: bool  # since the server read it


class AuditView(TypedDict):
    id: int
    at: str
    actor: str
    action: str
    target: str
    detail: str


@router.get("/server", response_model=ServerView)
async def status(call: Call) -> Json:
    """The server, and who it takes the caller for."""
    view = ServerView(
        host=socket.gethostname(),
        pid=os.getpid(),
        url=call.server.url,
        home=str(call.core.home),
        version=rota.__version__,
        shared=call.server.shared,
        user=call.principal.person.name,
        admin=call.principal.admin,
        live_runs=len(call.core.live),
        config_changed=call.server.config_changed(),
    )
    return Json(view)


@router.post("/server/stop", status_code=204)
async def stop(call: Call) -> None:
    """Stop the server. Running work goes on."""
    require_admin(call.principal, "stop the server")
    call.core.audit.note(call.principal, "server stop", call.core.home)  # saved as it stops, if it can be
    call.server.stop()


@router.post("/server/enforce", status_code=204)
async def enforce(call: Call, on: bool, cgroup: Name | None = None) -> None:
    """Close this machine's GPUs to plain logins, or open them. `cgroup` holds the logins: by default, user.slice."""
    await call.core.enforcement.switch(call.principal, on, cgroup)


@router.get("/doctor", response_model=list[Check])
async def doctor(call: Call) -> Json:
    """Which guarantees are in force, and how to get the rest."""
    core = call.core
    core.damage.set_aside()
    config = config_check(core.home, call.server.config_changed())
    return Json(
        [
            config,
            *await examine(core.home, core.store, core.pools),
            *core.faults.checks(),
            *core.damage.checks(),
            *await core.storage.checks(call.principal),
            *await core.buckets.checks(),
            *core.volumes.checks(call.principal),
            *await unrecorded_checks(core.home, core.store, core.volumes.attachments, core.pools),
            *core.workspaces.checks(core.pools),
            *core.services.checks(call.principal),
            *core.notifications.checks(call.principal),
            *await core.account_watch.checks(),
            *core.user_files.checks(),
            *core.identities.checks(),
            *await core.enforcement.checks(),
        ]
    )


@router.get("/audit", response_model=list[AuditView])
async def audit(call: Call, before: Id = None, limit: PageSize = 100) -> Json:
    """Who changed what, newest first. For the next page, give the last id as `before`."""
    entries = await call.core.audit.entries(call.principal, before, limit)
    return Json([asdict(entry) | {"at": timestamp(entry.at)} for entry in entries])
