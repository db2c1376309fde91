"""Routes for secrets. No reply contains a secret's value."""

from typing import Annotated

from pydantic import Field

from rota.model.storage.secrets import Secret
from rota.server.features.secrets.service import Secrets
from rota.server.http.context import Body, Call, Name, require_one_owner
from rota.server.http.replies import Json, timestamp
from rota.server.http.routing import api_router
from rota.wire.storage import SecretView

router = api_router("secrets")


class SecretValue(Body):
    value: Annotated[str, Field(repr=False)]
    team: Annotated[Name | None, Field(description="Without one, it is the caller's own.")] = None
    replace: Annotated[bool, Field(description="Whether a secret of that name may be there already.")] = True


@router.get("/secrets", response_model=list[SecretView])
async def list_secrets(call: Call) -> Json:
    """List the secrets of the caller and their teams, or everyone's for an admin."""
    return Json([_view(secret) for secret in call.core[Secrets].listed(call.principal)])


@router.put("/secrets/{name}", response_model=SecretView)
async def set_secret(call: Call, name: str, body: SecretValue) -> Json:
    return Json(_view(await call.core[Secrets].put(call.principal, name, body.value, body.team, body.replace)))


@router.delete("/secrets/{name}", status_code=204)
async def remove_secret(
    call: Call, name: str, team: str | None = None, user: str | None = None, confirmed: bool = False
) -> None:
    """Remove a secret. One that a workflow or a service names is removed only with `confirmed`."""
    require_one_owner(team, user)
    await call.core[Secrets].remove(call.principal, name, team, user, confirmed)


def _view(secret: Secret) -> SecretView:
    kind, owner = secret.owner
    return {
        "name": secret.name,
        "user": owner if kind == "user" else None,
        "team": owner if kind == "team" else None,
        "set_by": secret.set_by,
        "set_at": timestamp(secret.set_at),
    }
