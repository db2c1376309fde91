"""Routes that connect to a run by exec, port or SSH, and that manage SSH keys. Only a run's owner may connect."""

import asyncio
from functools import partial
from importlib import import_module
from typing import Annotated, Any

from fastapi import Query, Request
from pydantic import Field

from rota.server.attempts import exec_protocol
from rota.server.attempts.exec_endpoint import ExecEndpoints
from rota.server.features.reservations.service import Reservations
from rota.server.features.ssh_gateway.model import MAX_KEYS_TEXT, SshKey
from rota.server.features.ssh_gateway.service import Keys
from rota.server.features.ssh_gateway.streams import splice
from rota.server.http.context import Body, Call, OwnRunName
from rota.server.http.replies import Json, timestamp
from rota.server.http.routing import api_router
from rota.server.http.serving import Upgraded, require_upgrade
from rota.wire.access import GatewayView, KeyView, RunIdView

router = api_router("access")

_UPGRADES: dict[str, Any] = {"response_class": Upgraded, "status_code": 101}


class NewKeys(Body):
    keys: Annotated[str, Field(max_length=MAX_KEYS_TEXT, description="One a line, as in a .pub file.")]


@router.get("/runs/{name}/entrance", response_model=RunIdView)
async def find_entrance(call: Call, name: OwnRunName) -> Json:
    """Return the id of the run that has this name, or refuse with the reason why it takes no connection."""
    return Json(RunIdView(id=(await call.core[Reservations].connectable(call.principal, name)).id))


@router.get("/runs/{name}/exec", **_UPGRADES)
async def execute(call: Call, name: OwnRunName, request: Request) -> Upgraded:
    """Run a command in a run. After `Upgrade: rota`, both sides send lines of JSON: see docs/using/access.md."""
    run = await call.core[Reservations].connectable(call.principal, name)
    require_upgrade(request)
    return Upgraded(partial(exec_protocol.serve_exec, call.core[ExecEndpoints], run))


@router.get("/runs/{name}/port", **_UPGRADES)
async def connect(
    call: Call, name: OwnRunName, request: Request, number: Annotated[int, Query(ge=1, le=65535)]
) -> Upgraded:
    """Connect to a port that the run listens on. The request must have `Upgrade: rota`."""
    run = await call.core[Reservations].connectable(call.principal, name)
    require_upgrade(request)
    return Upgraded(partial(splice, await call.core[ExecEndpoints].connect(run, number)))


@router.get("/runs/{name}/ssh", **_UPGRADES)
async def ssh(call: Call, name: OwnRunName, request: Request) -> Upgraded:
    """Connect to an SSH server for the run, which accepts the caller's keys. The request must have `Upgrade: rota`."""
    run = await call.core[Reservations].connectable(call.principal, name)
    require_upgrade(request)
    await _load_gateway()
    from rota.server.features.ssh_gateway.connections import serve

    return Upgraded(partial(serve, call.core, call.principal, run))


@router.get("/gateway", response_model=GatewayView)
async def gateway(call: Call) -> Json:
    """Return the SSH host key of this server's runs."""
    await _load_gateway()
    from rota.server.features.ssh_gateway.connections import host_key

    return Json(GatewayView(host_key=host_key(call.core.home).export_public_key().decode().strip()))


@router.get("/keys", response_model=list[KeyView])
async def list_keys(call: Call, user: str | None = None) -> Json:
    """List the caller's SSH keys. An admin may name another user."""
    return Json([_key_view(key) for key in call.core[Keys].listed(call.principal, user)])


@router.post("/keys", status_code=201, response_model=list[KeyView])
async def add_keys(call: Call, wanted: NewKeys) -> Json:
    """Add SSH public keys. Adding a key again changes nothing."""
    return Json([_key_view(key) for key in await call.core[Keys].add(call.principal, wanted.keys)], 201)


@router.delete("/keys", status_code=204)
async def remove_key(call: Call, key: str, user: str | None = None) -> None:
    """Remove an SSH key by its fingerprint or its name."""
    await call.core[Keys].remove(call.principal, key, user)


async def _load_gateway() -> None:
    """Import the SSH server. It is large, so that waits for its first use, and slow, so it is done in a thread."""
    await asyncio.to_thread(import_module, "rota.server.features.ssh_gateway.connections")


def _key_view(key: SshKey) -> KeyView:
    added_at = timestamp(key.added_at)
    return {"fingerprint": key.fingerprint, "algorithm": key.algorithm, "name": key.label, "added_at": added_at}
