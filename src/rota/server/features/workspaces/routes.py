"""Routes that show and set where workspaces are stored."""

from pydantic import BaseModel, ConfigDict, Field

from rota.model.errors import BadInput
from rota.model.limits import Scope
from rota.model.storage.workspaces import Workspace
from rota.server.features.workspaces.service import Workspaces
from rota.server.http.context import Call
from rota.server.http.replies import Json
from rota.server.http.routing import api_router
from rota.wire.storage import WorkspaceView

router = api_router("storage")


class Backing(BaseModel):
    model_config = ConfigDict(extra="forbid")
    team: str | None = None
    user: str | None = None
    source: str = Field(
        description="A folder, BUCKET:FOLDER, or `none` for the server's own.", examples=["/shared/vision"]
    )


@router.get("/workspaces", response_model=list[WorkspaceView])
async def workspaces(call: Call) -> Json:
    """List the workspaces of the caller and their teams. An admin sees every team's."""
    return Json(list(map(_view, call.core[Workspaces].listed(call.principal))))


@router.patch("/workspaces", status_code=204)
async def back_workspace(call: Call, backing: Backing) -> None:
    """Set where a team's or a user's workspace is stored. No file is moved."""
    if (backing.team is None) == (backing.user is None):
        raise BadInput("Name one team or one user.")
    scope = Scope("user", backing.user) if backing.user is not None else Scope("team", backing.team or "")
    await call.core[Workspaces].back(call.principal, scope, Workspace.parse(scope, backing.source))


def _view(workspace: Workspace) -> WorkspaceView:
    team, user = (workspace.scope.name if workspace.scope.kind == kind else None for kind in ("team", "user"))
    return {"team": team, "user": user, "kind": workspace.kind, "source": workspace.source}
