"""What a route receives: the core and the caller, and the common types of parameters and request bodies."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Annotated

from fastapi import Depends, Path, Query, Request
from pydantic import BaseModel, ConfigDict, Field

from rota.model.errors import BadInput, NotFound
from rota.model.limits import Scope
from rota.model.names import is_id
from rota.model.people import Principal
from rota.server.core.core import Core
from rota.server.people.sign_in.callers import Callers


@dataclass(frozen=True)
class ServerInfo:
    """What routes and pages know about the server process."""

    url: str
    shared: bool
    stop: Callable[[], None]
    config_changed: Callable[[], bool]  # since the server read it
    public_url: str | None = None  # the address that people use, if that is not `url`


@dataclass(frozen=True)
class Context:
    """The context of a request from an authenticated caller. Routes take it as `call: Call`."""

    core: Core
    server: ServerInfo
    principal: Principal


@dataclass(frozen=True)
class OpenContext:
    """The context of a route that also answers unauthenticated callers."""

    core: Core
    principal: Principal | None


async def _open_context(request: Request) -> OpenContext:
    context: Context | OpenContext = request.scope["rota"]
    return OpenContext(context.core, context.principal)


async def _context(request: Request) -> Context:
    context: Context = request.scope["rota"]  # set by `Authentication`
    return replace(context, principal=context.core[Callers].current(context.principal))


Call = Annotated[Context, Depends(_context)]
OpenCall = Annotated[OpenContext, Depends(_open_context)]
Id = Annotated[int | None, Query(ge=0, lt=1 << 63)]
PageSize = Annotated[int, Query(ge=1, le=1000)]
_RUN_NAME = Path(
    description="A run's id, ARRAY_INDEX for a task, or a reservation's name.", examples=["1041", "1041_3"]
)


async def _run_name(call: Call, name: Annotated[str, _RUN_NAME]) -> str:
    """Resolve the name of one of the caller's runs to its id.

    Anything else is returned unchanged, for the route to parse or refuse.
    """
    if is_id(name):
        return name
    for find in call.core.hooks.find_run_by_name:
        with suppress(NotFound):
            return str((await find(call.principal, name)).id)
    return name


RunName = Annotated[str, Depends(_run_name)]


OwnRunName = Annotated[str, Path(max_length=256, description="The name or id of one of the caller's runs.")]
Name = Annotated[str, Field(min_length=1, max_length=256)]
Line = Annotated[str, Field(max_length=200, pattern=r"^[^\x00-\x1f\x7f]*$")]
Typed = Annotated[dict[Line, Line], Field(min_length=1, max_length=100, description="Values as people type them.")]


def require_one_owner(team: str | None, user: str | None) -> None:
    if team is not None and user is not None:
        raise BadInput("Name either a team or a user, and not both.")


class Body(BaseModel):
    """The base of request bodies. It refuses unknown fields."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)


class Whose(Body):
    """Names at most one user, team or project."""

    user: Name | None = None
    team: Name | None = None
    project: Name | None = None

    def scope(self) -> Scope | None:
        named = [Scope(kind, name) for kind in ("user", "team", "project") if (name := getattr(self, kind))]
        if len(named) > 1:
            raise BadInput("Name only one of a user, a team and a project.")
        return named[0] if named else None
