"""Routes that start, stop and follow workflows. They are made and deleted as resources."""

from typing import Annotated

from fastapi import Query

from rota.server.features.manifests.routes import part_view
from rota.server.features.workflows.service import Workflows, WorkflowStatus
from rota.server.http.context import Call, Id, Name
from rota.server.http.replies import Json, optional_timestamp, timestamp
from rota.server.http.routing import api_router
from rota.wire.manifests import ExecutionView

router = api_router("workflows")


@router.post("/workflows/{name}/start", status_code=201, response_model=ExecutionView)
async def start_workflow(call: Call, name: Name, rerun: bool = False) -> Json:
    """Run a workflow's steps now.

    With `rerun`, run only those that have not completed or have changed, and the steps after them.
    """
    return Json(_view(await call.core[Workflows].start(call.principal, name, rerun)), 201)


@router.post("/workflows/{name}/stop", response_model=list[ExecutionView])
async def stop_workflow(call: Call, name: Name) -> Json:
    """Cancel a workflow's executions that are in progress. Its schedule goes on."""
    return Json(list(map(_view, await call.core[Workflows].stop(call.principal, name))))


@router.get("/workflows/{name}/executions", response_model=list[ExecutionView])
async def list_executions(call: Call, name: Name) -> Json:
    """List the executions that are in progress and the latest that have ended, newest first."""
    return Json(list(map(_view, await call.core[Workflows].history(call.principal, name))))


@router.get("/workflows/{name}/execution", response_model=ExecutionView)
async def show_execution(
    call: Call,
    name: Name,
    number: Id = None,
    wait: Annotated[float, Query(ge=0, le=300, description="Wait up to this many seconds for it to end.")] = 0,
) -> Json:
    """Return the execution with that number, or else the latest."""
    return Json(_view(await call.core[Workflows].wait(call.principal, name, number, wait)))


def _view(status: WorkflowStatus) -> ExecutionView:
    execution = status.execution
    return ExecutionView(
        workflow=execution.workflow,
        number=execution.number,
        cause=execution.cause,
        state=status.state,
        started_at=timestamp(execution.started_at),
        ended_at=optional_timestamp(status.ended_at),
        steps=list(map(part_view, status.steps)),
    )
