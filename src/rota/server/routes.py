"""Routes about the server itself."""

import os
import socket
from dataclasses import asdict

import rota
from rota.server.core.permissions import require_admin
from rota.server.doctor import all_checks
from rota.server.http.context import Call, Id, Name, PageSize
from rota.server.http.replies import Json, timestamp
from rota.server.http.routing import api_router
from rota.server.pools.enforcement import Enforcement
from rota.wire.server import AuditView, CheckView, ServerView

router = api_router("server")


@router.get("/server", response_model=ServerView)
async def status(call: Call) -> Json:
    """Return the server's status, and who it takes the caller to be."""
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
    await call.core[Enforcement].switch(call.principal, on, cgroup)


@router.get("/doctor", response_model=list[CheckView])
async def doctor(call: Call) -> Json:
    """Report which guarantees are in force, and how to get the rest."""
    checks = await all_checks(call.core, call.principal, call.server.config_changed())
    return Json([CheckView(name=each.name, status=each.status, detail=each.detail, mend=each.hint) for each in checks])


@router.get("/audit", response_model=list[AuditView])
async def audit(call: Call, before: Id = None, limit: PageSize = 100) -> Json:
    """List who changed what, newest first. For the next page, give the last id as `before`."""
    entries = await call.core.audit.entries(call.principal, before, limit)
    return Json([asdict(entry) | {"at": timestamp(entry.at)} for entry in entries])
