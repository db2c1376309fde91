"""Routes for registry logins. No reply contains a password."""

from typing import Annotated

from pydantic import Field

from rota.model.storage.registries import SavedLogin
from rota.server.features.registries.service import Registries
from rota.server.http.context import Body, Call, Name, require_one_owner
from rota.server.http.replies import Json, timestamp
from rota.server.http.routing import api_router
from rota.wire.storage import RegistryLoginView

router = api_router("registries")


class NewLogin(Body):
    username: str
    password: Annotated[str, Field(repr=False)]
    team: Annotated[Name | None, Field(description="Without one, it is the caller's own.")] = None


@router.get("/registries", response_model=list[RegistryLoginView])
async def list_registry_logins(call: Call) -> Json:
    """List the registry logins of the caller and their teams, or everyone's for an admin."""
    return Json([_view(saved, []) for saved in call.core[Registries].listed(call.principal)])


@router.put("/registries/{name}", response_model=RegistryLoginView)
async def log_in_to_registry(call: Call, name: str, body: NewLogin) -> Json:
    """Store a login for the registry at this host, unless the registry refuses it."""
    saved, warnings = await call.core[Registries].log_in(call.principal, name, body.username, body.password, body.team)
    return Json(_view(saved, warnings))


@router.delete("/registries/{name}", response_model=RegistryLoginView)
async def log_out_of_registry(call: Call, name: str, team: str | None = None, user: str | None = None) -> Json:
    require_one_owner(team, user)
    return Json(_view(await call.core[Registries].log_out(call.principal, name, team, user), []))


def _view(saved: SavedLogin, warnings: list[str]) -> RegistryLoginView:
    kind, owner = saved.owner
    return {
        "host": saved.host,
        "username": saved.username,
        "user": owner if kind == "user" else None,
        "team": owner if kind == "team" else None,
        "set_by": saved.set_by,
        "set_at": timestamp(saved.set_at),
        "warnings": warnings,
    }
