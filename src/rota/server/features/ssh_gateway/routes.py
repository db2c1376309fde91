"""Routes that lead into a run, and the keys for them. Only its owner enters a run."""

import asyncio
from functools import partial
from importlib import import_module
from typing import Annotated, Any

from fastapi import APIRouter, Path, Query, Request
from pydantic import Field

from rota.server.attempts import exec_routes
from rota.server.attempts.exec_endpoint import ExecEndpoints
from rota.server.features.notebooks.service import Notebooks
from rota.server.features.reservations.service import Reservations
from rota.server.features.ssh_gateway.model import MAX_KEYS_TEXT, SshKey
from rota.server.features.ssh_gateway.service import Keys
from rota.server.features.ssh_gateway.sessions import splice
from rota.server.http.context import Body, Call, Json
from rota.server.http.routing import LazyRoute
from rota.server.http.serving import Upgraded, require_upgrade
from rota.server.runs.views import timestamp
from rota.wire.access import GatewayView, KeyView, NotebookView, RunIdView

router = APIRouter(tags=["access"], route_class=LazyRoute)

Handle = Annotated[str, Path(max_length=256, description="The name or id of one of the caller's runs.")]
_UPGRADES: dict[str, Any] = {"response_class": Upgraded, "status_code": 101}


class NewKeys(Body):
    keys: Annotated[str, Field(max_length=MAX_KEYS_TEXT, description="One a line, as in a .pub file.")]


@router.get("/runs/{name}/entrance", response_model=RunIdView)
async def find_entrance(call: Call, name: Handle) -> Json:
    """The run that a name leads to, or why it cannot be entered."""
    return Json(RunIdView(id=(await call.core[Reservations].connectable(call.principal, name)).id))


@router.get("/runs/{name}/exec", **_UPGRADES)
async def execute(call: Call, name: Handle, request: Request) -> Upgraded:
    """Run a command in it. After `Upgrade: rota`, both sides send the lines of JSON that docs/access.md describes."""
    run = await call.core[Reservations].connectable(call.principal, name)
    require_upgrade(request)
    return Upgraded(partial(exec_routes.talk, call.core[ExecEndpoints], run))


@router.get("/runs/{name}/port", **_UPGRADES)
async def connect(
    call: Call, name: Handle, request: Request, number: Annotated[int, Query(ge=1, le=65535)]
) -> Upgraded:
    """After `Upgrade: rota`, the connection leads to a port that the run listens on."""
    run = await call.core[Reservations].connectable(call.principal, name)
    require_upgrade(request)
    return Upgraded(partial(splice, await call.core[ExecEndpoints].connect(run, number)))


@router.get("/runs/{name}/ssh", **_UPGRADES)
async def ssh(call: Call, name: Handle, request: Request) -> Upgraded:
    """After `Upgrade: rota`, the connection leads to an SSH server for the run, which takes the caller's keys."""
    run = await call.core[Reservations].connectable(call.principal, name)
    require_upgrade(request)
    await _load_gateway()
    from rota.server.features.ssh_gateway.connections import serve

    return Upgraded(partial(serve, call.core, call.principal, run))


@router.post("/runs/{name}/notebook", response_model=NotebookView)
async def open_notebook(call: Call, name: Handle) -> Json:
    """The port and token of the run's JupyterLab, which is started, and installed, if need be."""
    notebook = await call.core[Notebooks].open(await call.core[Reservations].connectable(call.principal, name))
    return Json(NotebookView(port=notebook.port, token=notebook.token))


@router.get("/gateway", response_model=GatewayView)
async def gateway(call: Call) -> Json:
    """The public key by which ssh knows this server's runs."""
    await _load_gateway()
    from rota.server.features.ssh_gateway.connections import host_key

    return Json(GatewayView(host_key=host_key(call.core.home).export_public_key().decode().strip()))


@router.get("/keys", response_model=list[KeyView])
async def list_keys(call: Call, user: str | None = None) -> Json:
    """The caller's SSH keys, or for an admin someone else's."""
    return Json([_key_view(key) for key in call.core[Keys].listed(call.principal, user)])


@router.post("/keys", status_code=201, response_model=list[KeyView])
async def add_keys(call: Call, wanted: NewKeys) -> Json:
    """Adding a key again changes nothing."""
    return Json([_key_view(key) for key in await call.core[Keys].add(call.principal, wanted.keys)], 201)


@router.delete("/keys", status_code=204)
async def remove_key(call: Call, key: str, user: str | None = None) -> None:
    """By its fingerprint or its name."""
    await call.core[Keys].remove(call.principal, key, user)


async def _load_gateway() -> None:
    """At first use, since it is large, and off the loop, since that is slow."""
    await asyncio.to_thread(import_module, "rota.server.features.ssh_gateway.connections")


def _key_view(key: SshKey) -> KeyView:
    added_at = timestamp(key.added_at)
    return {"fingerprint": key.fingerprint, "algorithm": key.algorithm, "name": key.label, "added_at": added_at}
