"""The pieces that request bodies are made of."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from rota.model.errors import BadInput
from rota.model.limits import Scope

Name = Annotated[str, Field(min_length=1, max_length=256)]
Line = Annotated[str, Field(max_length=200, pattern=r"^[^\x00-\x1f\x7f]*$")]
Typed = Annotated[dict[Line, Line], Field(min_length=1, max_length=100, description="Values as people type them.")]


def require_one_owner(team: str | None, user: str | None) -> None:
    if team is not None and user is not None:
        raise BadInput("Name either a team or a user, and not both.")


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)


class Whose(Body):
    """At most one of these."""

    user: Name | None = None
    team: Name | None = None
    project: Name | None = None

    def scope(self) -> Scope | None:
        named = [Scope(kind, name) for kind in ("user", "team", "project") if (name := getattr(self, kind))]
        if len(named) > 1:
            raise BadInput("Name only one of a user, a team and a project.")
        return named[0] if named else None
