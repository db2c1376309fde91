"""Decides whether a call that is under way may go on."""

from contextlib import suppress

from starlette.types import Scope

from rota.api.context import Context
from rota.model.dependencies import RunRef
from rota.model.errors import BadInput, Unavailable
from rota.model.names import is_id

ANSWERED = "rota.answered"  # in a request's scope: its connection may already be carrying another call


def require_still_allowed(scope: Scope) -> None:
    """Raise if the caller's access has ended, or if they have lost a role or a team that the call may rest on."""
    if scope.get(ANSWERED) or not isinstance(call := scope.get("rota"), Context):
        return
    before, now = call.principal, call.control.callers.still_connected(call.principal)
    lost = (before.admin and not now.admin) or not set(before.person.teams).issubset(now.person.teams)
    if lost and not _is_about_own_run(scope, call):
        raise Unavailable("Your role or your teams changed during this call. Make it again.")


def _is_about_own_run(scope: Scope, call: Context) -> bool:
    name = scope.get("path_params", {}).get("name")
    if not (name and scope["path"].startswith(("/v1/runs/", "/runs/"))):
        return False
    if not is_id(name):
        return True  # a name leads only to the caller's own runs
    with suppress(BadInput):
        run = call.control.live.find(RunRef.parse(name).id)
        return run is not None and run.owner == call.principal.person.id
    return False
